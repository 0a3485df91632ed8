// The least value in each part of each row of a matrix, and the first column that has it, a warp to
// a part. Part p has the columns from `cuts[p]` to `cuts[p + 1]`. If `starts` is not null, only the
// values whose start is negative count. A part without a finite value gives infinity.

#include "../dtw/tapes.cuh"

template <class T>
__global__ void minima(const T* __restrict__ matrix, const int* __restrict__ starts, int64 height,
                       const int64* __restrict__ cuts, int64 parts, T* __restrict__ out,
                       int64* __restrict__ columns) {
  for (int64 at = first_warp(); at < height * parts; at += all_warps()) {
    const int64 part = at % parts, first = cuts[part], origin = at / parts * cuts[parts] + first;
    const int count = cuts[part + 1] - first;
    T best = infinity<T>();
    int place = 0;
#pragma unroll 4
    for (int i = this_lane(); i < count; i += WARP) {
      const T value = matrix[origin + i];
      if ((!starts || starts[origin + i] < 0) & (value < best)) best = value, place = i;
    }
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
      const T value = __shfl_xor_sync(ALL_LANES, best, distance);
      const int i = __shfl_xor_sync(ALL_LANES, place, distance);
      if (value < best || (value == best && i < place)) best = value, place = i;
    }
    if (this_lane() == 0) out[at] = best, columns[at] = first + place;
  }
}
