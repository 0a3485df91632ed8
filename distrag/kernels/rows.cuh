// Finding the row that an item is in. Work is dealt out by items, so that neither one huge row nor
// a million empty ones leaves a warp with more than its share.

#include "warp.cuh"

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

// Describes a row by its number, which a window knows without a shuffle.
struct RowNumber {
  __device__ int64 operator()(int64 row) const { return row; }
};

// A warp's view of 32 consecutive rows, each held by one lane, so that finding an item's row takes
// shuffles and no loads. It only slides forward, and a whole warp calls its methods. Items are
// counted from `base`, and `describe(row)` is the one number that is wanted of a row.
template <class Describe>
struct Window {
  const int64* splits;
  int64 rows, base;
  Describe describe;
  int64 first_row, own;  // `own` describes this lane's row
  int own_end;
  int64 latest;  // describes the row of the latest item
  int latest_end;

  __device__ void move_to(int64 row) {
    const int64 own_row = min(row + this_lane(), rows - 1);
    first_row = row, own = describe(own_row);
    own_end = min(splits[own_row + 1] - base, int64(0x7fffffff));
  }
  __device__ void begin() {
    move_to(find_row(splits, rows, base));
    latest = __shfl_sync(ALL_LANES, own, 0), latest_end = __shfl_sync(ALL_LANES, own_end, 0);
  }

  __device__ int64 held_by(int lane, RowNumber) const { return first_row + lane; }
  template <class Other>
  __device__ int64 held_by(int lane, Other) const {
    return __shfl_sync(ALL_LANES, own, lane);
  }

  // Describes the row of each item. The items exist, and never fall from one lane to the next.
  template <int N>
  __device__ Pack<int64, N> locate(const Pack<int, N>& items) {
    Pack<int64, N> found;
#pragma unroll
    for (int i = 0; i < N; ++i) found.at[i] = latest;
    if (__all_sync(ALL_LANES, items.at[N - 1] < latest_end)) return found;
    for (int start = 0;;) {
      int holder;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        holder = 0;
#pragma unroll
        for (int half = WARP / 2; half; half /= 2)
          if (__shfl_sync(ALL_LANES, own_end, holder + half - 1) <= items.at[i]) holder += half;
        const int64 description = held_by(holder, describe);
        if (items.at[i] >= start) found.at[i] = description;
      }
      const int end = __shfl_sync(ALL_LANES, own_end, WARP - 1);
      if (__all_sync(ALL_LANES, items.at[N - 1] < end)) {
        latest = __shfl_sync(ALL_LANES, found.at[N - 1], WARP - 1);
        latest_end = __shfl_sync(ALL_LANES, own_end, __shfl_sync(ALL_LANES, holder, WARP - 1));
        return found;
      }
      // After a window of empty rows, there may be a million more.
      move_to(end > start ? first_row + WARP : find_row(splits, rows, base + end));
      start = end;
    }
  }
};

template <class Describe>
__device__ Window<Describe> window_at(const int64* splits, int64 rows, int64 base,
                                      Describe describe) {
  Window<Describe> window = {splits, rows, base, describe};
  if (splits) window.begin();
  return window;
}
