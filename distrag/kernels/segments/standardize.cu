// Standardizes float32 rows. A block takes a few channels of one row, and reads them twice. They
// are few enough for the second read to come from the cache. The arithmetic is that of `Moments` in
// reduce.cu, and of `Rescale` in combine.cu.

#include "../warp.cuh"

// A thread takes N neighbouring channels, and `width` threads lie side by side. Rows of more than
// `longest` frames are left alone.
template <int THREADS, int N>
__global__ void __launch_bounds__(THREADS, 512 / THREADS)
    standardize(const float* __restrict__ frames, const int64* __restrict__ splits, int64 rows,
                int channels, int width, int longest, bool scales, float* __restrict__ out) {
  using Values = Pack<float, N>;
  constexpr int BATCH = 8, MAX_WIDTH = 16 / N;
  __shared__ double2 partials[THREADS / WARP][MAX_WIDTH][N], results[MAX_WIDTH][N];
  const int packs = channels / N, groups = (packs - 1) / width + 1;
  const int column = threadIdx.x % width, level = threadIdx.x / width, depth = THREADS / width;

  for (int64 job = blockIdx.x; job < rows * groups; job += gridDim.x) {
    const int64 start = splits[job / groups], length = splits[job / groups + 1] - start;
    if (!length || length > longest) continue;
    const int pack = job % groups * width + column, count = pack < packs ? length : 0;
    const int64 offset = start * packs + min(pack, packs - 1);
    const Values* const source = reinterpret_cast<const Values*>(frames) + offset;
    const auto for_each_frame = [&](auto visit) {
      for (int at = level; at < count; at += BATCH * depth) {
        Values batch[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
          if (at + i * depth < count) batch[i] = source[int64(at + i * depth) * packs];
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
          if (at + i * depth < count) visit(batch[i], at + i * depth);
      }
    };

    const Values origins = *source;
    double sums[N] = {}, squares[N] = {};
    for_each_frame([&](const Values& values, int) {
#pragma unroll
      for (int n = 0; n < N; ++n) {
        const double deviation = double(values.at[n]) - origins.at[n];
        sums[n] += deviation, squares[n] += deviation * deviation;
      }
    });
#pragma unroll
    for (int n = 0; n < N; ++n) {
      for (int distance = width; distance < WARP; distance *= 2) {
        sums[n] += __shfl_xor_sync(ALL_LANES, sums[n], distance);
        squares[n] += __shfl_xor_sync(ALL_LANES, squares[n], distance);
      }
      if (this_lane() < width) partials[threadIdx.x / WARP][column][n] = {sums[n], squares[n]};
    }
    __syncthreads();
    if (const int n = level; n < N) {
      double sum = 0, spread = 0;
      for (const auto& of_warp : partials)
        sum += of_warp[column][n].x, spread += of_warp[column][n].y;
      const double shift = sum / length;
      spread -= shift * sum;
      const double factor = !scales ? 1 : spread <= 0 ? 0 : sqrt(double(length)) / sqrt(spread);
      // A spread that is not finite turns the factor into NaN.
      results[column][n] = {source->at[n] + shift, factor + (spread - spread)};
    }
    __syncthreads();
    double2 own[N];
#pragma unroll
    for (int n = 0; n < N; ++n) own[n] = results[column][n];
    for_each_frame([&](Values values, int at) {
#pragma unroll
      for (int n = 0; n < N; ++n) values.at[n] = (values.at[n] - own[n].x) * own[n].y;
      reinterpret_cast<Values*>(out)[offset + int64(at) * packs] = values;
    });
  }
}
