// Standardises each row and channel. A block takes one row at a time, with its threads laid over
// (frame, channel). An empty row writes nothing.
//
// Sums are in double, about the row's first frame, so a constant row is exactly zero and a large
// offset costs no precision. Doubles are first scaled by a power of two, so that their squares
// neither overflow nor vanish.

// Combines the values of all threads that have the same channel. Threads past `depth` sit out.
template <int THREADS, class Combine>
__device__ double across_frames(double value, int width, int depth, Combine combine) {
  __shared__ double partial[THREADS];
  const int level = threadIdx.x / width;
  __syncthreads();
  partial[threadIdx.x] = value;
  for (int stride = 1; stride < depth; stride *= 2) {
    __syncthreads();
    if (level % (2 * stride) == 0 && level + stride < depth)
      partial[threadIdx.x] = combine(partial[threadIdx.x], partial[threadIdx.x + stride * width]);
  }
  __syncthreads();
  return partial[threadIdx.x % width];
}

template <class T, int THREADS>
__global__ void standardize(const T* __restrict__ frames, const int64* __restrict__ row_splits,
                            int64 rows, int channels, T* __restrict__ out) {
  const int width = min(channels, THREADS), depth = THREADS / width, level = threadIdx.x / width;
  const auto add = [](double a, double b) { return a + b; };
  const auto larger = [](double a, double b) { return fmax(a, b); };

  for (int64 row = blockIdx.x; row < rows; row += gridDim.x) {
    const int64 start = row_splits[row], stop = row_splits[row + 1];
    if (start == stop) continue;
    for (int first_channel = 0; first_channel < channels; first_channel += width) {
      const int channel = first_channel + threadIdx.x % width;
      const bool is_active = level < depth && channel < channels;
      const auto each = [&](auto visit) {
        if (is_active)
          for (int64 i = start + level; i < stop; i += depth) visit(i * channels + channel);
      };

      double scale = 1;
      if constexpr (sizeof(T) == 8) {
        double peak = 0;
        each([&](int64 at) { peak = fmax(peak, fabs(frames[at])); });
        int exponent;
        frexp(across_frames<THREADS>(peak, width, depth, larger), &exponent);
        scale = ldexp(1.0, min(-exponent, 1023));
      }
      const double origin = is_active ? frames[start * channels + channel] * scale : 0;
      double mean = 0, squares = 0;
      const auto centred = [&](int64 at) { return frames[at] * scale - origin - mean; };

      double sum = 0;
      each([&](int64 at) { sum += centred(at); });
      mean = across_frames<THREADS>(sum, width, depth, add) / (stop - start);
      each([&](int64 at) { squares += centred(at) * centred(at); });
      squares = across_frames<THREADS>(squares, width, depth, add);
      const double factor = squares == 0 ? 0 : sqrt((stop - start) / squares);
      each([&](int64 at) { out[at] = centred(at) * factor; });
    }
  }
}
