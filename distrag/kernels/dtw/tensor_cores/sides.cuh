// A batch of wide frames, in the form that split.cu writes and tables.cu reads.
//
// A frame's *residual* is the frame less the mean of its channels. Under the cosine cost the frame
// is first made a unit vector. The squared distance of two frames is that of their residuals plus
// that of their means. Taking the mean out keeps a large offset from cancelling in dot products.
//
// Tensor cores multiply float16. So a residual is scaled into their range, and each value is SPLIT
// into two halves of one word: its nearest float16, and the rest. Frames that came as float16 keep
// their mean and are not split, so that a word holds two channels.

#include "../tapes.cuh"

constexpr int GROUP_WORDS = 16;

// A number with twice the precision of a float.
struct TwoFloats {
  float high, low;
};

// Where a frame is in its row, and that row's window.
struct alignas(16) Place {
  int row, index, length, radius;
};

// What turns the dot product of two frames' words into their squared distance.
struct alignas(16) Summary {
  float scale;       // of the words
  float squares;     // the residual's squared length
  TwoFloats offset;  // the mean times the root of the number of channels
};

struct Frame {
  Place place;
  Summary summary;
  // Under the cosine cost, the frame times both of these is a unit vector. The first is a power of
  // two, which keeps the second in range, or 0 if the frame is zero.
  float coarse_unit;
  TwoFloats fine_unit;
  int is_spoiled;
};

// `words` is (groups, count, GROUP_WORDS). It and `frames` may be read a tile past their ends.
struct Side {
  const float* values;
  Frame* frames;
  uint32* words;
  int64 count, channels, groups;
};
