// Converts values one by one. Each warp takes a span of packs of N.
// `has_nan` is set if any value is NaN. It may be null for a source of integers.

#include "../warp.cuh"

struct Encode {
  static __device__ int apply(float value, float inverse, int low, int high) {
    return min(max(__float2int_rn(value * inverse), low), high);
  }
};

struct Sign {
  // By the bits, since a comparison would take a subnormal for zero.
  static __device__ bool apply(float value, float, int, int) {
    return __float_as_uint(value) - 1 < 0x7f800000;
  }
};

struct Decode {
  static __device__ float apply(float code, float scale, int, int) { return code * scale; }
};

template <class Op, class In, class Out, int N>
__global__ void convert(const In* __restrict__ source, int64 size, float factor, int low, int high,
                        int span, Out* __restrict__ out, bool* has_nan) {
  constexpr int STEP = WARP * N, BATCH = 8;  // packs that a lane has in flight
  bool saw_nan = false;
  for (int64 first = first_warp() * span * N; first < size; first += all_warps() * span * N) {
    const int count = min(int64(span) * N, size - first);
    for (int at = this_lane() * N; at < count; at += BATCH * STEP) {
      Pack<In, N> batch[BATCH] = {};
#pragma unroll
      for (int slot = 0; slot < BATCH; ++slot)
        load(batch[slot], source + first + at + slot * STEP, count - at - slot * STEP);
#pragma unroll
      for (int slot = 0; slot < BATCH; ++slot) {
        Pack<Out, N> result;
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const In value = batch[slot].at[i];
          saw_nan |= value != value;
          result.at[i] = Op::apply(value, factor, low, high);
        }
        store(out + first + at + slot * STEP, result, count - at - slot * STEP);
      }
    }
  }
  if (saw_nan) *has_nan = true;
}
