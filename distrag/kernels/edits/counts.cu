// The table that counts errors, with a warp for each pair. __init__.py describes a cell. A lane
// holds K tokens of the reference, and runs one token of the hypothesis behind the lane before it.

#include "../warp.cuh"

constexpr int64 ERROR = int64(1) << 32, STEP = 1 << 30;

// `edges` has a cell for each token of the hypotheses, which passes from one strip to the next.
template <int K>
__global__ void last_cells(const int64* __restrict__ references,
                           const int64* __restrict__ reference_splits,
                           const int64* __restrict__ hypotheses,
                           const int64* __restrict__ hypothesis_splits, int64 pairs, int64* edges,
                           int64* __restrict__ out) {
  const int lane = this_lane();
  for (int64 pair = first_warp(); pair < pairs; pair += all_warps()) {
    const int64 *const x = references + reference_splits[pair], start = hypothesis_splits[pair];
    const int n = reference_splits[pair + 1] - reference_splits[pair];
    const int m = hypothesis_splits[pair + 1] - start;
    if (n == 0 && lane == 0) out[pair] = m * ERROR;

    for (int strip = 0; strip < n; strip += K * WARP) {
      const int first = strip + lane * K, last_lane = min((n - 1 - strip) / K, WARP - 1);
      int64 tokens[K], cells[K], corner = first * ERROR;
#pragma unroll
      for (int k = 0; k < K; ++k)
        tokens[k] = x[min(first + k, n - 1)], cells[k] = (first + k + 1) * ERROR;

      for (int j = -lane; j + lane < m + last_lane; ++j) {
        int64 up = __shfl_up_sync(ALL_LANES, cells[K - 1], 1);
        if (j < 0 || j >= m) continue;
        if (lane == 0) up = strip ? edges[start + j] : (j + 1) * ERROR;
        const int64 token = hypotheses[start + j];
        int64 diagonal = corner;
        corner = up;
#pragma unroll
        for (int k = 0; k < K; ++k) {
          const int64 paired = diagonal + 2 * STEP + (tokens[k] == token ? 0 : ERROR + 1);
          diagonal = cells[k];
          up = cells[k] = min(min(cells[k] + ERROR, paired), up + ERROR + STEP) & ~(3 * STEP);
        }
        if (lane == WARP - 1) edges[start + j] = up;
      }
#pragma unroll
      for (int k = 0; k < K; ++k)
        if (first + k == n - 1) out[pair] = cells[k];
      __syncwarp();
    }
  }
}
