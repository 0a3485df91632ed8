// What both profile kernels share. pieces.py explains a piece.

#include "../dtw/recurrence.cuh"

struct Piece {
  int64 query, first, cut, stop, offset;
};

// The number of `walls` that lie before `frame`. The last wall is past all frames.
__device__ int64 walls_before(const int64* walls, int64 count, int64 frame) {
  int64 low = 0;
  for (int64 high = count - 1; low < high;) {
    const int64 middle = (low + high) / 2;
    if (walls[middle] < frame)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}
