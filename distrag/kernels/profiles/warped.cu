// Distance profiles under a free or a limited slope, a warp to a piece.
//
// A warp takes a strip of the corpus at a time, with K frames in each lane, and goes down the
// query's frames. So a query may have any length, and nothing is padded. The last lane leaves its
// cells in `edges`, for the first lane of the next strip.

#include "../dtw/strip.cuh"
#include "pieces.cuh"

// The local costs of R frames of the query against a lane's K frames. `y` is (channels, frames).
template <class T, class Cost, int K, int R, bool ONE_CHANNEL>
struct StripCosts {
  T held[K], streamed[R], sums[R][K];

  __device__ void hold(const T* y, int first, int last) {
#pragma unroll
    for (int k = 0; k < K; ++k) held[k] = y[min(first + k, last)];
  }
  __device__ void add_channel(bool is_first) {
#pragma unroll
    for (int r = 0; r < R; ++r)
#pragma unroll
      for (int k = 0; k < K; ++k)
        sums[r][k] = Cost::add(is_first ? T(0) : sums[r][k], held[k], streamed[r]);
  }

  struct OfRow {
    const StripCosts& all;
    int r;

    __device__ Path<T> extend(Path<T> path, int k) const {
      if constexpr (ONE_CHANNEL && Cost::is_sum)
        return {Cost::add(path.sum, all.held[k], all.streamed[r]), path.start};
      else
        return {path.sum + Cost::finish(all.sums[r][k]), path.start};
    }
  };
  __device__ OfRow row(int r) const { return {*this, r}; }
};

// `edges` is (warps, 2, edge_rows, 4), with a row more than the longest query has frames. A strip
// reads one half of its warp's part, and writes the other.
template <class T, class Cost, int K, int R, bool ONE_CHANNEL, bool LIMITED, bool STARTS>
__global__ void __launch_bounds__(128)
    warped(const T* __restrict__ x, const int64* __restrict__ x_splits, const T* __restrict__ y,
           int64 y_frames, int channels, const int64* __restrict__ walls, int64 wall_count,
           const int64* __restrict__ pieces, int64 piece_count, T* edges, int64 edge_rows,
           T* __restrict__ sums, int* __restrict__ starts) {
  constexpr int MAX_LAG = LIMITED ? 0 : WARP - 1;
  if (ONE_CHANNEL) channels = 1;
  const int lane = this_lane(), lag = LIMITED ? 0 : lane;
  Edge<T>* incoming = reinterpret_cast<Edge<T>*>(edges) + first_warp() * 2 * edge_rows;
  Edge<T>* outgoing = incoming + edge_rows;

  for (int64 number = first_warp(); number < piece_count; number += all_warps()) {
    const Piece piece = reinterpret_cast<const Piece*>(pieces)[number];
    const T* const query = x + x_splits[piece.query] * channels;
    const int length = x_splits[piece.query + 1] - x_splits[piece.query], last = piece.stop - 1;
    for (int i = lane; i <= length; i += WARP) incoming[i] = Edge<T>::before_the_piece();

    for (int strip = piece.first; strip <= last; strip += WARP * K) {
      __syncwarp();  // The edge that this strip reads is complete.
      const int first = strip + lane * K;
      Row<T, K, LIMITED, STARTS> row = {};
      for (int64 at = first <= last ? walls_before(walls, wall_count, first - 1) : wall_count;
           at < wall_count && walls[at] < first + K; ++at)
        row.walls |= 1u << (walls[at] - first + 1);
      if constexpr (!LIMITED) row.open(~0u, first);

      StripCosts<T, Cost, K, R, ONE_CHANNEL> costs;
      if (ONE_CHANNEL) costs.hold(y, first, last);
      Edge<T> next = *incoming;  // It is read a row early, since it may come from L2.

      // Computes R rows. Most need no care: they are neither first nor last, and meet no wall.
      const auto advance = [&](int top, auto care) {
        constexpr bool CARE = decltype(care)::value;
        for (int channel = 0; channel < channels; ++channel) {
          if (!ONE_CHANNEL) costs.hold(y + channel * y_frames, first, last);
#pragma unroll
          for (int r = 0; r < R; ++r) {
            const int i = CARE ? min(max(top + r, 0), length - 1) : top + r;
            costs.streamed[r] = query[int64(i) * channels + channel];
          }
          costs.add_channel(channel == 0);
        }
#pragma unroll
        for (int r = 0; r < R; ++r) {
          const int i = top + r;
          Edge<T> left = row.left_edge();
          if (CARE && (i < 0 || i >= length)) continue;
          if (lane == 0) left = next, next = incoming[i + 1];
          const bool begins = CARE && LIMITED && r == 0 && top == 0;
          if constexpr (LIMITED)
            if (begins) row.begin(costs.row(r), first);
          if (!begins) row.template advance<CARE>(costs.row(r), left);
          if (lane == WARP - 1) outgoing[i + LIMITED] = row.edge();
        }
      };
      const int last_plain_step = __any_sync(ALL_LANES, row.walls) ? 0 : length - R;
      for (int step = 0; step < length + MAX_LAG; step += R) {
        advance(step - lag, Flag<true>{});
        if (step + R > MAX_LAG)
#pragma unroll 1
          while (step + R <= last_plain_step) advance((step += R) - lag, Flag<false>{});
      }

#pragma unroll
      for (int k = 0; k < K; ++k) {
        if (first + k < piece.cut || first + k > last) continue;
        const int64 at = piece.offset + first + k - piece.cut;
        sums[at] = fmin(row.cells[k].sum, infinity<T>());  // NaN becomes infinity
        if (STARTS) starts[at] = row.cells[k].start;
      }
      Edge<T>* const filled = outgoing;
      outgoing = incoming, incoming = filled;
    }
    __syncwarp();
  }
}
