// Sorted lists of neighbours in global memory. `Lists` in __init__.py describes the fields. Few of
// a query's distances enter its list, so only the test against `bound` has to be fast.

#include "../warp.cuh"

struct Lists {
  void* distances;
  int64* rows;
  const float *x_penalties, *y_penalties;
  const int64 *x_labels, *y_labels;
  int64 pieces, k;
  double ceiling;
};

// One query's list for one piece. A whole warp calls the methods.
template <class T>
struct List {
  const Lists& all;
  int64 query;
  T* distances;
  int64* rows;

  __device__ List(const Lists& all, int64 query, int64 piece)
      : all(all),
        query(query),
        distances(static_cast<T*>(all.distances) + (query * all.pieces + piece) * all.k),
        rows(all.rows + (query * all.pieces + piece) * all.k) {}

  // No distance above this can enter, or with `squared`, no square. It may be NaN.
  template <class Wide>
  __device__ Wide bound(bool squared) const {
    const Wide worst = distances[all.k - 1];
    return (squared ? worst * worst : worst) * Wide(1.000001) + Wide(2e-38);
  }

  // Each lane offers one row, or -1 for none.
  __device__ void offer(T distance, int64 row) {
    if (row >= 0) {
      const float penalty = all.x_penalties[query] + all.y_penalties[row];
      distance = penalty == 0 ? fmin(distance, T(all.ceiling)) : T(penalty);
      if (all.x_labels && all.x_labels[query] == all.y_labels[row]) row = -1;
    }
    const auto enters = [&] { return row >= 0 && precedes(distance, row, all.k - 1); };
    while (const uint32 lanes = __ballot_sync(ALL_LANES, enters())) {
      const int source = __ffs(lanes) - 1;
      insert(__shfl_sync(ALL_LANES, distance, source), __shfl_sync(ALL_LANES, row, source));
      if (this_lane() == source) row = -1;
    }
  }

  __device__ bool precedes(T distance, int64 row, int place) const {
    const T other = distances[place];
    const int64 other_row = rows[place];
    if (other_row < 0 || distance < other) return true;
    if (distance > other) return false;
    return isnan(distance) == isnan(other) ? row < other_row : isnan(other);
  }

  // Moves the later entries back by one place, a warp's worth at a time.
  __device__ void insert(T distance, int64 row) {
    for (int place = all.k - 1 - this_lane();; place -= WARP) {
      const bool changes = place >= 0 && precedes(distance, row, place);
      const bool shifts = changes && place > 0 && precedes(distance, row, place - 1);
      const T new_distance = shifts ? distances[place - 1] : distance;
      const int64 new_row = shifts ? rows[place - 1] : row;
      __syncwarp();
      if (changes) distances[place] = new_distance, rows[place] = new_row;
      __syncwarp();
      if (!__all_sync(ALL_LANES, shifts)) return;
    }
  }
};

// The numbers of the tiles in a piece, in bit-reversed order. In their own order, rows that come
// ever nearer to a query would all enter its list.
struct Tiles {
  int first, count, turns, turn = 0;

  __device__ Tiles(int piece, int pieces, int tiles)
      : first(int64(tiles) * piece / pieces),
        count(int64(tiles) * (piece + 1) / pieces - first),
        turns(power_of_two_from(max(count, 2))) {}

  // Returns -1 after the last.
  __device__ int next() {
    while (turn < turns) {
      const int tile = __brev(turn++) >> (__clz(turns) + 1);
      if (tile < count) return first + tile;
    }
    return -1;
  }
};
