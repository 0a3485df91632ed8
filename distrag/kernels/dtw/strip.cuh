// The DTW recurrence for a warp that holds a strip of y, with K frames in each lane, and goes down
// the frames of x. Rows of y lie end to end, with *walls* between them that no path crosses.
//
// Under a limited slope a row of the table depends only on earlier rows, and all lanes are at the
// same row. Under a free slope a cell also needs its left neighbour, so each lane runs a row behind
// the one before.

#include "recurrence.cuh"

// A cell. Where the starts are not asked for, the compiler drops the work on them.
template <class T>
struct Path {
  T sum;
  int start;
};

// The cheapest of three paths. The first wins a tie.
template <class T>
__device__ Path<T> cheapest(Path<T> a, Path<T> b, Path<T> c) {
  const T sum = least(a.sum, b.sum, c.sum);
  return {sum, a.sum == sum ? a.start : b.sum == sum ? b.start : c.start};
}

// A lane's last two cells, as its right neighbour gets them.
template <class T>
struct alignas(16) Edge {
  Path<T> inner, outer;

  // What enters a search from the frames before its piece. pieces.py has the same start.
  __device__ static Edge before_the_piece() { return {{T(0), -1}, {T(0), -1}}; }
};

struct Unrecorded {
  template <class T>
  __device__ void operator()(int k, T best, T diagonal, T up) const {}
};

// A lane's part of the table. `Costs` has `extend(path, k)`, which adds the cost of its frame k.
template <class T, int K, bool LIMITED, bool STARTS>
struct Row {
  uint32 walls = 0;  // Bit k + 1 is set if there is a wall at frame k.
  Path<T> cells[K];
  // Under a limited slope, the paths that enter each cell from (i - 2, j - 1) by way of (i - 1, j).
  Path<T> steep[K];
  Path<T> corner;  // Under a free slope, the cell (i - 1, j - 1) of the first frame.

  __device__ void clear() {
    corner = {infinity<T>(), 0};
#pragma unroll
    for (int k = 0; k < K; ++k) cells[k] = steep[k] = corner;
  }

  // An edge leaves out what the recurrence does not need, so that it is neither stored nor
  // shuffled.
  __device__ Edge<T> edge() const {
    return needed({cells[K - 2], cells[K - 1]}, [](auto field) { return field; });
  }
  __device__ static Edge<T> from_left(const Edge<T>& own) {
    return needed(own, [](auto field) { return __shfl_up_sync(ALL_LANES, field, 1); });
  }
  template <class Get>
  __device__ static Edge<T> needed(const Edge<T>& edge, Get get) {
    const auto path = [&](Path<T> p) { return Path<T>{get(p.sum), STARTS ? get(p.start) : 0}; };
    return {LIMITED ? path(edge.inner) : Path<T>{}, path(edge.outer)};
  }

  // Prepares a search under a free slope: from the row before the first, any frame costs nothing.
  __device__ void open(int first_frame) {
    corner = {T(0), first_frame};
#pragma unroll
    for (int k = 0; k < K; ++k) cells[k] = {T(0), first_frame + k + 1};
  }

  // Computes the first row of a search under a limited slope.
  template <class Costs>
  __device__ void begin(const Costs& costs, int first_frame) {
#pragma unroll
    for (int k = 0; k < K; ++k) {
      cells[k] = costs.extend({T(0), first_frame + k}, k);
      steep[k].sum = infinity<T>();
    }
  }

  // Computes the next row. `left` is of the row before under a limited slope, and else of this row.
  // A path that starts at a wall has the sum `entering`.
  template <bool HAS_WALLS, class Costs, class Recorder = Unrecorded>
  __device__ void advance(const Costs& costs, const Edge<T>& left, T entering = infinity<T>(),
                          Recorder record = {}) {
    // `other` is the cell (i - 1, j - 2) under a limited slope, and otherwise (i, j - 1).
    Path<T> diagonal = LIMITED ? left.outer : corner, other = LIMITED ? left.inner : left.outer;
    corner = left.outer;
#pragma unroll
    for (int k = 0; k < K; ++k) {
      if (HAS_WALLS && (walls >> (k + 1) & 1)) diagonal.sum = entering, other.sum = infinity<T>();
      if (HAS_WALLS && LIMITED && k == 0 && (walls & 1)) other.sum = infinity<T>();
      const Path<T> up = cells[k];
      if constexpr (LIMITED) {
        cells[k] = costs.extend(cheapest(diagonal, other, steep[k]), k);
        steep[k] = costs.extend(diagonal, k);
        other = diagonal;
      } else {
        const Path<T> best = cheapest(diagonal, up, other);
        record(k, best.sum, diagonal.sum, up.sum);
        other = cells[k] = costs.extend(best, k);
      }
      diagonal = up;
    }
  }

  __device__ void keep_if(bool is_kept, const Row& next) {
    const auto keep = [&](Path<T>& path, const Path<T>& other) {
      path = {is_kept ? other.sum : path.sum, is_kept ? other.start : path.start};
    };
    keep(corner, next.corner);
#pragma unroll
    for (int k = 0; k < K; ++k) keep(cells[k], next.cells[k]), keep(steep[k], next.steep[k]);
  }
};
