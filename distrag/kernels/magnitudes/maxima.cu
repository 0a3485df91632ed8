// Finds three maxima over floats, which come as unsigned integers and lose their signs:
//   out[0]  of the negated bits. Zero stays zero, so this is the least magnitude above zero
//   out[1]  of the finite magnitudes
//   out[2]  of all magnitudes, with infinity and NaN
// Threads stride over the array, and each warp then merges its maxima into `out`.

#include "../warp.cuh"

template <class Bits>
__device__ void merge_into(Bits* target, Bits value) {
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2)
    value = max(value, __shfl_xor_sync(ALL_LANES, value, distance));
  if (this_lane() == 0) atomicMax(target, value);
}

template <class Bits>
__global__ void maxima(const Bits* __restrict__ bits, int64 size, Bits infinity, Bits* out) {
  Bits negated = 0, finite = 0, largest = 0;
#pragma unroll 4
  for (int64 at = first_warp() * WARP + this_lane(); at < size; at += all_warps() * WARP) {
    const Bits magnitude = bits[at] & (~Bits(0) >> 1);
    negated = max(negated, Bits(0) - magnitude);
    finite = max(finite, magnitude < infinity ? magnitude : Bits(0));
    largest = max(largest, magnitude);
  }
  merge_into(out, negated);
  merge_into(out + 1, finite);
  merge_into(out + 2, largest);
}
