// The DTW recurrence for a warp that holds a strip of y, with K frames in each lane, and goes down
// the frames of x. Rows of y lie end to end, with *walls* between them that no path crosses.
//
// Under a limited slope a row of the table depends only on earlier rows, and all lanes are at the
// same row. Under a free slope a cell also needs its left neighbour, so each lane runs a row behind
// the one before.
//
// `Costs` has `extend(path, k)`, which adds the cost of the lane's frame k. Bit k + 1 of `walls` is
// set if there is a wall at that frame.

#include "recurrence.cuh"

// A cell. Where the starts are not asked for, the compiler drops the work on them.
template <class T>
struct Path {
  T sum;
  int start;
};

// A lane's last two cells, as its right neighbour gets them.
template <class T>
struct alignas(16) Edge {
  Path<T> inner, outer;

  // What enters a search from the frames before its piece. pieces.py has the same start.
  __device__ static Edge before_the_piece() { return {{T(0), -1}, {T(0), -1}}; }
};

template <bool STARTS, class T>
__device__ Path<T> from_left(Path<T> own) {
  return {__shfl_up_sync(ALL_LANES, own.sum, 1),
          STARTS ? __shfl_up_sync(ALL_LANES, own.start, 1) : 0};
}

// Sums keep their order as unsigned integers. Setting the sign bit puts one after all others.
__device__ uint32 rank_of(float sum, bool is_last = false) {
  return __float_as_uint(sum) + (uint32(is_last) << 31);
}
__device__ uint64 rank_of(double sum, bool is_last = false) {
  return __double_as_longlong(sum) + (uint64(is_last) << 63);
}
__device__ float sum_of(uint32 rank) { return __uint_as_float(rank); }
__device__ double sum_of(uint64 rank) { return __longlong_as_double(rank); }

// A lane's part of the table.
template <class T, int K, bool LIMITED, bool STARTS>
struct Row;

template <class T, int K, bool STARTS>
struct Row<T, K, false, STARTS> {
  uint32 walls;
  Path<T> cells[K];
  // The best way into each cell of the next row from this one, and whether it is straight down.
  Path<T> above[K];
  bool is_straight[K];
  // How each cell was entered, as `Moves` in band.cuh has it.
  int moves[K];

  // Lets paths start in the next row at each frame whose bit is set, as in `walls`.
  __device__ void open(uint32 frames, int first_frame) {
#pragma unroll
    for (int k = 0; k < K; ++k) {
      above[k] = {frames >> (k + 1) & 1 ? T(0) : infinity<T>(), first_frame + k};
      is_straight[k] = false;
    }
  }

  __device__ Edge<T> edge() const {
    return {{}, {cells[K - 1].sum, STARTS ? cells[K - 1].start : 0}};
  }
  __device__ Edge<T> left_edge() const { return {{}, from_left<STARTS>(cells[K - 1])}; }

  // Computes the next row, given the left neighbour's. Ties go to the diagonal, and then upward.
  template <bool HAS_WALLS, class Costs>
  __device__ void advance(const Costs& costs, const Edge<T>& left) {
    Path<T> before = left.outer;
#pragma unroll
    for (int k = 0; k < K; ++k) {
      const auto beside = rank_of(before.sum, HAS_WALLS && (walls >> (k + 1) & 1));
      const bool is_level = beside < rank_of(above[k].sum);
      const T best = sum_of(min(beside, rank_of(above[k].sum)));
      const Path<T> cell = costs.extend({best, is_level ? before.start : above[k].start}, k);
      moves[k] = is_level ? 3 : is_straight[k];
      is_straight[k] = rank_of(cell.sum) < beside;
      above[k] = {sum_of(min(beside, rank_of(cell.sum))),
                  is_straight[k] ? cell.start : before.start};
      before = cells[k] = cell;
    }
  }
};

template <class T, int K, bool STARTS>
struct Row<T, K, true, STARTS> {
  uint32 walls;
  Path<T> cells[K];
  // The paths that enter each cell of the next row from (i - 1, j - 1) by way of (i, j).
  Path<T> steep[K];

  // Computes the first row, in which a path may start at any frame.
  template <class Costs>
  __device__ void begin(const Costs& costs, int first_frame) {
#pragma unroll
    for (int k = 0; k < K; ++k) {
      cells[k] = costs.extend({T(0), first_frame + k}, k);
      steep[k].sum = infinity<T>();
    }
  }

  __device__ Edge<T> edge() const {
    const auto path = [&](int k) { return Path<T>{cells[k].sum, STARTS ? cells[k].start : 0}; };
    return {path(K - 2), path(K - 1)};
  }
  __device__ Edge<T> left_edge() const {
    return {from_left<STARTS>(cells[K - 2]), from_left<STARTS>(cells[K - 1])};
  }

  // Computes the next row, given the left neighbour's part of this one.
  template <bool HAS_WALLS, class Costs>
  __device__ void advance(const Costs& costs, const Edge<T>& left) {
    Path<T> diagonal = left.outer, shallow = left.inner;
#pragma unroll
    for (int k = 0; k < K; ++k) {
      if (HAS_WALLS && (walls >> (k + 1) & 1)) diagonal.sum = shallow.sum = infinity<T>();
      if (HAS_WALLS && k == 0 && (walls & 1)) shallow.sum = infinity<T>();
      const T best = least(diagonal.sum, shallow.sum, steep[k].sum);
      int start = steep[k].start;
      if (shallow.sum == best) start = shallow.start;
      if (diagonal.sum == best) start = diagonal.start;
      const Path<T> up = cells[k];
      cells[k] = costs.extend({best, start}, k);
      steep[k] = costs.extend(diagonal, k);
      shallow = diagonal, diagonal = up;
    }
  }
};
