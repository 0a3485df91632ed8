// The DTW recurrence, with the table in registers. tapes.py defines the terms and draws the layout.
//
// A lane holds K frames of one row, and one table cell for each. The other row streams past, R
// frames in each step. Each lane runs one step behind its left neighbour, and gets that neighbour's
// last cells by a warp shuffle. A row that does not fit in one strip continues in the next, which
// reads the previous strip's last column of cells from global memory.
//
// Each streamed row is preceded by NaN frames. They make every cell NaN, which the minimum treats
// as "no path". The table's border is 0 beside them, which gives the new row a corner to start
// from.
//
// A pair with an empty row, a NaN or an infinity gets a meaningless value, which the caller
// replaces. It does not affect other pairs. In a search, such a streamed frame only blocks the
// paths through it.

#include "costs.cuh"
#include "tapes.cuh"

// A constant that can be passed to a lambda.
template <bool VALUE>
struct Flag {
  static constexpr bool value = VALUE;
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

// cells[index] by a tree of selects: a run-time subscript would move the array out of registers.
template <int BIT, int FIRST = 0, class T, int K>
__device__ T pick(const T (&cells)[K], int index) {
  if constexpr (BIT == 0) {
    return cells[FIRST];
  } else if constexpr (FIRST + BIT >= K) {
    return pick<BIT / 2, FIRST>(cells, index);
  } else {
    const T low = pick<BIT / 2, FIRST>(cells, index);
    const T high = pick<BIT / 2, FIRST + BIT>(cells, index);
    return index & BIT ? high : low;
  }
}

template <class T, int K>
__device__ void load_channel(const T* source, T (&frames)[K]) {
#pragma unroll
  for (int k = 0; k < K; k += WIDE<T>) {
    const auto pack = *reinterpret_cast<const Pack<T, WIDE<T>>*>(source + k * WARP);
#pragma unroll
    for (int i = 0; i < WIDE<T>; ++i) frames[k + i] = pack.at[i];
  }
}

// The R x K local costs of one step. CHANNELS is 0 if the channel count is known only at run time.
// Channels are summed as in a matrix product, so that K + R loads feed 2 K R instructions.
template <class T, class Cost, int K, int R, int CHANNELS>
struct Costs {
  const T* strip;
  int channels;
  T sums[R][K];

  __device__ Costs(const T* strip, int channels) : strip(strip), channels(channels) {}
  __device__ void load(const Pack<T, R>* step) {
    add_channel<true>(step, 0);
#pragma unroll(CHANNELS ? 13 : K == 16 ? 2 : 4)  // the fastest in benchmarks
    for (int channel = 1; channel < channels; ++channel) add_channel<false>(step, channel);
  }
  template <bool FIRST>
  __device__ void add_channel(const Pack<T, R>* step, int channel) {
    T held[K];
    load_channel(strip + int64(channel) * K * WARP, held);
    const Pack<T, R> streamed = step[channel];
#pragma unroll
    for (int r = 0; r < R; ++r)
#pragma unroll
      for (int k = 0; k < K; ++k)
        sums[r][k] = Cost::add(FIRST ? T(0) : sums[r][k], held[k], streamed.at[r]);
  }
  __device__ T extend(T path, int r, int k) const { return path + Cost::finish(sums[r][k]); }
};

// With one channel, the held frames stay in registers for the whole strip.
template <class T, class Cost, int K, int R>
struct Costs<T, Cost, K, R, 1> {
  T held[K];
  Pack<T, R> streamed;

  __device__ Costs(const T* strip, int) { load_channel(strip, held); }
  __device__ void load(const Pack<T, R>* step) { streamed = *step; }
  __device__ T extend(T path, int r, int k) const {
    if constexpr (Cost::is_sum) return Cost::add(path, held[k], streamed.at[r]);
    return path + Cost::finish(Cost::add(T(0), held[k], streamed.at[r]));
  }
};

// An observer's `cell` is called for every cell, and may replace its value. Its `frame` is called
// after each streamed frame. This default does nothing.
struct Unobserved {
  template <class T>
  __device__ T cell(T value, int r, int k, T best, T diagonal, T held_before) {
    return value;
  }
  template <class T, int K>
  __device__ void frame(const T (&cells)[K], int r) {}
};

// A lane's part of the table. `cells` has the latest cell of each held frame, and `right` the last
// held frame's cells in the latest step, which the next lane needs.
template <class T, int K, int R>
struct Table {
  T cells[K], corner = infinity<T>();
  Pack<T, R> right;

  __device__ Table() {
#pragma unroll
    for (int k = 0; k < K; ++k) cells[k] = infinity<T>();
#pragma unroll
    for (int r = 0; r < R; ++r) right.at[r] = infinity<T>();
  }

  __device__ Pack<T, R> from_neighbour() const {
    Pack<T, R> left;
#pragma unroll
    for (int r = 0; r < R; ++r) left.at[r] = __shfl_up_sync(ALL_LANES, right.at[r], 1);
    return left;
  }

  template <class Costs, class Observer = Unobserved>
  __device__ void advance(const Costs& costs, const Pack<T, R>& left, Observer&& observer = {}) {
#pragma unroll
    for (int r = 0; r < R; ++r) {
      T diagonal = corner, cell = corner = left.at[r];
#pragma unroll
      for (int k = 0; k < K; ++k) {
        const T best = least(diagonal, cells[k], cell);
        cell = observer.cell(costs.extend(best, r, k), r, k, best, diagonal, cell);
        diagonal = cells[k];
        cells[k] = cell;
      }
      right.at[r] = cell;
      observer.frame(cells, r);
    }
  }
};

// Returns the block's next item of work, from a counter that all blocks share.
__device__ int64 take_item(uint64* next_item) {
  __shared__ int64 item;
  __syncthreads();
  if (threadIdx.x == 0) item = atomicAdd(next_item, uint64(1));
  __syncthreads();
  return item;
}
