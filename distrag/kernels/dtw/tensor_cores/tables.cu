// DTW over wide frames, with the local costs from tensor cores. rectangles.py defines the terms.
//
// A block takes one strip of a rectangle, and goes down its frames of x a tile at a time. All warps
// fill the tile with costs. Then each row of x in the tile gets one warp for its recurrence.
//
// A strip overwrites its rectangle's `edges` with its last column of cells, and reports in
// `progress` how far it has come. The next strip reads that column as it appears. Strips are taken
// in the order of their depth, which rules out deadlock.

#include "tile.cuh"

enum class Goal {
  // `out[i * x_stride + j]` gets the value of row i of x and row j of y.
  Values,
  // The same, and `moves`, which must be zeros, gets what walk.cu records.
  Moves,
  // `out` and `starts` get the profiles of the rows of x, each from its entry in `offsets` on.
  FreeProfiles,
  LimitedProfiles,
};

struct Rectangle {
  int64 x_first, x_stop, y_first, y_cut, y_stop, first_offset, first_edge;
};

struct LaneCosts {
  Pack<float, PATCH> costs;
  __device__ Path<float> extend(Path<float> path, int k) const {
    return {path.sum + costs.at[k], path.start};
  }
};

// The frame of x at which the strip goes on after `top`. If the window allows it to skip frames,
// that is the one before the first that it needs, from which a diagonal move enters.
__device__ int next_top(const Side& x, int top, int x_stop, const Side& y, Span columns) {
  int needed = top;
  while (needed < x_stop) {
    const Place a = x.frames[needed].place;
    int index = a.length;
    for (int j = this_lane(); j < columns.count; j += WARP) {
      const Reach reach(a, y.frames[columns.first + j].place);
      if (a.index < reach.stop) index = min(index, max(reach.first, a.index));
    }
    index = __reduce_min_sync(ALL_LANES, index);
    needed += index - a.index;
    if (index < a.length) return max(needed - 1, top);
  }
  return x_stop;
}

// The `walls` of a lane whose frames begin at `first`. A spoiled frame has a wall after it.
__device__ uint32 walls_from(const Side& y, int first) {
  const auto frame = [&](int k) -> const Frame& {
    return y.frames[min(max(first + k, 0), int(y.count) - 1)];
  };
  uint32 walls = 0;
#pragma unroll
  for (int k = -1; k < PATCH; ++k) {
    const bool is_first = frame(k).place.index == 0;
    walls |= (is_first | frame(k - 1).is_spoiled) << (k + 1);
  }
  return walls;
}

template <class Cost, bool SPLIT, Goal GOAL, int MOVES_K, int MOVES_R>
__global__ void __launch_bounds__(THREADS, 1)
    tables(Side x, Side y, bool windowed, const int64* __restrict__ rectangles,
           const int64* __restrict__ depth_splits, int depths, uint64* next_item, int* progress,
           void* edges, const int64* __restrict__ offsets, int64 x_stride, float* __restrict__ out,
           int* __restrict__ starts, uint64* moves) {
  constexpr bool LIMITED = GOAL == Goal::LimitedProfiles;
  constexpr bool PROFILES = LIMITED || GOAL == Goal::FreeProfiles;
  static_assert(sizeof(Tile) <= 215 << 10, "Raise shared_bytes in __init__.py.");
  extern __shared__ Tile shared[];
  Tile& tile = *shared;
  constexpr int MAX_LAG = LIMITED ? 0 : WARP - 1;
  tile.reset<SPLIT>();
  const int lane = this_lane(), lag = LIMITED ? 0 : lane;

  for (int64 item; (item = take_item(next_item)) < depth_splits[depths];) {
    const int depth = last_at_or_before(depth_splits, depths, item);
    const int number = item - depth_splits[depth];
    const Rectangle& whole = reinterpret_cast<const Rectangle*>(rectangles)[number];
    const int x_stop = whole.x_stop, y_first = whole.y_first + depth * WIDTH;
    const Span columns = {y_first, min(int(whole.y_stop) - y_first, WIDTH)};
    const int own_first = y_first + lane * PATCH;
    Row<float, PATCH, LIMITED, PROFILES> row = {walls_from(y, own_first)};

    // Once the strip before has reached `stop`, its edges up to there may be read and overwritten.
    const auto wait_until = [&](int stop) {
      if (threadIdx.x == 0 && depth) {
        const volatile int* const before = progress + depth_splits[depth - 1] + number;
        while (*before < stop) __nanosleep(100);
        __threadfence();
      }
      __syncthreads();
    };
    const auto report = [&](int stop) {
      __syncthreads();
      if (threadIdx.x == 0) __threadfence(), *static_cast<volatile int*>(progress + item) = stop;
    };

    const auto record_move = [&](Place a, int k, uint64 move) {
      const Place b = tile.y_frames[lane * PATCH + k].place;
      const Band<MOVES_R> band(a.length, b.length, max(a.radius, b.radius));
      const Moves<MOVES_K, MOVES_R> table(offsets, a.row, a.length);
      const int frame = band.gap + b.index;
      atomicOr(moves + table.word(band, a.index, frame / MOVES_R),
               move << table.shift(frame % MOVES_R, a.index % MOVES_K));
    };

    // Runs the recurrence over `count` lines from `first`, which are of one row of x. One warp's
    // latency is what counts here. So the loop reads a line ahead and has no branch: an idle lane
    // computes too, and drops the result.
    const auto descend = [&](int first, int count, bool begins) {
      Tile::Line* line = tile.lines + first;
      if constexpr (LIMITED) {
        if (begins) row.begin(LaneCosts{line++->costs[lane]}, own_first), --count;
      } else {
        if (begins) row.open(PROFILES ? ~0u : row.walls, own_first);
      }
      Edge<float> incoming = line->incoming;
      LaneCosts next_costs = {(line -= lag)->costs[lane]};
      auto next = row;
#pragma unroll 4
      for (int i = -lag; i < count + MAX_LAG - lag; ++i, ++line) {
        const bool is_active = LIMITED || uint32(i) < uint32(count);
        const LaneCosts costs = next_costs;
        Edge<float> left = next.left_edge();
        if (lane == 0) left = incoming, incoming = line[1].incoming;
        next_costs = {line[1].costs[lane]};
        next = row;
        next.template advance<true>(costs, left);
        if (is_active && lane == WARP - 1) line->outgoing = (LIMITED ? row : next).edge();
        if constexpr (GOAL == Goal::Moves)
#pragma unroll
          for (int k = 0; k < PATCH; ++k)
            if (is_active && next.moves[k] && costs.costs.at[k] < infinity<float>())
              record_move(tile.x_frames[first + i].place, k, next.moves[k]);
        if (is_active) row = next;
      }
    };

    // Writes the results of a row of x, after its last frame.
    const auto deliver = [&](int x_row) {
#pragma unroll
      for (int k = 0; k < PATCH; ++k) {
        if (lane * PATCH + k >= columns.count || own_first + k < whole.y_cut) continue;
        if constexpr (PROFILES) {
          const int64 at = offsets[whole.first_offset + x_row] + own_first + k - whole.y_cut;
          out[at] = row.cells[k].sum;
          if (starts) starts[at] = row.cells[k].start;
        } else if (const Place b = tile.y_frames[lane * PATCH + k].place; b.index == b.length - 1) {
          out[x_row * x_stride + b.row] = row.cells[k].sum;
        }
      }
    };

    for (int top = whole.x_first; top < x_stop; top += HEIGHT) {
      if constexpr (!PROFILES) {
        const int next = windowed ? next_top(x, top, x_stop, y, columns) : top;
        if (next == x_stop) break;
        if (next > top) top = next, row.open(0, own_first);
      }
      const Span rows = {top, min(x_stop - top, HEIGHT)};
      tile.fill<Cost, SPLIT>(x, rows, y, columns, !PROFILES && windowed);

      wait_until(top + rows.count);
      Tile::Line& own_line = tile.lines[threadIdx.x];
      int4* const own_edge = static_cast<int4*>(edges) + whole.first_edge + top + threadIdx.x;
      if (threadIdx.x < rows.count) {
        own_line.incoming = Edge<float>::before_the_piece();
        // This bypasses L1, which would not see another multiprocessor's writes.
        if (depth) reinterpret_cast<int4&>(own_line.incoming) = __ldcg(own_edge);
        // The strip before may have skipped a cell outside the window.
        const Place a = tile.x_frames[threadIdx.x].place;
        if (!PROFILES && windowed && depth && !Reach(a, y.frames[y_first - 1].place).has(a.index))
          own_line.incoming.outer.sum = infinity<float>();
      }
      __syncthreads();

      for (int first = 0, count; first < rows.count; first += count) {
        const Place place = tile.x_frames[first].place;
        count = min(place.length - place.index, rows.count - first);
        // A row keeps its warp from tile to tile, and so its cells.
        if (place.row % (THREADS / WARP) != threadIdx.x / WARP) continue;
        descend(first, count, place.index == 0);
        if (place.index + count == place.length) deliver(place.row);
      }
      __syncthreads();
      if (threadIdx.x < rows.count) *own_edge = reinterpret_cast<const int4&>(own_line.outgoing);
      report(top + rows.count);
    }
    // A strip that skipped its last frames must still not overtake the one before.
    if (!PROFILES && windowed) wait_until(x_stop), report(x_stop);
  }
}
