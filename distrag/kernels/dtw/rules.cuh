// The recurrences: how a cell of the table follows from its three predecessors. cpu_rules.py has
// the same for the CPU.
//
// A rule is made from two parameters, and is called with each cell, which has:
//
//   diagonal, up, left      the predecessors; infinity where there is no path
//   plus_cost(path)         `path` plus the local cost of the cell's two frames
//
// If the rule `looks_back`, the cell also has:
//
//   plus_cost_before(path)  the same for the two frames before those
//   x(), y()                the two frames, as `Sample`
//
// A rule must round alike when the two sequences are swapped, since either may be held.

#include "tapes.cuh"

template <class T>
struct Sample {
  T value, before;  // the first channel, in this frame and in the one before
  T change;         // the Euclidean distance from the frame before
  T position;       // the frame's number in its row
};

// The minimum of three values, ignoring NaN as fmin does. No value may be negative.
template <class T>
__device__ T least(T a, T b, T c) {
  if constexpr (sizeof(T) == 8) {
    using Bits = unsigned long long;
    const auto bits = [](T value) { return Bits(__double_as_longlong(value)); };
    return __longlong_as_double(min(min(bits(a), bits(b)), bits(c)));
  } else {
#if __CUDA_ARCH__ >= 900
    // Such floats keep their order as unsigned integers, and Hopper has a three-way integer min.
    return __uint_as_float(min(min(__float_as_uint(a), __float_as_uint(b)), __float_as_uint(c)));
#else
    return fminf(fminf(a, b), c);
#endif
  }
}

template <class T>
struct Plain {
  __device__ Plain(T, T) {}
  template <class Cell>
  __device__ T operator()(const Cell& cell) const {
    return cell.plus_cost(least(cell.diagonal, cell.left, cell.up));
  }
};

template <class T>
struct Penalized {
  T penalty;

  __device__ Penalized(T penalty, T) : penalty(penalty) {}
  template <class Cell>
  __device__ T operator()(const Cell& cell) const {
    return cell.plus_cost(least(cell.diagonal, cell.left + penalty, cell.up + penalty));
  }
};

// It works in base 2, and finds the least predecessor first, whose weight is 1. A cell then takes
// three special-function instructions, and those bound its speed.
template <class T>
struct Soft {
  static constexpr T LARGEST = sizeof(T) == 8 ? 1e308 : 3e38, LN_2 = 0.6931471805599453;
  T unit, per_unit;

  __device__ Soft(T gamma, T) : unit(gamma * LN_2), per_unit(1 / unit) {}
  template <class Cell>
  __device__ T operator()(const Cell& cell) const {
    const T nearer = fmin(cell.up, cell.left), farther = fmax(cell.up, cell.left);
    const T lowest = fmin(nearer, cell.diagonal), other = fmax(nearer, cell.diagonal);
    const T base = fmin(lowest, LARGEST);  // Infinity minus infinity would be NaN.
    const T sum = 1 + (exp2((base - other) * per_unit) + exp2((base - farther) * per_unit));
    return cell.plus_cost(fma(-unit, sizeof(T) == 8 ? log2(sum) : __log2f(sum), lowest));
  }
};

template <class T>
struct MoveSplitMerge {
  T c;

  __device__ MoveSplitMerge(T c, T) : c(c) {}
  // How far a frame's value lies outside the range from the value before it to `other`.
  static __device__ T overshoot(Sample<T> frame, T other) {
    const T rise = frame.value - frame.before;
    const T ahead = (frame.value - other) * copysign(T(1), rise);
    if (sizeof(T) == 8) return fmax(fmin(ahead, fabs(rise)), T(0));
    // Hopper clamps an integer in one instruction, and a negative float is a negative integer.
    return __int_as_float(max(min(__float_as_int(ahead), __float_as_int(fabs(rise))), 0));
  }
  template <class Cell>
  __device__ T operator()(const Cell& cell) const {
    const Sample<T> x = cell.x(), y = cell.y();
    const T down = cell.up + overshoot(x, y.value), across = cell.left + overshoot(y, x.value);
    return least(cell.plus_cost(cell.diagonal), across + c, down + c);
  }
};

template <class T>
struct TimeWarpEdit {
  T per_shift, per_deletion;

  __device__ TimeWarpEdit(T nu, T lam) : per_shift(2 * nu), per_deletion(nu + lam) {}
  template <class Cell>
  __device__ T operator()(const Cell& cell) const {
    const Sample<T> x = cell.x(), y = cell.y();
    const T shifted = fma(per_shift, fabs(x.position - y.position), cell.diagonal);
    return least(cell.plus_cost(cell.plus_cost_before(shifted)),
                 cell.left + (y.change + per_deletion), cell.up + (x.change + per_deletion));
  }
};
