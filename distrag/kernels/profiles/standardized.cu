// Distance profiles of z-normalised spans, a block to a piece and a thread to a span.
//
// A thread takes a strip of K frames of its span at a time, normalises them, and goes down the
// frames of the query that the window allows. It gives up once a whole column is over the limit.

#include "pieces.cuh"

[[maybe_unused]] constexpr double LEAST_PEAK = 1e-300;  // as in pieces.py

// A thread's own array in global memory. Those of all threads are interleaved, so that a warp's
// accesses are contiguous.
template <class T>
struct Own {
  T* all;
  __device__ T& operator[](int64 index) const {
    return all[index * all_threads() + first_thread()];
  }
};

// `y` is (channels, frames). For each thread, `edges` has room for a query's length, `moments` for
// three values for each channel, and `scores` for K.
template <class T, class Cost, int K, bool ONE_CHANNEL>
__global__ void __launch_bounds__(128)
    standardized(const T* __restrict__ x, const int64* __restrict__ x_splits,
                 const T* __restrict__ y, int64 y_frames, int channels,
                 const int64* __restrict__ walls, int64 wall_count,
                 const int64* __restrict__ pieces, int64 piece_count,
                 const int64* __restrict__ radii, const T* __restrict__ limits, T* edges,
                 double* moments, T* scores, T* __restrict__ sums) {
  if (ONE_CHANNEL) channels = 1;
  const Own<T> edge = {edges}, own_scores = {scores};
  const Own<double> own_moments = {moments};

  // Values are measured from the span's first frame, so a large offset does not cancel.
  const auto set_moments = [&](const T* span, int length) {
    for (int channel = 0; channel < channels; ++channel, span += y_frames) {
      double peak = sizeof(T) == 8 ? LEAST_PEAK : 1, total = 0, squares = 0;
      if constexpr (sizeof(T) == 8)
        for (int j = 0; j < length; ++j) peak = fmax(peak, fabs(span[j] - span[0]));
      const double unit = 1 / peak;
      for (int j = 0; j < length; ++j) {
        const double shifted = (double(span[j]) - span[0]) * unit;
        total += shifted, squares += shifted * shifted;
      }
      const double mean = total / length, variance = squares / length - mean * mean;
      own_moments[3 * channel] = unit, own_moments[3 * channel + 1] = mean;
      own_moments[3 * channel + 2] = variance > 0 ? 1 / sqrt(variance) : 0;
    }
  };

  const auto banded = [&](const T* query, const T* span, int length, int radius, T limit) {
    for (int strip = 0;; strip += K) {
      T held[K], cells[K];
      for (int channel = 0; channel < channels; ++channel) {
        const T* const values = span + channel * y_frames;
        const double unit = sizeof(T) == 8 ? own_moments[3 * channel] : 1;
        const double mean = own_moments[3 * channel + 1], scale = own_moments[3 * channel + 2];
#pragma unroll
        for (int k = 0; k < K; ++k) {
          const double shifted = double(values[min(strip + k, length - 1)]) - values[0];
          held[k] = (shifted * unit - mean) * scale;
          if (!ONE_CHANNEL) own_scores[channel * K + k] = held[k];
        }
      }
#pragma unroll
      for (int k = 0; k < K; ++k) cells[k] = infinity<T>();

      const int first = max(strip - radius, 0), stop = min(strip + K + radius, length);
      T corner = first ? edge[first - 1] : strip ? infinity<T>() : T(0), lowest = infinity<T>();
      for (int i = first; i < stop; ++i) {
        const T* const frame = query + int64(i) * channels;
        T costs[K] = {};
        for (int channel = 0; channel < channels; ++channel)
#pragma unroll
          for (int k = 0; k < K; ++k)
            costs[k] = Cost::add(costs[k], ONE_CHANNEL ? held[k] : own_scores[channel * K + k],
                                 frame[channel]);
        T diagonal = corner, cell = corner = strip && i < strip + radius ? edge[i] : infinity<T>();
#pragma unroll
        for (int k = 0; k < K; ++k) {
          const T best = least(diagonal, cells[k], cell);
          cell = ONE_CHANNEL && Cost::is_sum ? Cost::add(best, held[k], *frame)
                                             : best + Cost::finish(costs[k]);
          // In unsigned arithmetic, this tests both edges of the window.
          if (uint32(strip + k - i + radius) > uint32(2 * radius)) cell = infinity<T>();
          diagonal = cells[k], cells[k] = cell;
        }
        edge[i] = cell, lowest = fmin(lowest, cell);
      }
      if (strip + K >= length) return pick<K / 2>(cells, length - 1 - strip);
      if (lowest > limit) return infinity<T>();
    }
  };

  for (int64 number = blockIdx.x; number < piece_count; number += gridDim.x) {
    const Piece piece = reinterpret_cast<const Piece*>(pieces)[number];
    const T *const query = x + x_splits[piece.query] * channels, limit = limits[piece.query];
    const int length = x_splits[piece.query + 1] - x_splits[piece.query];
    for (int64 last = piece.cut + threadIdx.x; last < piece.stop; last += blockDim.x) {
      const int64 start = last - length + 1;
      T sum = infinity<T>();
      if (walls[walls_before(walls, wall_count, start + 1)] > last) {
        set_moments(y + start, length);
        sum = banded(query, y + start, length, radii[piece.query], limit);
      }
      sums[piece.offset + last - piece.cut] = sum <= limit ? sum : infinity<T>();
    }
  }
}
