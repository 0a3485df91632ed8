// Writes the anchors of CM: each column's minimum, quartiles and maximum, as 16-bit codes. Codes
// rise with the values, so nothing is sorted: two histograms find a code of given rank, a byte at a
// time. A block takes up to COLUMNS columns of one matrix, and has a warp for each.

#include "../warp.cuh"
#include "matrix.cuh"

constexpr int BINS_A_LANE = 256 / WARP;

__device__ int padded(int bin) { return bin + bin / WARP; }  // so that lanes read different banks

// Returns the bin that holds the value of a rank, and lowers `rank` to its rank in that bin.
__device__ int find_bin(const int* counts, int& rank) {
  int own = 0;
  for (int i = 0; i < BINS_A_LANE; ++i) own += counts[padded(this_lane() * BINS_A_LANE + i)];
  const int end = inclusive_sum(own), holder = __popc(__ballot_sync(ALL_LANES, end <= rank));
  rank -= __shfl_sync(ALL_LANES, end - own, holder);
  int bin = holder * BINS_A_LANE;
  while (counts[padded(bin)] <= rank) rank -= counts[padded(bin++)];
  return bin;
}

template <int COLUMNS>
__global__ void find_anchors(const float* __restrict__ frames, const int64* __restrict__ splits,
                             int64 matrices, int columns, const uint8* __restrict__ forms,
                             const void* headers, const int64* __restrict__ code_splits,
                             uint8* codes) {
  constexpr int THREADS = COLUMNS * WARP, PITCH = 256 + BINS_A_LANE + 1;
  __shared__ int counts[4][COLUMNS][PITCH], high_bytes[4][COLUMNS];
  const int groups = (columns - 1) / COLUMNS + 1, warp = threadIdx.x / WARP;
  for (int64 job = blockIdx.x; job < matrices * groups; job += gridDim.x) {
    const int64 matrix = job / groups;
    if (forms[matrix] != CM) continue;
    const Header header = static_cast<const Header*>(headers)[matrix];
    const int first = job % groups * COLUMNS, count = min(COLUMNS, columns - first);
    const int width = power_of_two_from(count), column = threadIdx.x % width;
    const float* const values = frames + splits[matrix] * columns + first + column;
    const auto for_each_code = [&](int histograms, auto visit) {
      __syncthreads();
      for (int i = threadIdx.x; i < histograms * COLUMNS * PITCH; i += THREADS)
        (&counts[0][0][0])[i] = 0;
      __syncthreads();
#pragma unroll 4
      for (int64 row = threadIdx.x / width; row < header.rows && column < count;
           row += THREADS / width)
        visit(header.quantize(values[row * columns], 65535));
      __syncthreads();
    };

    const int quarter = header.rows / 4;
    int ranks[4] = {0, quarter, 3 * quarter, header.rows - 1};
    for (int k = 0; k < 4 && header.rows < 5; ++k) ranks[k] = min(k, header.rows - 1);
    for_each_code(1, [&](int code) { atomicAdd(&counts[0][column][padded(code >> 8)], 1); });
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int bin = warp < count ? find_bin(counts[0][warp], ranks[k]) : 0;
      if (this_lane() == 0) high_bytes[k][warp] = bin;
    }
    for_each_code(4, [&](int code) {
      for (int k = 0; k < 4; ++k)
        if (code >> 8 == high_bytes[k][column])
          atomicAdd(&counts[k][column][padded(code & 255)], 1);
    });
    if (warp >= count) continue;

    uint8* const out = codes + code_splits[matrix] + header_end(CM) + 8 * int64(first + warp);
    int anchor = -1;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int code = high_bytes[k][warp] << 8 | find_bin(counts[k][warp], ranks[k]);
      anchor = min(max(k < header.rows ? code : 0, anchor + 1), 65532 + k);
      if (this_lane() == 0) store_two(out + 2 * k, anchor);
    }
  }
}
