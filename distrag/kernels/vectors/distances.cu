// Distances between dense vectors, in the manner of a matrix product. A warp keeps the sums of Q
// queries against a *tile* of 256 rows in registers. A block's warps go through the tiles together,
// so that they share each in L1.

#include "../dtw/costs.cuh"
#include "../top_k/lists.cuh"

[[maybe_unused]] constexpr int PER_LANE = 8, TILE = PER_LANE * WARP;

// A lane has two runs of four rows, so that a warp's loads are contiguous.
__device__ int row_in_tile(int own) { return own / 4 * (TILE / 2) + this_lane() * 4 + own % 4; }

// `x` is [panel][channel][Q] and `y` is [tile][channel][TILE]. With NEAREST, the distances are
// offered to `lists`, after any `root`. Otherwise they go to the matrix `out`.
template <class T, class Cost, int Q, bool NEAREST>
__global__ void __launch_bounds__(256, 2)
    compare(const T* __restrict__ x, int64 queries, const T* __restrict__ y, int64 rows,
            int channels, T* __restrict__ out, Lists lists, bool root) {
  const int warps = blockDim.x / WARP, tiles = (rows + TILE - 1) / TILE;
  const int64 panels = (queries + Q - 1) / Q, groups = (panels + warps - 1) / warps;
  for (int64 item = blockIdx.x; item < groups * lists.pieces; item += gridDim.x) {
    const int piece = item / groups;
    const int64 panel = item % groups * warps + threadIdx.x / WARP, first_query = panel * Q;
    const int count = min(queries - first_query, int64(Q));

    for_tiles_of(piece, lists.pieces, tiles, [&](int tile) {
      __syncthreads();
      if (count <= 0) return;
      const auto* xs = reinterpret_cast<const Pack<T, Q>*>(x) + panel * channels;
      const T* ys = y + int64(tile) * channels * TILE + row_in_tile(0);
      T sums[Q][PER_LANE] = {};
#pragma unroll 2
      for (int channel = 0; channel < channels; ++channel, ys += TILE) {
        const Pack<T, Q> a = xs[channel];
        const Pack<T, 4> b[] = {*reinterpret_cast<const Pack<T, 4>*>(ys),
                                *reinterpret_cast<const Pack<T, 4>*>(ys + TILE / 2)};
#pragma unroll
        for (int q = 0; q < Q; ++q)
#pragma unroll
          for (int own = 0; own < PER_LANE; ++own)
            sums[q][own] = Cost::add(sums[q][own], a.at[q], b[own / 4].at[own % 4]);
      }

      const int64 first_row = int64(tile) * TILE;
      T kept[Q][PER_LANE];  // in local memory, for the loop below
      uint32 promising = 0;
#pragma unroll
      for (int q = 0; q < Q; ++q) {
        if (q >= count) break;
        T* const costs = sums[q];
        T lowest = Cost::finish(costs[0]);
#pragma unroll
        for (int own = 0; own < PER_LANE; ++own) {
          lowest = fmin(lowest, costs[own] = Cost::finish(costs[own]));
          const int64 row = first_row + row_in_tile(own);
          if (!NEAREST && row < rows) out[(first_query + q) * rows + row] = costs[own];
        }
        if (!NEAREST) continue;
        const T bound = List<T>(lists, first_query + q, piece).template bound<T>(root);
        if (!__any_sync(ALL_LANES, !(lowest > bound))) continue;
        promising |= 1 << q;
#pragma unroll
        for (int own = 0; own < PER_LANE; ++own) kept[q][own] = costs[own];
      }

      for (; promising; promising &= promising - 1) {
        const int q = __ffs(promising) - 1;
        List<T> list(lists, first_query + q, piece);
#pragma unroll 1
        for (int own = 0; own < PER_LANE; ++own) {
          const T cost = kept[q][own];
          const int64 row = first_row + row_in_tile(own);
          const bool may_enter = row < rows && !(cost > list.template bound<T>(root));
          if (__any_sync(ALL_LANES, may_enter))
            list.offer(root ? sqrt(cost) : cost, may_enter ? row : -1);
        }
      }
    });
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
