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
  int x_first, x_stop, y_first, y_cut, y_stop, first_offset;
  int64 first_edge;
};

struct LaneCosts {
  Pack<float, PATCH> costs;
  __device__ Path<float> extend(Path<float> path, int k) const {
    return {path.sum + costs.at[k], path.start};
  }
};

// The frame of x at which a strip goes on after `top`. If the window allows it to skip frames, that
// is the one before the first that it needs, from which a diagonal move enters.
__device__ int next_top(const Side& x, int top, int x_stop, Span columns) {
  int needed = top;
  while (needed < x_stop) {
    const Place a = x.frames[needed].place;
    int index = a.length;
    for (int j = this_lane(); j < columns.count; j += WARP) {
      const Reach reach(a, columns.side.frames[columns.first + j].place);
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
  for (int k = -1; k < PATCH; ++k)
    walls |= (frame(k).place.index == 0 | frame(k - 1).is_spoiled) << (k + 1);
  return walls;
}

// Runs the recurrence over `count` lines from `first`, which are of one row of x, and calls
// `record(line, k, move)` for each cell within the window. One warp's latency is what counts here.
// So the loop reads a line ahead and has no branch: an idle lane computes too, and drops the
// result.
template <bool LIMITED, bool STARTS, class Tile, class Record>
__device__ void descend(Row<float, PATCH, LIMITED, STARTS>& row, Tile& tile, int first, int count,
                        Record record) {
  constexpr int MAX_LAG = LIMITED ? 0 : WARP - 1;
  const int lane = this_lane(), lag = LIMITED ? 0 : lane;
  auto* line = tile.lines + first - lag;
  LaneCosts next_costs = {line->costs[lane]};
  Edge<float> incoming = tile.incoming[first];
  auto next = row;
  const int steps = LIMITED ? count : (count + MAX_LAG + 3) / 4 * 4;
#pragma unroll(LIMITED ? 2 : 4)
  for (int step = 0; step < steps; ++step, ++line) {
    const bool is_active = LIMITED || uint32(step - lag) < uint32(count);
    const LaneCosts costs = next_costs;
    Edge<float> left = next.left_edge();
    if (lane == 0) left = incoming, incoming = (tile.incoming + first)[step + 1];
    next_costs = {line[1].costs[lane]};
    next = row;
    next.template advance<true>(costs, left);
    if (is_active && lane == WARP - 1) line->outgoing = (LIMITED ? row : next).edge();
    if constexpr (!LIMITED)
#pragma unroll
      for (int k = 0; k < PATCH; ++k)
        if (is_active && costs.costs.at[k] < infinity<float>())
          record(first + step - lag, k, next.moves[k]);
    if (is_active) row = next;
  }
}

template <class Cost, bool SPLIT, Goal GOAL, int MOVES_K, int MOVES_R>
__global__ void __launch_bounds__(THREADS, 1)
    tables(Side x, Side y, bool has_window, const int64* __restrict__ rectangles,
           const int64* __restrict__ depth_splits, int depths, uint64* next_item, int* progress,
           void* edges, const int64* __restrict__ offsets, int64 x_stride, float* __restrict__ out,
           int* __restrict__ starts, uint64* moves) {
  constexpr bool LIMITED = GOAL == Goal::LimitedProfiles;
  constexpr bool PROFILES = LIMITED || GOAL == Goal::FreeProfiles;
  static_assert(sizeof(Tile<Cost, SPLIT>) <= 220 << 10, "Raise shared_bytes in __init__.py.");
  static_assert(sizeof(Frame) == 48 && sizeof(Rectangle) == 32 && sizeof(Edge<float>) == 16,
                "Python allocates these.");
  extern __shared__ __align__(128) Halves shared[];
  auto& tile = *reinterpret_cast<Tile<Cost, SPLIT>*>(shared);
  tile.reset();
  const bool windowed = !PROFILES && has_window;  // which drops that code from profiles
  const int lane = this_lane();
  uint32 tiles = 0;

  for (int64 item; (item = take_item(next_item)) < depth_splits[depths];) {
    const int depth = last_at_or_before(depth_splits, depths, item);
    const int number = item - depth_splits[depth];
    const Rectangle whole = reinterpret_cast<const Rectangle*>(rectangles)[number];
    const int x_stop = whole.x_stop, y_first = whole.y_first + depth * WIDTH;
    const Span columns = {y, y_first, min(whole.y_stop - y_first, WIDTH)};
    const int own_first = y_first + lane * PATCH;
    const auto is_own = [&](int k) {
      return whole.y_cut <= own_first + k && own_first + k < whole.y_stop;
    };
    Row<float, PATCH, LIMITED, PROFILES> row = {walls_from(y, own_first)};

    // Once the strip before has reached a frame, its edges up to there may be read and overwritten.
    const int* const before = progress + depth_splits[max(depth - 1, 0)] + number;
    int reached = depth ? 0 : x_stop;
    const auto is_ready = [&](int stop) {
      return reached >= stop || (reached = acquire(before)) >= stop;
    };
    const auto wait_until = [&](int stop) {
      while (!is_ready(stop)) __nanosleep(100);
    };
    // The last thread reports, after a barrier, while the first is busy with other things.
    const auto report = [&](int stop) {
      if (threadIdx.x == THREADS - 1) release(progress + item, stop);
    };

    int4* const own_edges = static_cast<int4*>(edges) + whole.first_edge;
    const auto incoming_at = [&](int frame) {
      Edge<float> edge = Edge<float>::before_the_piece();
      if (!depth) return edge;
      const int4 words = __ldcg(own_edges + frame);
      memcpy(&edge, &words, sizeof(edge));
      if (windowed) {  // The strip before may have skipped a cell outside the window.
        const Place a = x.frames[frame].place;
        if (!Reach(a, y.frames[y_first - 1].place).has(a.index)) edge.outer.sum = infinity<float>();
      }
      return edge;
    };

    const auto record = [&](int line, int k, uint64 move) {
      if (GOAL != Goal::Moves || !move || !is_own(k)) return;
      const Place a = tile.x_frames[line].place, b = tile.y_frames[lane * PATCH + k].place;
      const Band<MOVES_R> band(a.length, b.length, max(a.radius, b.radius));
      const Moves<MOVES_K, MOVES_R> table(offsets, a.row, a.length);
      const int frame = band.gap + b.index;
      atomicOr(moves + table.word(band, a.index, frame / MOVES_R),
               move << table.shift(frame % MOVES_R, a.index % MOVES_K));
    };

    // Writes the results of a row of x, after its last frame.
    const auto deliver = [&](int x_row) {
#pragma unroll
      for (int k = 0; k < PATCH; ++k) {
        if (!is_own(k)) continue;
        if constexpr (PROFILES) {
          const int64 at = offsets[whole.first_offset + x_row] + own_first + k - whole.y_cut;
          out[at] = row.cells[k].sum;
          if (starts) starts[at] = row.cells[k].start;
        } else {
          const Place b = tile.y_frames[lane * PATCH + k].place;
          if (b.index == b.length - 1) out[x_row * x_stride + b.row] = row.cells[k].sum;
        }
      }
    };

    for (int done = whole.x_first; done < x_stop;) {
      const int top = windowed ? next_top(x, done, x_stop, columns) : done;
      if (top == x_stop) break;
      if constexpr (!PROFILES)
        if (top > done) row.open(0, own_first);
      const int origin = top - top % BUNDLE, stop = min(origin + HEIGHT, x_stop);
      const auto pipeline = tile.start({x, origin, stop - origin}, columns, tiles++);
      if (done > whole.x_first) report(done);

      // The edges are read while the first frames are on their way, if they are there by then.
      const int own_frame = origin + threadIdx.x;
      const bool has_edge = top <= own_frame && own_frame < stop;
      const bool is_early = has_edge && is_ready(stop);
      if (is_early) tile.incoming[threadIdx.x] = incoming_at(own_frame);
      tile.finish(pipeline, windowed);
      if (has_edge && !is_early)
        wait_until(stop), tile.incoming[threadIdx.x] = incoming_at(own_frame);
      __syncthreads();

      for (int first = top - origin, count; first < stop - origin; first += count) {
        const Place place = tile.x_frames[first].place;
        count = min(place.length - place.index, stop - origin - first);
        // A row keeps its warp from tile to tile, and so its cells.
        if (place.row % (THREADS / WARP) != threadIdx.x / WARP) continue;
        const bool begins = place.index == 0;
        if constexpr (LIMITED) {
          if (begins) row.begin(LaneCosts{tile.lines[first].costs[lane]}, own_first);
          descend(row, tile, first + begins, count - begins, record);
        } else {
          if (begins) row.open(PROFILES ? ~0u : row.walls, own_first);
          descend(row, tile, first, count, record);
        }
        if (place.index + count == place.length) deliver(place.row);
      }
      __syncthreads();
      if (has_edge)
        own_edges[own_frame] = reinterpret_cast<int4&>(tile.lines[threadIdx.x].outgoing);
      done = stop;
    }
    // A strip that skipped its last frames must still not overtake the one before.
    if (windowed) wait_until(x_stop);
    __syncthreads();
    report(x_stop);
  }
}
