// Definitions for the kernels that write and read tapes. tapes.py defines the terms.

#include "../warp.cuh"

// The last of `count` ascending `splits` that is at or before `position`, or else the first.
template <class Index>
__device__ int last_at_or_before(const Index* splits, int count, Index position) {
  int low = 0, high = count;
  while (high - low > 1) {
    const int middle = low + (high - low) / 2;
    (splits[middle] <= position ? low : high) = middle;
  }
  return low;
}

// Describes the K frames that one lane holds during one strip.
struct alignas(16) Slot {
  int row;
  int first_frame;  // at or past `length` in a slot that is only padding
  int length;
  int radius;
};

// A held strip is [channel][k / WIDE][lane][k % WIDE], so that a warp's loads are contiguous.
template <class T>
constexpr int WIDE = 16 / sizeof(T);

// The values in one channel of a held strip. A slot is padded to whole loads.
template <class T, int K>
constexpr int CHANNEL_SIZE = (K + WIDE<T> - 1) / WIDE<T> * WIDE<T> * WARP;

// The streamed tape is [step / group][channel][step % group][R]. This gives the place of a step's
// first channel, in packs of R. `group` is a power of two.
__device__ int64 place_of_step(int64 step, int channels, int group) {
  return group == 1 ? step * channels : step + (step & -group) * (channels - 1);
}

template <class T>
__device__ T infinity() {
  return T(__int_as_float(0x7f800000));
}
template <class T>
__device__ T not_a_number() {
  return T(__int_as_float(0x7fc00000));
}
