// Distances between dense vectors, in the manner of a matrix product. A warp keeps the sums of Q
// queries against a *tile* of 256 rows in registers. A block's warps go through the tiles together,
// and share each in shared memory.

#include "../dtw/costs.cuh"
#include "../top_k/lists.cuh"

[[maybe_unused]] constexpr int PER_LANE = 8, TILE = PER_LANE * WARP;

// A lane has two runs of four rows, so that a warp's loads are contiguous.
__device__ int row_in_tile(int own) { return own / 4 * (TILE / 2) + this_lane() * 4 + own % 4; }

// The block starts to copy some channels of a tile to shared memory. `finish_copies` waits for it.
template <class T>
__device__ void start_copy(Pack<T, 4>* target, const T* source, int channels) {
  for (int at = threadIdx.x; at < channels * TILE * sizeof(T) / 16; at += blockDim.x) {
    int4* const to = reinterpret_cast<int4*>(target) + at;
    const int4* const from = reinterpret_cast<const int4*>(source) + at;
#if __CUDA_ARCH__ >= 800
    const uint32 address = __cvta_generic_to_shared(to);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from));
#else
    *to = *from;
#endif
  }
}

__device__ void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

// Offers a warp's costs to the lists of its first `count` queries.
template <class T, int Q>
__device__ void offer(const T (&costs)[Q][PER_LANE], int count, const Lists& lists,
                      int64 first_query, int piece, int64 first_row, int64 rows, bool root) {
  // Each lane gets the bound of one query, so that the warp waits for just one load.
  const T own_bound =
      List<T>(lists, first_query + min(this_lane(), count - 1), piece).template bound<T>(root);
  T kept[Q][PER_LANE];  // in local memory, for the rolled loop below
  uint32 promising = 0;
#pragma unroll
  for (int q = 0; q < Q; ++q) {
    T lowest = costs[q][0];
#pragma unroll
    for (int own = 1; own < PER_LANE; ++own) lowest = fmin(lowest, costs[q][own]);
    const T bound = __shfl_sync(ALL_LANES, own_bound, q);
    if (!__any_sync(ALL_LANES, q < count && !(lowest > bound))) continue;
    promising |= 1 << q;
#pragma unroll
    for (int own = 0; own < PER_LANE; ++own) kept[q][own] = costs[q][own];
  }

  for (; promising; promising &= promising - 1) {
    const int q = __ffs(promising) - 1;
    List<T> list(lists, first_query + q, piece);
    const T bound = __shfl_sync(ALL_LANES, own_bound, q);
#pragma unroll 1
    for (int own = 0; own < PER_LANE; ++own) {
      const T cost = kept[q][own];
      const int64 row = first_row + row_in_tile(own);
      const bool may_enter = row < rows && !(cost > bound);
      if (__any_sync(ALL_LANES, may_enter))
        list.offer(root ? sqrt(cost) : cost, may_enter ? row : -1);
    }
  }
}

// `x` is [panel][channel][Q] and `y` is [tile][channel][TILE]. With NEAREST, the distances are
// offered to `lists`, after any `root`. Otherwise they go to the matrix `out`.
template <class T, class Cost, int Q, bool NEAREST>
__global__ void __launch_bounds__(256, 2)
    compare(const T* __restrict__ x, int64 queries, const T* __restrict__ y, int64 rows,
            int channels, T* __restrict__ out, Lists lists, bool root) {
  // A *stage* is some channels of a tile. One is copied while the one before is used.
  constexpr int MAX_DEPTH = 80 / sizeof(T);
  __shared__ Pack<T, 4> stages[2][MAX_DEPTH * TILE / 4];
  const int per_tile = (channels + MAX_DEPTH - 1) / MAX_DEPTH;
  const int depth = (channels + per_tile - 1) / per_tile;
  const auto start_stage = [&](int buffer, int tile, int first) {
    if (tile >= 0)
      start_copy(stages[buffer], y + (int64(tile) * channels + first) * TILE,
                 min(channels - first, depth));
  };
  const int warps = blockDim.x / WARP;
  const int64 panels = (queries + Q - 1) / Q, groups = (panels + warps - 1) / warps;

  for (int64 item = blockIdx.x; item < groups * lists.pieces; item += gridDim.x) {
    const int piece = item / groups;
    const int64 panel = item % groups * warps + threadIdx.x / WARP, first_query = panel * Q;
    const int count = min(queries - first_query, int64(Q));
    const auto* const xs =
        reinterpret_cast<const Pack<T, Q>*>(x) + min(panel, panels - 1) * channels;
    Tiles order(piece, lists.pieces, (rows + TILE - 1) / TILE);
    int tile = order.next(), buffer = 0;
    __syncthreads();
    start_stage(buffer, tile, 0);

    for (int next_tile; tile >= 0; tile = next_tile) {
      next_tile = order.next();
      T sums[Q][PER_LANE] = {};
      for (int first = 0; first < channels; first += depth, buffer ^= 1) {
        const int stop = min(first + depth, channels);
        finish_copies();
        start_stage(buffer ^ 1, stop < channels ? tile : next_tile, stop < channels ? stop : 0);
        const Pack<T, 4>* ys = stages[buffer] + this_lane();
#pragma unroll 2
        for (int channel = first; channel < stop; ++channel, ys += TILE / 4) {
          const Pack<T, Q> a = xs[channel];
          const Pack<T, 4> b[] = {ys[0], ys[WARP]};
#pragma unroll
          for (int q = 0; q < Q; ++q)
#pragma unroll
            for (int own = 0; own < PER_LANE; ++own)
              sums[q][own] = Cost::add(sums[q][own], a.at[q], b[own / 4].at[own % 4]);
        }
      }

      const int64 first_row = int64(tile) * TILE;
#pragma unroll
      for (int q = 0; q < Q; ++q)
#pragma unroll
        for (int own = 0; own < PER_LANE; ++own) {
          sums[q][own] = Cost::finish(sums[q][own]);
          const int64 row = first_row + row_in_tile(own);
          if (!NEAREST && q < count && row < rows)
            out[(first_query + q) * rows + row] = sums[q][own];
        }
      if (NEAREST && count > 0)
        offer(sums, count, lists, first_query, piece, first_row, rows, root);
    }
  }
}

template <class T, class Cost>
__global__ void row_pairs(const T* __restrict__ x, const T* __restrict__ y, int64 rows,
                          int channels, T* __restrict__ out) {
  for (int64 row = first_thread(); row < rows; row += all_threads()) {
    T sum = 0;
    for (int64 at = row * channels; at < (row + 1) * channels; ++at)
      sum = Cost::add(sum, x[at], y[at]);
    out[row] = Cost::finish(sum);
  }
}
