// The steps before and after the Fourier transform in Kaldi's filterbank features.

#include "../warp.cuh"

struct Framing {
  int64 shift, start, removes_mean, seed;
  double scale, dither, preemphasis;
};

// SplitMix64's output function.
__device__ uint64 mixed(uint64 bits) {
  bits += 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

// A standard normal number, by the Box-Muller transform.
__device__ float normal(uint64 counter) {
  const uint64 bits = mixed(counter);
  const float radius = ((bits >> 40) + 1) * 0x1p-24f, turns = (bits & 0xFFFFFF) * 0x1p-24f;
  return sqrtf(-2 * logf(radius)) * cospif(2 * turns);
}

// Noise is a hash of the seed, the row, the frame and the sample. A row is known by its length and
// its middle sample, so its noise is the same in any partition and in any collection.
__device__ uint64 frame_key(const float* wave, int64 length, int64 frame, uint64 seed) {
  const uint64 row_key = mixed(mixed(mixed(seed) + length) + __float_as_uint(wave[length / 2]));
  return mixed(row_key + frame);
}

__device__ int64 mirrored(int64 position, int64 length) {
  while (position < 0 || position >= length)
    position = position < 0 ? -position - 1 : 2 * length - 1 - position;
  return position;
}

// A warp makes a frame. It reads the samples twice, the second time from the cache: once for their
// mean, and once to write them.
template <bool DITHERS>
__global__ void cut_frames(const float* __restrict__ samples, const int64* splits,
                           const int64* frame_splits, const int64* rows, int64 first, int64 count,
                           Framing framing, const float* __restrict__ window, int size,
                           int padded_size, float* __restrict__ frames, float* energies) {
  const float scale = framing.scale, dither = framing.dither, preemphasis = framing.preemphasis;
  for (int64 own = first_warp(); own < count; own += all_warps()) {
    const int64 row = rows[first + own], number = first + own - frame_splits[row];
    const int64 length = splits[row + 1] - splits[row];
    const int64 start = framing.start + number * framing.shift;
    const float* wave = samples + splits[row];
    const bool is_inside = start >= 0 && start + size <= length;
    const uint64 key = DITHERS ? frame_key(wave, length, number, framing.seed) : 0;
    const auto sample = [&](int at) {
      const float value = scale * wave[is_inside ? start + at : mirrored(start + at, length)];
      return DITHERS ? value + dither * normal(key + at) : value;
    };

    float total = 0, energy = 0;
#pragma unroll 4
    for (int at = this_lane(); at < size; at += WARP) total += sample(at);
    const float mean = framing.removes_mean ? warp_sum(total) / size : 0;
    float* frame = frames + own * padded_size;
#pragma unroll 4
    for (int at = this_lane(); at < padded_size; at += WARP) {
      float windowed = 0;
      if (at < size) {
        const float value = sample(at) - mean, before = sample(max(at - 1, 0)) - mean;
        energy += value * value;
        windowed = (value - preemphasis * before) * window[at];
      }
      frame[at] = windowed;
    }
    energy = warp_sum(energy);
    if (this_lane() == 0) energies[own] = energy;
  }
}

// A thread makes one value. `spectra` has `bins` complex numbers for each frame.
template <class Index>
__global__ void apply_filters(const float* spectra, int bins, const int* firsts, const int* counts,
                              const float* __restrict__ weights, int filters, Index values,
                              float least, float* __restrict__ out) {
  for (Index value = first_thread(); value < values; value += all_threads()) {
    const int filter = value % filters, count = counts[filter];
    const float2* __restrict__ spectrum =
        reinterpret_cast<const float2*>(spectra) + int64(value / filters) * bins + firsts[filter];
    float sum = 0;
    for (int tap = 0; tap < count; ++tap) {
      const float2 z = spectrum[tap];
      sum = fmaf(weights[tap * filters + filter], fmaf(z.x, z.x, z.y * z.y), sum);
    }
    out[value] = logf(sum < least ? least : sum);  // fmaxf would hide a NaN
  }
}
