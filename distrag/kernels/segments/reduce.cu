// Reduces each row and channel of (frames, channels), in the two launches of `reduce_rows`.
//
// An operation has a `State`, which `lift` makes of a value and `combine` merges in any order. It
// may work about an `origin`: one that is given for each row and channel, or the row's first value.

#include "tiles.cuh"

template <class T, class Acc>
struct Sum {
  using State = Acc;
  static constexpr bool has_origin = false;
  static __device__ State identity(T) { return 0; }
  static __device__ State lift(T value, int64, double) { return value; }
  static __device__ State combine(State a, State b) { return a + b; }
  template <class Out>
  static __device__ void finish(State sum, const Piece&, double, Out& out, Acc*) {
    out = sum;
  }
};

template <class T, class Acc>
struct Squares : Sum<T, Acc> {
  static __device__ Acc lift(T value, int64, double) { return Acc(value) * Acc(value); }
};

template <bool LARGEST, class T, class Acc>
struct Extreme {
  using State = T;
  static constexpr bool has_origin = false;
  static __device__ State identity(T worst) { return worst; }
  static __device__ State lift(T value, int64, double) { return value; }
  static __device__ State combine(State a, State b) { return beats<LARGEST>(b, a) ? b : a; }
  static __device__ void finish(State best, const Piece&, double, T& out, Acc*) { out = best; }
};

template <bool LARGEST, class T, class Acc>
struct ExtremeAt {
  struct State {
    T value;
    int64 frame;
  };
  static constexpr bool has_origin = false;
  static __device__ State identity(T worst) { return {worst, 0x7fffffffffffffff}; }
  static __device__ State lift(T value, int64 frame, double) { return {value, frame}; }
  static __device__ State combine(State a, State b) {
    const bool is_b_first = b.frame < a.frame;
    return (is_b_first ? !beats<LARGEST>(a.value, b.value) : beats<LARGEST>(b.value, a.value)) ? b
                                                                                               : a;
  }
  static __device__ void finish(State best, const Piece& piece, double, T& out, Acc* position) {
    out = best.value;
    *position = piece.start == piece.stop ? -1 : best.frame - piece.start;
  }
};

template <class T, class Acc>
using Max = Extreme<true, T, Acc>;
template <class T, class Acc>
using Min = Extreme<false, T, Acc>;
template <class T, class Acc>
using ArgMax = ExtremeAt<true, T, Acc>;
template <class T, class Acc>
using ArgMin = ExtremeAt<false, T, Acc>;

// The mean and the sum of squared deviations. About the origin, a large offset costs no precision,
// and a constant row has exactly no spread.
template <class T, class Acc>
struct Moments {
  struct State {
    double sum, squares;
  };
  static constexpr bool has_origin = true;
  static __device__ State identity(T) { return {0, 0}; }
  static __device__ State lift(T value, int64, double origin) {
    return {value - origin, (value - origin) * (value - origin)};
  }
  static __device__ State combine(State a, State b) {
    return {a.sum + b.sum, a.squares + b.squares};
  }
  static __device__ void finish(State total, const Piece& piece, double origin, double& mean,
                                double* spread) {
    const double shift = total.sum / max(piece.stop - piece.start, int64(1));
    const double squares = total.squares - shift * total.sum;
    mean = origin + shift;
    *spread = squares < 0 ? 0 : squares;
  }
};

// The origin is the row's maximum.
template <class T, class Acc>
struct LogSumExp : Sum<T, double> {
  static constexpr bool has_origin = true;
  static __device__ double lift(T value, int64, double origin) { return exp(value - T(origin)); }
  static __device__ void finish(double sum, const Piece&, double origin, double& out, double*) {
    out = isfinite(origin) ? origin + log(sum) : origin;
  }
};

template <template <class, class> class Operation, class T, class Acc, class Out, int WIDTH,
          bool SECOND>
__global__ void __launch_bounds__(128, 6)
    reduce(const T* __restrict__ frames, const int64* __restrict__ splits, int64 rows, int channels,
           int tile_size, int tiles, T worst, const double* __restrict__ origins, void* partials,
           int64* first_rows, Out* __restrict__ out, Acc* __restrict__ extra) {
  if (WIDTH == 1) channels = 1;  // for the compiler to know
  using Op = Operation<T, Acc>;
  using State = typename Op::State;
  const auto combine = [](State a, State b) { return Op::combine(a, b); };

  for_each_tile<WIDTH>(splits, rows, channels, tile_size, tiles, [&](const Tile<WIDTH>& tile) {
    const auto origin_of = [&](const Piece& piece) -> double {
      if (!Op::has_origin || !tile.is_active) return 0;
      if (origins) return origins[piece.row * channels + tile.channel];
      return piece.start == piece.stop ? 0 : frames[piece.start * channels + tile.channel];
    };
    const auto fold = [&](const Piece& piece, const auto& team) {
      const double origin = origin_of(piece);
      return team.fold(
          frames + piece.first * channels + tile.channel, piece.count, channels,
          Op::identity(worst),
          [&](T value, int at) { return Op::lift(value, piece.first + at, origin); }, combine);
    };
    const auto finish = [&](State total, const Piece& piece) {
      const int64 cell = piece.row * channels + tile.channel;
      Op::finish(total, piece, origin_of(piece), out[cell], extra + cell);
    };
    reduce_rows<SECOND>(tile, channels, tiles, partials, first_rows, Op::identity(worst), fold,
                        combine, finish);
  });
}

// Running sums. `partials` hold the tails that the first launch of a sum left.
template <class T, class Acc, class Out, int WIDTH>
__global__ void __launch_bounds__(128, 6)
    scan(const T* __restrict__ frames, const int64* __restrict__ splits, int64 rows, int channels,
         int tile_size, int tiles, const void* partials, const int64* __restrict__ first_rows,
         Out* __restrict__ out) {
  for_each_tile<WIDTH>(splits, rows, channels, tile_size, tiles, [&](const Tile<WIDTH>& tile) {
    tile.walk(first_rows[tile.number], [&](const Piece& piece, const auto& team) {
      Acc carry = 0;
      if (!piece.begins_row) {
        const int first = tile.first_tile_of(piece);
        carry = team.fold(
            static_cast<const Acc*>(partials) + int64(first) * channels + tile.channel,
            tile.is_active ? tile.number - first : 0, channels, carry,
            [](Acc sum, int) { return sum; }, [](Acc a, Acc b) { return a + b; });
      }
      // Lane 0 is never idle, and all of a team must shuffle equally often.
      const int count = team.depth > 1 ? __shfl_sync(ALL_LANES, piece.count, 0) : piece.count;
      const auto cell = [&](int at) { return (piece.first + at) * channels + tile.channel; };
      for (int at = team.level; at - team.level < count; at += BATCH * team.depth) {
        T batch[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
          batch[i] = at + i * team.depth < piece.count ? frames[cell(at + i * team.depth)] : T(0);
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          Acc sum = batch[i];
          for (int distance = 1; distance < team.depth; distance *= 2) {
            const Acc below = __shfl_up_sync(ALL_LANES, sum, distance * WIDTH);
            if (team.level >= distance) sum += below;
          }
          sum += carry;
          if (at + i * team.depth < piece.count) out[cell(at + i * team.depth)] = sum;
          carry = team.depth > 1 ? __shfl_sync(ALL_LANES, sum, this_lane() | (WARP - WIDTH)) : sum;
        }
      }
    });
  });
}
