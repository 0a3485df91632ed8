// Combines two operands element by element, without expanding either. Axis 0 of the result is its
// items. Each warp fills one span of the result, N elements to a lane and step.

#include "../rows.cuh"
#include "constant_shape.cuh"

enum Layout {
  LIKE_RESULT,  // contiguous, aligned, and of the result's shape
  BY_ITEM,      // strided and broadcast
  BY_ROW,       // the same, and its axis 0 is the item's row
};

// The names are NumPy's.
#define OPERATION(NAME, EXPRESSION)          \
  struct NAME {                              \
    template <class A, class B>              \
    static __device__ auto apply(A a, B b) { \
      return EXPRESSION;                     \
    }                                        \
  }
OPERATION(Add, a + b);
OPERATION(Subtract, a - b);
OPERATION(Multiply, a* b);
OPERATION(Divide, a / b);
OPERATION(Maximum, a > b || a != a ? a : b);
OPERATION(Minimum, a < b || a != a ? a : b);
OPERATION(Rescale, (a - b.x) * b.y);

constexpr int BATCH = 4;  // loads that a lane has in flight

template <class T, Layout LAYOUT, int N>
struct Operand {
  const T* data;
  const ConstantShape& shape;
  Pack<T, N> batch[BATCH];

  __device__ void prefetch(int slot, int64 position) {
    if (LAYOUT == LIKE_RESULT) batch[slot] = *reinterpret_cast<const Pack<T, N>*>(data + position);
  }
  __device__ const T* address(int64 position, Dims dims, int64 row) const {
    if (LAYOUT == LIKE_RESULT) return data + position;
    if (LAYOUT == BY_ROW) dims.at[0] = row;
    return data + shape.bindex(dims);
  }
  // N elements that differ only in their last axis, or in their item within one row.
  __device__ Pack<T, N> line(int slot, const Dims& dims, int64 row, bool along_items) const {
    if (LAYOUT == LIKE_RESULT) return batch[slot];
    const T* first = address(0, dims, row);
    const int64 stride = !along_items       ? shape.bstride[RANK - 1]
                         : LAYOUT == BY_ROW ? 0
                                            : shape.bstride[0];
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack.at[i] = __ldg(first + i * stride);
    return pack;
  }
};

// The result's last axis has size 1 only if all but its first have. `span` counts packs of N.
template <class Op, class Out, class A, class B, Layout A_LAYOUT, Layout B_LAYOUT, int N>
__global__ void combine(const void* a_data, ConstantShape a_shape, const void* b_data,
                        ConstantShape b_shape, const int64* __restrict__ splits, int64 rows,
                        int span, ConstantShape shape, Out* out) {
  constexpr bool HAS_ROWS = A_LAYOUT == BY_ROW || B_LAYOUT == BY_ROW;
  constexpr int STEP = WARP * N;
  Operand<A, A_LAYOUT, N> a = {static_cast<const A*>(a_data), a_shape};
  Operand<B, B_LAYOUT, N> b = {static_cast<const B*>(b_data), b_shape};
  const int64 size = shape.shape[0] * shape.stride[0];
  const bool along_items = shape.shape[RANK - 1] == 1;

  for (int64 first = first_warp() * span * N; first < size; first += all_warps() * span * N) {
    Cursor cursor = HAS_ROWS ? Cursor::at(splits, rows, shape.dims(first).at[0]) : Cursor{};
    const auto locate = [&](int64 position) {
      const Dims dims = shape.dims(position);
      if (HAS_ROWS) cursor.seek(dims.at[0]);
      return dims;
    };
    const int count = min(int64(span) * N, size - first);
    for (int at = this_lane() * N; at < count; at += BATCH * STEP) {
#pragma unroll
      for (int slot = 0; slot < BATCH; ++slot) {
        if (at + slot * STEP + N > count) continue;
        a.prefetch(slot, first + at + slot * STEP);
        b.prefetch(slot, first + at + slot * STEP);
      }
#pragma unroll
      for (int slot = 0; slot < BATCH; ++slot) {
        const int left = count - at - slot * STEP;
        if (left <= 0) continue;
        const int64 position = first + at + slot * STEP;
        const Dims dims = locate(position);
        const bool is_line = along_items ? !HAS_ROWS || dims.at[0] + N <= cursor.stop
                                         : dims.at[RANK - 1] + N <= shape.shape[RANK - 1];
        if (is_line && left >= N) {
          const auto x = a.line(slot, dims, cursor.row, along_items);
          const auto y = b.line(slot, dims, cursor.row, along_items);
          Pack<Out, N> result;
#pragma unroll
          for (int i = 0; i < N; ++i) result.at[i] = Op::apply(x.at[i], y.at[i]);
          *reinterpret_cast<Pack<Out, N>*>(out + position) = result;
          continue;
        }
#pragma unroll 1
        for (int64 one = position; one < position + min(left, N); ++one) {
          const Dims own = locate(one);
          out[one] = Op::apply(__ldg(a.address(one, own, cursor.row)),
                               __ldg(b.address(one, own, cursor.row)));
        }
      }
    }
  }
}
