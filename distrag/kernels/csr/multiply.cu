// matrix @ dense. It is a sum over each row, in the two launches of any reduction, and so has no
// atomic operations and gives the same bits every time.

#include "entries.cuh"

template <class T, class Index, int N, int WIDTH, bool SECOND>
__global__ void __launch_bounds__(128, 8)
    multiply(const T* __restrict__ values, const Index* __restrict__ indices,
             const int64* __restrict__ splits, int64 rows, int channels, int tile_size, int tiles,
             const T* __restrict__ dense, void* partials, int64* first_rows, T* __restrict__ out) {
  if (WIDTH == 1) channels = 1;  // for the compiler to know
  using Sums = Pack<T, N>;
  const auto add = [](Sums a, Sums b) {
#pragma unroll
    for (int n = 0; n < N; ++n) a.at[n] += b.at[n];
    return a;
  };

  for_each_tile<WIDTH>(splits, rows, channels, tile_size, tiles, [&](const Tile<WIDTH>& tile) {
    const Sums* const factors = reinterpret_cast<const Sums*>(dense) + tile.channel;
    const auto fold = [&](const Piece& piece, const auto& team) {
      Sums sums = {};
      for_entries(values, indices, piece, team, [&](const Entries<T, Index>& entries) {
        Sums batch[Entries<T, Index>::SIZE];
#pragma unroll
        for (int i = 0; i < entries.SIZE; ++i)
          if (entries.exists[i]) batch[i] = factors[int64(entries.columns[i]) * channels];
#pragma unroll
        for (int i = 0; i < entries.SIZE; ++i)
#pragma unroll
          for (int n = 0; n < N; ++n)
            if (entries.exists[i]) sums.at[n] += entries.values[i] * batch[i].at[n];
      });
      return team.merge(sums, add);
    };
    const auto finish = [&](Sums sums, const Piece& piece) {
      reinterpret_cast<Sums*>(out)[piece.row * channels + tile.channel] = sums;
    };
    reduce_rows<SECOND>(tile, channels, tiles, partials, first_rows, Sums{}, fold, add, finish);
  });
}
