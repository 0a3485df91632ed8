// Finding the row that an item is in. Work is dealt out by items, so that neither one huge row nor
// a million empty ones leaves a warp with more than its share.

#include "warp.cuh"

__device__ int this_lane() { return threadIdx.x % WARP; }
__device__ int64 first_warp() { return (int64(blockIdx.x) * blockDim.x + threadIdx.x) / WARP; }
__device__ int64 all_warps() { return int64(gridDim.x) * blockDim.x / WARP; }

__device__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" : : "l"(address));
}

// The last row that starts at or before `position`, if each row's end takes up `end_size`
// positions. A whole warp calls it, and each lane makes one probe of a 32-way search.
__device__ int64 find_row(const int64* splits, int64 rows, int64 position, int end_size = 0) {
  int64 first = 0;
  for (int64 count = rows; count > 1;) {
    const int64 stride = (count + WARP - 1) / WARP, probe = first + this_lane() * stride;
    const bool is_before = probe < first + count && splits[probe] + probe * end_size <= position;
    const int64 skipped = (__popc(__ballot_sync(ALL_LANES, is_before)) - 1) * stride;
    first += skipped;
    count = min(stride, count - skipped);
  }
  return first;
}

// One lane's place among the rows. It only moves forward.
struct Cursor {
  const int64* splits;
  int64 rows, row, start, stop;

  // A whole warp makes its cursors together, at one item.
  __device__ static Cursor at(const int64* splits, int64 rows, int64 item) {
    const int64 row = find_row(splits, rows, item);
    return {splits, rows, row, splits[row], splits[row + 1]};
  }

  // Fetches the entries of the rows ahead, for which short rows would wait one after another. A
  // whole warp calls it.
  template <class T>
  __device__ void look_ahead(const T* entries, int64 stride = 1) const {
    const int64 ahead = __shfl_sync(ALL_LANES, row, 0) + this_lane() * 4;
    if (ahead < rows) prefetch(entries + ahead * stride);
  }

  // Gallops to the row of an item that exists, and tells whether that is another row.
  __device__ bool seek(int64 item) {
    if (item < stop) return false;
    const auto can_skip = [&](int64 count) {
      return row + count < rows && splits[row + count] <= item;
    };
    int64 leap = 1;
    for (++row; can_skip(leap); leap *= 2) row += leap;
    for (leap /= 2; leap; leap /= 2)
      if (can_skip(leap)) row += leap;
    start = splits[row], stop = splits[row + 1];
    return true;
  }
};
