// Distance profiles under a free or a limited slope, a warp to a piece.
//
// A warp takes a strip of the corpus at a time, with K frames in each lane, and goes down the
// query's frames. So a query may have any length, and nothing is padded. The last lane leaves its
// cells in `edges`, for the first lane of the next strip.
//
// Under a limited slope a row of the table depends only on earlier rows, and all lanes are at the
// same row. Under a free slope a cell also needs its left neighbour, so each lane runs a row behind
// the one before.

#include "pieces.cuh"

constexpr int BEFORE_THE_PIECE = -1;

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

// The local costs of R frames of the query against a lane's K frames. `y` is (channels, frames).
template <class T, class Cost, int K, int R, bool ONE_CHANNEL>
struct StripCosts {
  T held[K], streamed[R], sums[R][K];

  __device__ void hold(const T* y, int first, int last) {
#pragma unroll
    for (int k = 0; k < K; ++k) held[k] = y[min(first + k, last)];
  }
  __device__ void stream(const T* query, int length, int channels, int first) {
#pragma unroll
    for (int r = 0; r < R; ++r)
      streamed[r] = query[int64(min(max(first + r, 0), length - 1)) * channels];
  }
  __device__ void add_channel(bool is_first) {
#pragma unroll
    for (int r = 0; r < R; ++r)
#pragma unroll
      for (int k = 0; k < K; ++k)
        sums[r][k] = Cost::add(is_first ? T(0) : sums[r][k], held[k], streamed[r]);
  }
  __device__ Path<T> extend(Path<T> path, int r, int k) const {
    if constexpr (ONE_CHANNEL && Cost::is_sum)
      return {Cost::add(path.sum, held[k], streamed[r]), path.start};
    else
      return {path.sum + Cost::finish(sums[r][k]), path.start};
  }
};

// A lane's part of the table. Bit k + 1 of `walls` is set if there is a wall at its frame k.
template <class T, int K, bool LIMITED>
struct Row {
  Path<T> cells[K];
  // Under a limited slope, the paths that enter each cell from (i - 2, j - 1) by way of (i - 1, j).
  Path<T> steep[K];
  uint32 walls;

  template <class Costs>
  __device__ void begin(const Costs& costs, int r, int first_frame) {
#pragma unroll
    for (int k = 0; k < K; ++k) {
      cells[k] = costs.extend({T(0), first_frame + k}, r, k);
      steep[k].sum = infinity<T>();
    }
  }

  // `diagonal` is the cell (i - 1, j - 1) of the lane's first frame. `other` is (i - 1, j - 2)
  // under a limited slope, and otherwise (i, j - 1).
  template <bool HAS_WALLS, class Costs>
  __device__ void advance(const Costs& costs, int r, Path<T> diagonal, Path<T> other) {
#pragma unroll
    for (int k = 0; k < K; ++k) {
      if (HAS_WALLS && (walls >> (k + 1) & 1)) diagonal.sum = other.sum = infinity<T>();
      if (HAS_WALLS && LIMITED && k == 0 && (walls & 1)) other.sum = infinity<T>();
      const Path<T> up = cells[k];
      if constexpr (LIMITED) {
        cells[k] = costs.extend(cheapest(diagonal, other, steep[k]), r, k);
        steep[k] = costs.extend(diagonal, r, k);
        other = diagonal;
      } else {
        other = cells[k] = costs.extend(cheapest(diagonal, up, other), r, k);
      }
      diagonal = up;
    }
  }
};

// A lane's last two cells, as its right neighbour gets them.
template <class T, bool STARTS>
struct Edge {
  Path<T> inner, outer;

  // An edge takes four words of type T in memory, of which the last two hold the starts.
  __device__ static Edge read(const T* words) {
    const int* const starts = reinterpret_cast<const int*>(words + 2);
    return {{words[0], STARTS ? starts[0] : 0}, {words[1], STARTS ? starts[1] : 0}};
  }
  __device__ void write(T* words) const {
    int* const starts = reinterpret_cast<int*>(words + 2);
    words[0] = inner.sum, words[1] = outer.sum;
    if (STARTS) starts[0] = inner.start, starts[1] = outer.start;
  }
  __device__ static Path<T> from_left(Path<T> path) {
    return {__shfl_up_sync(ALL_LANES, path.sum, 1),
            STARTS ? __shfl_up_sync(ALL_LANES, path.start, 1) : 0};
  }
};

// `edges` is (warps, 2, edge_rows, 4), with a row more than the longest query has frames. A strip
// reads one half of its warp's part, and writes the other.
template <class T, class Cost, int K, int R, bool ONE_CHANNEL, bool LIMITED, bool STARTS>
__global__ void __launch_bounds__(128)
    warped(const T* __restrict__ x, const int64* __restrict__ x_splits, const T* __restrict__ y,
           int64 y_frames, int channels, const int64* __restrict__ walls, int64 wall_count,
           const int64* __restrict__ pieces, int64 piece_count, T* edges, int64 edge_rows,
           T* __restrict__ sums, int* __restrict__ starts) {
  using Cells = Edge<T, STARTS>;
  constexpr int MAX_LAG = LIMITED ? 0 : WARP - 1;
  if (ONE_CHANNEL) channels = 1;
  const int lane = this_lane(), lag = LIMITED ? 0 : lane;
  T *incoming = edges + first_warp() * 2 * edge_rows * 4, *outgoing = incoming + edge_rows * 4;

  for (int64 number = first_warp(); number < piece_count; number += all_warps()) {
    const Piece piece = reinterpret_cast<const Piece*>(pieces)[number];
    const T* const query = x + x_splits[piece.query] * channels;
    const int length = x_splits[piece.query + 1] - x_splits[piece.query], last = piece.stop - 1;
    for (int i = lane; i <= length; i += WARP)
      Cells{{T(0), BEFORE_THE_PIECE}, {T(0), BEFORE_THE_PIECE}}.write(incoming + 4 * int64(i));

    for (int strip = piece.first; strip <= last; strip += WARP * K) {
      __syncwarp();  // The edge that this strip reads is complete.
      const int first = strip + lane * K;
      Row<T, K, LIMITED> row = {};
      for (int64 at = first <= last ? walls_before(walls, wall_count, first - 1) : wall_count;
           at < wall_count && walls[at] < first + K; ++at)
        row.walls |= 1u << (walls[at] - first + 1);
      const bool has_walls = __any_sync(ALL_LANES, row.walls);

      StripCosts<T, Cost, K, R, ONE_CHANNEL> costs;
      if (ONE_CHANNEL) costs.hold(y, first, last);
      Cells next = Cells::read(incoming);  // It is read a row early, since it may come from L2.
      Path<T> corner = {};
      for (int top = -lag; top < length + MAX_LAG - lag; top += R) {
        for (int channel = 0; channel < channels; ++channel) {
          if (!ONE_CHANNEL) costs.hold(y + channel * y_frames, first, last);
          costs.stream(query + channel, length, channels, top);
          costs.add_channel(channel == 0);
        }
#pragma unroll
        for (int r = 0; r < R; ++r) {
          // The left neighbour is at the row before under a limited slope, and else at this one.
          const int i = top + r;
          Cells left = {LIMITED ? Cells::from_left(row.cells[K - 2]) : Path<T>{},
                        Cells::from_left(row.cells[K - 1])};
          if (i < 0 || i >= length) continue;
          if (lane == 0) left = next, next = Cells::read(incoming + 4 * int64(i + 1));
          const Path<T> diagonal = LIMITED ? left.outer : corner;
          const Path<T> other = LIMITED ? left.inner : left.outer;
          if (i == 0)
            row.begin(costs, r, first);
          else if (has_walls)
            row.template advance<true>(costs, r, diagonal, other);
          else
            row.template advance<false>(costs, r, diagonal, other);
          corner = left.outer;
          if (lane == WARP - 1)
            Cells{row.cells[K - 2], row.cells[K - 1]}.write(outgoing + 4 * int64(i + LIMITED));
        }
      }

#pragma unroll
      for (int k = 0; k < K; ++k) {
        if (first + k < piece.cut || first + k > last) continue;
        const int64 at = piece.offset + first + k - piece.cut;
        sums[at] = fmin(row.cells[k].sum, infinity<T>());  // NaN becomes infinity
        if (STARTS) starts[at] = row.cells[k].start;
      }
      T* const filled = outgoing;
      outgoing = incoming, incoming = filled;
    }
    __syncwarp();
  }
}
