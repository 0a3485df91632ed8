// A batch of wide frames, in the form that split.cu writes and tables.cu reads.
//
// A frame's *residual* is the frame less the mean of its channels. Under the cosine cost the frame
// is first made a unit vector. The squared distance of two frames is that of their residuals plus
// that of their means. Taking the mean out keeps a large offset from cancelling in dot products.
//
// Tensor cores multiply float16. So a residual is scaled into their range, and each value is SPLIT
// in two: its nearest float16, which is its *high* part, and the *low* part that is left. Frames
// that came as float16 keep their mean, and have only high parts.
//
// The halves are stored in *groups* of 32 channels, and within those in *bundles* of eight frames,
// so that a tile's group is one range of memory. A bundle has four *planes* of high parts, of eight
// channels each, and then any low ones. For y the low ones come first, to face the high ones of x.

#include "../tapes.cuh"

constexpr int BUNDLE = 8, GROUP_CHANNELS = 32, HIGH_PLANES = GROUP_CHANNELS / 8;

template <bool SPLIT>
constexpr int GROUP_PLANES = SPLIT ? 2 * HIGH_PLANES : HIGH_PLANES;

// A frame's entry in a plane.
using Halves = Pack<uint32, 4>;

// A number with twice the precision of a float.
struct TwoFloats {
  float high, low;
};

// Where a frame is in its row, and that row's window. With no window, the radius is the length.
struct alignas(16) Place {
  int row, index, length, radius;
};

// What turns the dot product of two frames' halves into their squared distance.
struct alignas(16) Summary {
  float scale;       // of the halves
  float squares;     // the residual's squared length
  TwoFloats offset;  // the mean times the root of the number of channels
};

// A frame times both of these is a unit vector. The first is a power of two, which keeps the second
// in range.
struct Unit {
  float coarse;
  TwoFloats fine;
};

struct Frame {
  Place place;
  Summary summary;
  Unit unit;
  bool is_zero, is_spoiled;
};

// Each frame of `values` is aligned to 16 bytes, and padded with zeros to `pitch` channels.
struct Side {
  const float* values;
  Frame* frames;
  Halves* halves;
  int64 count, channels, pitch;

  __device__ int groups() const { return (int(channels) + GROUP_CHANNELS - 1) / GROUP_CHANNELS; }

  template <bool SPLIT>
  __device__ Halves* bundle(int group, int64 frame) const {
    const int64 bundles = (count + BUNDLE - 1) / BUNDLE;
    return halves + (group * bundles + frame / BUNDLE) * BUNDLE * GROUP_PLANES<SPLIT>;
  }
};
