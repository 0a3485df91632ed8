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
// A *plane* has one part of eight channels of all frames. A *group* of 32 channels has four planes
// of high parts, and then any low ones.

#include "../tapes.cuh"

constexpr int GROUP_CHANNELS = 32, HIGH_PLANES = GROUP_CHANNELS / 8;

template <bool SPLIT>
constexpr int GROUP_PLANES = SPLIT ? 2 * HIGH_PLANES : HIGH_PLANES;

// A frame's entry in a plane.
using Halves = Pack<uint32, 4>;

// A number with twice the precision of a float.
struct TwoFloats {
  float high, low;
};

// Where a frame is in its row, and that row's window.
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

// Each frame of `values` is aligned to 16 bytes, and padded with zeros to `pitch` channels. Each
// plane has `room` entries, so that it is aligned too.
struct Side {
  const float* values;
  Frame* frames;
  Halves* planes;
  int64 count, room, channels, pitch;

  __device__ int groups() const { return (int(channels) + GROUP_CHANNELS - 1) / GROUP_CHANNELS; }
};
