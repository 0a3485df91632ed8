// One pair's table, and where its cells are stored.

#include "../warp.cuh"

struct Problem {
  double gamma;
  int64 radius;
  double fraction;
  int64 band;
};

// The columns of one table row, from `first` up to `stop`.
struct alignas(8) Extent {
  int first, stop;
};

// Cell (i, j) is stored at [(i + j) % band][i]. The cells of an anti-diagonal, which are computed
// together, are then contiguous, and only those inside the window take memory.
struct Pair {
  int n, m;
  bool is_valid;
  int below, above;  // how far j may lie below i, and above it
  int band;
  int64 pitch, first;

  __device__ Pair(const Problem& problem, const int64* lengths, int64 pair, int x_frames,
                  int y_frames)
      : band(problem.band), pitch(x_frames), first(pair * problem.band * x_frames) {
    const int64 x_length = lengths ? lengths[2 * pair] : x_frames;
    const int64 y_length = lengths ? lengths[2 * pair + 1] : y_frames;
    is_valid = 0 <= x_length && x_length <= x_frames && 0 <= y_length && y_length <= y_frames;
    n = is_valid ? x_length : 0, m = is_valid ? y_length : 0;
    const int64 share = ceil(problem.fraction * max(n, m));
    const int64 radius = problem.radius + share;
    below = min(radius + max(n - m, 0), int64(n)), above = min(radius + max(m - n, 0), int64(m));
  }

  __device__ int first_column(int i) const { return max(i - below, 0); }
  __device__ int stop_column(int i) const { return min(i + above + 1, m); }
  __device__ bool has(int i, int j) const {
    return i < n && first_column(i) <= j && j < stop_column(i);
  }
  // Whether a square of cells has any inside the window.
  __device__ bool meets(int i, int j, int size) const {
    return i < n && first_column(i) < j + size && j < stop_column(min(i + size, n) - 1);
  }
  // Where row i has its cell in a *line*, which is an anti-diagonal modulo `band`.
  __device__ int64 place(int line, int i) const { return first + line * pitch + i; }
};
