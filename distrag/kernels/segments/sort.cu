// Sorts short rows in shared memory, and selects each row's first few values in order. Values come
// as unsigned integers of their size.

#include "../rows.cuh"

// Gives the keys of `order_keys` in __init__.py. `Order` in cuda_sort.py describes the fields.
struct Order {
  int64 infinity, is_signed, is_descending;

  template <class Bits>
  __device__ Bits key_of(Bits bits) const {
    constexpr Bits SIGN = Bits(1) << (8 * sizeof(Bits) - 1), LAST = ~Bits(0);
    if (!infinity) return bits ^ (is_signed ? SIGN : 0) ^ (is_descending ? LAST : 0);
    const Bits magnitude = bits & ~SIGN;
    if (magnitude > Bits(infinity)) return LAST;
    return (bits < SIGN) == bool(is_descending) ? SIGN - magnitude : SIGN + magnitude;
  }
};

// Compares by row, then by key, and then by position, which makes any sort stable. The row and the
// position have 16 bits each.
template <class Bits, bool IS_WIDE = (sizeof(Bits) > 4)>
struct Entry {
  uint64 word;

  static __device__ Entry of(uint64 row, uint64 key, uint32 position) {
    return {row << 48 | key << 16 | position};
  }
  static __device__ Entry last() { return {~uint64(0)}; }
  __device__ int position() const { return word & 0xffff; }
  __device__ bool operator<(Entry other) const { return word < other.word; }
};

template <class Bits>
struct alignas(16) Entry<Bits, true> {
  uint64 high, low;

  static __device__ Entry of(uint64 row, uint64 key, uint32 position) {
    return {row << 32 | key >> 32, key << 32 | position};
  }
  static __device__ Entry last() { return {~uint64(0), ~uint64(0)}; }
  __device__ int position() const { return low & 0xffff; }
  __device__ bool operator<(Entry other) const {
    return high == other.high ? low < other.low : high < other.high;
  }
};

// Batcher's odd-even merge sort, whose indices are all known at compile time.
template <class T, int N>
__device__ void sort_in_registers(T (&items)[N]) {
#pragma unroll
  for (int level = 0; 1 << level < N; ++level)
#pragma unroll
    for (int shift = level; shift >= 0; --shift)
#pragma unroll
      for (int a = 0; a < N; ++a) {
        const int b = a + (1 << shift);
        const bool is_left = (a >> shift & 1) == (shift < level);
        if (b >= N || !is_left || a >> (level + 1) != b >> (level + 1)) continue;
        const T first = items[a], second = items[b];
        const bool swaps = second < first;
        items[a] = swaps ? second : first, items[b] = swaps ? first : second;
      }
}

// Merges two neighbouring sorted runs, and keeps the N entries from `own` on. The merge path tells
// where in each run those begin.
template <class T, int N>
__device__ void merge(const T* entries, int begin, int middle, int end, int own, T (&items)[N]) {
  int a = max(begin, own - (end - middle)), limit = min(own, middle);
  while (a < limit) {
    const int probe = (a + limit) / 2;
    if (entries[probe] < entries[middle + own - probe - 1])
      a = probe + 1;
    else
      limit = probe;
  }
  int b = middle + own - a;
  T left = a < middle ? entries[a] : T::last(), right = b < end ? entries[b] : T::last();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const bool takes_left = left < right;
    items[i] = takes_left ? left : right;
    const int at = takes_left ? ++a : ++b;
    const T next = at < (takes_left ? middle : end) ? entries[at] : T::last();
    left = takes_left ? next : left, right = takes_left ? right : next;
  }
}

// Sorts the rows of up to LONGEST values, and leaves the others alone. A block takes the rows that
// start in one stretch of that length, and merge-sorts them together. It writes the sorted `values`
// or their `positions`. N is odd, so that the threads' entries lie in different banks.
template <class Bits, int THREADS, int N>
__global__ void __launch_bounds__(THREADS, 1024 / THREADS)
    sort_rows(const Bits* __restrict__ bits, int64 size, const int64* __restrict__ splits,
              int64 rows, Order order, Bits* __restrict__ values, int64* __restrict__ positions) {
  using Item = Entry<Bits>;
  constexpr int LONGEST = THREADS * N / 2;
  __shared__ Item entries[THREADS * N];
  __shared__ int64 bounds[2];
  const int own = threadIdx.x * N;

  for (int64 from = int64(blockIdx.x) * LONGEST; from < size; from += int64(gridDim.x) * LONGEST) {
    if (const int side = threadIdx.x / WARP; side < 2) {
      const int64 edge = min(from + side * LONGEST, size);
      const int64 row = edge ? find_row(splits, rows, edge - 1) + 1 : 0;
      const bool drops_row = side && splits[row] - splits[row - 1] > LONGEST;
      if (this_lane() == 0) bounds[side] = row - drops_row;
    }
    __syncthreads();
    const int64 first = splits[bounds[0]], end_row = bounds[1];
    const int count = max(splits[end_row] - first, int64(0)), padded = (count + N - 1) / N * N;

    Item items[N];
    int64 row = bounds[0] - 1;
    int row_start = 0, row_stop = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      items[i] = Item::last();
      if (own + i >= count) continue;
      if (own + i >= row_stop) {
        ++row;
        for (int64 limit = end_row; splits[row + 1] <= first + own + i;) {
          const int64 probe = (row + limit) / 2;
          (splits[probe] <= first + own + i ? row : limit) = probe;
        }
        row_start = splits[row] - first, row_stop = splits[row + 1] - first;
      }
      items[i] = Item::of(row_start, order.key_of(bits[first + own + i]), own + i);
    }
    if (own < count) sort_in_registers(items);

    for (int threads = 1;; threads *= 2) {
#pragma unroll
      for (int i = 0; i < N; ++i)
        if (own < count) entries[own + i] = items[i];
      __syncthreads();
      if (threads * N >= count) break;
      const int begin = (threadIdx.x & -2 * threads) * N, middle = begin + threads * N;
      if (own < count && middle < count && entries[middle] < entries[middle - 1])
        merge(entries, begin, middle, min(middle + threads * N, padded), own, items);
      __syncthreads();
    }
#pragma unroll 4
    for (int at = threadIdx.x; at < count; at += THREADS) {
      const int64 position = first + entries[at].position();
      if (values) values[first + at] = bits[position];
      if (positions) positions[first + at] = position;
    }
    __syncthreads();
  }
}

// Writes the positions of each row's first values in order, as many as `kept_splits` say, and at
// most 32. A warp takes a row, and lane i holds the i-th best so far. Few values beat the last one.
template <class Bits, class Key>
__global__ void select_in_rows(const Bits* __restrict__ bits, const int64* __restrict__ splits,
                               int64 rows, Order order, const int64* __restrict__ kept_splits,
                               int64* __restrict__ positions) {
  constexpr int BATCH = 4;  // loads that a lane has in flight
  const int lane = this_lane();
  for (int64 row = first_warp(); row < rows; row += all_warps()) {
    const int64 start = splits[row], target = kept_splits[row];
    const int length = splits[row + 1] - start, k = kept_splits[row + 1] - target;
    Key best = 0, bound = 0;
    int best_at = 0, filled = 0;
    for (int at = 0; at < length; at += BATCH * WARP) {
      Bits batch[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        batch[i] = bits[start + min(at + i * WARP + lane, length - 1)];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const Key key = order.key_of(batch[i]);
        bool waits = at + i * WARP + lane < length;
        while (const uint32 lanes =
                   __ballot_sync(ALL_LANES, waits && (filled < k || key < bound))) {
          const int source = __ffs(lanes) - 1;
          const Key entrant = __shfl_sync(ALL_LANES, key, source);
          const Key before = __shfl_up_sync(ALL_LANES, best, 1);
          const int before_at = __shfl_up_sync(ALL_LANES, best_at, 1);
          if (lane >= filled || entrant < best) {
            const bool shifts = lane && entrant < before;
            best = shifts ? before : entrant, best_at = shifts ? before_at : at + i * WARP + source;
          }
          bound = __shfl_sync(ALL_LANES, best, k - 1);
          ++filled, waits &= lane != source;
        }
      }
    }
    if (lane < k) positions[target + lane] = start + best_at;
  }
}
