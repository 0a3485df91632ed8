// The load-balanced walk over rows that reductions and scans share.
//
// All frames and row ends are put in one line, and the line is cut into equal *tiles*. A warp takes
// a tile for up to 32 channels. Its lanes form `depth` *levels* of `width` channels each. A short
// row goes to one level, so that several are done side by side, and a long row goes to all levels.

#include "../rows.cuh"

[[maybe_unused]] constexpr int LONGEST_SHORT_ROW = 32;
constexpr int BATCH = 8;  // loads that a lane has in flight

// The lanes that work on one row together, and this lane's place among them.
struct Team {
  int width, depth, level;

  template <class State, class Combine>
  __device__ State reduce(State state, Combine combine) const {
    for (int distance = width * depth / 2; distance >= width; distance /= 2) {
      union {
        State state;
        int words[(sizeof(State) + 3) / 4];
      } other = {state};
      for (int& word : other.words) word = __shfl_xor_sync(ALL_LANES, word, distance);
      state = combine(state, other.state);
    }
    return state;
  }

  // Folds `count` values that lie `stride` apart. `lift` turns a value and its number into a state.
  template <class T, class State, class Lift, class Combine>
  __device__ State fold(const T* values, int count, int64 stride, State total, Lift lift,
                        Combine combine) const {
    values += level * stride, stride *= depth;
    for (int at = level; at < count; at += BATCH * depth, values += BATCH * stride) {
      T batch[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (at + i * depth < count) batch[i] = values[i * stride];
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (at + i * depth < count) total = combine(total, lift(batch[i], at + i * depth));
    }
    return reduce(total, combine);
  }
};

// The part of a row that lies in a tile.
struct Piece {
  int64 row, start, stop;  // the whole row
  int64 first;
  int count;
  bool exists, begins_row, ends_row;
};

struct Tile {
  const int64* splits;
  int64 rows;
  int size, number, width, channel;
  bool is_active;  // lanes past the last channel only take part in shuffles

  __device__ Piece piece(int64 row) const {
    if (row >= rows) return {};
    const int64 begin = int64(number) * size - row, end = begin + size;  // in this row's frames
    const int64 start = splits[row], stop = splits[row + 1], first = max(start, begin);
    const int count = is_active ? min(stop, end) - first : 0;
    return {row, start, stop, first, count, start < end, start >= begin, stop < end};
  }
  __device__ int64 first_row() const { return find_row(splits, rows, int64(number) * size, 1); }
  __device__ int first_tile_of(const Piece& piece) const {
    return (piece.start + piece.row) / size;
  }
  __device__ Team all_levels() const { return {width, WARP / width, this_lane() / width}; }

  // Calls `visit(piece, team)` for each row from `row` on that has a piece here.
  template <class Visit>
  __device__ void walk(int64 row, Visit visit) const {
    const Team all = all_levels();
    for (;; row += all.depth) {
      const Piece own = piece(row + all.level);
      const bool is_long = own.exists && all.depth > 1 && own.stop - own.start > LONGEST_SHORT_ROW;
      if (own.exists && !is_long) visit(own, Team{width, 1, 0});
      const bool leads_level = (this_lane() & (width - 1)) == 0;
      for (unsigned lanes = __ballot_sync(ALL_LANES, is_long && leads_level); lanes;
           lanes &= lanes - 1)
        visit(piece(row + (__ffs(lanes) - 1) / width), all);
      if (!__all_sync(ALL_LANES, own.ends_row)) return;
    }
  }
};

template <class Visit>
__device__ void for_each_tile(const int64* splits, int64 rows, int channels, int width,
                              int tile_size, int tiles, Visit visit) {
  const int groups = (channels - 1) / width + 1;
  for (int64 job = first_warp(); job < int64(tiles) * groups; job += all_warps()) {
    const int channel = job % groups * width + this_lane() % width;
    visit(Tile{splits, rows, tile_size, int(job / groups), width, channel, channel < channels});
  }
}
