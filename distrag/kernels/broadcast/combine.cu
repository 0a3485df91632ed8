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
OPERATION(Less, a < b);
OPERATION(LessEqual, a <= b);
OPERATION(Greater, a > b);
OPERATION(GreaterEqual, a >= b);
OPERATION(Rescale, (a - b.x) * b.y);

constexpr int BATCH = 2;  // loads that a lane has in flight

template <class T, Layout LAYOUT, int AXES, int N>
struct Operand {
  const T* data;
  const ConstantShape& shape;
  Pack<T, N> batch[BATCH];

  // Starts to load a pack, of which `room` elements may exist.
  __device__ void load_early(int slot, int64 position, int room) {
    if (LAYOUT == LIKE_RESULT) load(batch[slot], data + position, room);
  }
  // Loads the elements `first` up to `end` of a pack. They are in one row, and differ in one axis.
  __device__ void load_line(int slot, int first, int end, Dims dims, int64 row) {
    if (LAYOUT == LIKE_RESULT) return;
    if (LAYOUT == BY_ROW) dims.at[0] = row;
    const T* values = data + shape.bindex<AXES>(dims);
    const int64 stride = AXES > 1           ? shape.bstride[RANK - 1]
                         : LAYOUT == BY_ROW ? 0
                                            : shape.bstride[0];
#pragma unroll
    for (int i = first; i < end; ++i) batch[slot].at[i] = __ldg(values + (i - first) * stride);
  }
};

// `span` counts packs of N.
template <class Op, class Out, class A, class B, Layout A_LAYOUT, Layout B_LAYOUT, int AXES, int N>
__global__ void combine(const void* a_data, ConstantShape a_shape, const void* b_data,
                        ConstantShape b_shape, const int64* __restrict__ splits, int64 rows,
                        int span, ConstantShape shape, int64 size, Out* out) {
  constexpr bool HAS_ROWS = A_LAYOUT == BY_ROW || B_LAYOUT == BY_ROW;
  constexpr int STEP = WARP * N;
  for (int64 first = first_warp() * span * N; first < size; first += all_warps() * span * N) {
    const int64 base = shape.dims<AXES>(first).at[0];
    auto window = window_at(HAS_ROWS ? splits : nullptr, rows, base, RowNumber());
    const int count = min(int64(span) * N, size - first), own = this_lane() * N;
    for (int at = 0; at < count; at += BATCH * STEP) {
      Operand<A, A_LAYOUT, AXES, N> a = {static_cast<const A*>(a_data), a_shape};
      Operand<B, B_LAYOUT, AXES, N> b = {static_cast<const B*>(b_data), b_shape};
#pragma unroll
      for (int slot = 0; slot < BATCH; ++slot) {
        a.load_early(slot, first + at + own + slot * STEP, count - at - own - slot * STEP);
        b.load_early(slot, first + at + own + slot * STEP, count - at - own - slot * STEP);
      }
#pragma unroll
      for (int slot = 0; slot < BATCH; ++slot) {
        if (at + slot * STEP >= count) continue;
        const int64 position = first + at + own + slot * STEP;
        Dims dims[N] = {shape.dims<AXES>(position)};
        const int64 item = dims[0].at[0], last_item = AXES > 1 ? item : item + N - 1;
        const bool is_line = (AXES == 1 || dims[0].at[RANK - 1] + N <= shape.shape[RANK - 1]) &&
                             last_item < (HAS_ROWS ? base + window.latest_end : shape.shape[0]);
        if (__all_sync(ALL_LANES, is_line)) {
          a.load_line(slot, 0, N, dims[0], window.latest);
          b.load_line(slot, 0, N, dims[0], window.latest);
        } else {
          Pack<int, N> items;
#pragma unroll
          for (int i = 0; i < N; ++i) {
            if (i) shape.advance<AXES>(dims[i] = dims[i - 1]);
            dims[i].at[0] = min(dims[i].at[0], shape.shape[0] - 1);  // past the end, load anything
            items.at[i] = dims[i].at[0] - base;
          }
          const Pack<int64, N> found = HAS_ROWS ? window.locate(items) : Pack<int64, N>{};
#pragma unroll
          for (int i = 0; i < N; ++i) {
            a.load_line(slot, i, i + 1, dims[i], found.at[i]);
            b.load_line(slot, i, i + 1, dims[i], found.at[i]);
          }
        }
      }
      // Apart, so that one slot does not wait for its operands before the next asks for its own.
#pragma unroll
      for (int slot = 0; slot < BATCH; ++slot) {
        Pack<Out, N> result;
#pragma unroll
        for (int i = 0; i < N; ++i)
          result.at[i] = Op::apply(a.batch[slot].at[i], b.batch[slot].at[i]);
        store(out + first + at + own + slot * STEP, result, count - at - own - slot * STEP);
      }
    }
  }
}
