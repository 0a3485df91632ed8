// Short filters along each list, whose end frames repeat beyond its ends.

#include "../warp.cuh"

// A thread makes one channel of one frame, under each of the `orders` rows of `taps`.
template <class T>
__global__ void correlate(const T* __restrict__ frames, int64 count, int64 channels,
                          const int64* splits, const int64* rows, const T* __restrict__ taps,
                          int orders, int width, T* __restrict__ out) {
  for (int64 value = first_thread(); value < count * channels; value += all_threads()) {
    const int64 frame = value / channels, channel = value - frame * channels;
    const int64 first = splits[rows[frame]], last = splits[rows[frame] + 1] - 1;
    for (int order = 0; order < orders; ++order) {
      T sum = 0;
      for (int tap = 0; tap < width; ++tap) {
        const T weight = taps[order * width + tap];
        const int64 source = min(max(frame + tap - width / 2, first), last);
        // A NaN must not spread through a tap of 0.
        if (weight != 0) sum += weight * frames[source * channels + channel];
      }
      out[(frame * orders + order) * channels + channel] = sum;
    }
  }
}
