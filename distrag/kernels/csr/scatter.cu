// Results with one entry for each column, to which the rows contribute by atomic operations. `out`
// has `copies` of the result, of `cells` each, so that blocks do not contend for a small one.

#include "entries.cuh"

template <class T>
__device__ void add_to(T* cell, T term) {
  atomicAdd(cell, term);
}

template <>
__device__ void add_to(int64* cell, int64 term) {
  atomicAdd(reinterpret_cast<uint64*>(cell), uint64(term));
}

template <class T, int N>
__device__ void add_pack_to(T* cells, const Pack<T, N>& terms) {
#if __CUDA_ARCH__ >= 900
  if constexpr (N == 4) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(cells), "f"(terms.at[0]),
                 "f"(terms.at[1]), "f"(terms.at[2]), "f"(terms.at[3]));
  } else
#endif
  {
#pragma unroll
    for (int n = 0; n < N; ++n) add_to(cells + n, terms.at[n]);
  }
}

// Few values beat the best so far, so most calls only read.
template <bool LARGEST, class T>
__device__ void improve(T* cell, T value) {
  static_assert(sizeof(T) == sizeof(uint64));
  uint64* const word = reinterpret_cast<uint64*>(cell);
  uint64 seen = __ldcg(word), wanted;
  memcpy(&wanted, &value, sizeof(T));
  for (;;) {
    T best;
    memcpy(&best, &seen, sizeof(T));
    if (!beats<LARGEST>(value, best)) return;
    const uint64 found = atomicCAS(word, seen, wanted);
    if (found == seen) return;
    seen = found;
  }
}

// matrix.T @ dense, with no transpose.
template <class T, class Acc, class Index, int N, int WIDTH>
__global__ void __launch_bounds__(128, 8)
    multiply_transposed(const T* __restrict__ values, const Index* __restrict__ indices,
                        const int64* __restrict__ splits, int64 rows, int channels, int tile_size,
                        int tiles, const T* __restrict__ dense, int copies, int64 cells, Acc* out) {
  out += blockIdx.x % copies * cells;
  for_each_tile<WIDTH>(splits, rows, channels, tile_size, tiles, [&](const Tile<WIDTH>& tile) {
    tile.walk(tile.first_row(), [&](const Piece& piece, const auto& team) {
      if (!piece.count) return;
      const auto factors =
          reinterpret_cast<const Pack<T, N>*>(dense)[piece.row * channels + tile.channel];
      for_entries(values, indices, piece, team, [&](const Entries<T, Index>& entries) {
#pragma unroll
        for (int i = 0; i < entries.SIZE; ++i) {
          if (!entries.exists[i]) continue;
          Pack<Acc, N> terms;
#pragma unroll
          for (int n = 0; n < N; ++n) terms.at[n] = entries.values[i] * factors.at[n];
          add_pack_to(out + (int64(entries.columns[i]) * channels + tile.channel) * N, terms);
        }
      });
    });
  });
}

enum class Operation { Sum, Count, Deviations, Max, Min };

// A statistic of each column's entries, in each group of rows.
template <Operation OPERATION, class T, class Acc, class Index>
__global__ void __launch_bounds__(128, 8)
    by_column(const T* __restrict__ values, const Index* __restrict__ indices,
              const int64* __restrict__ splits, int64 rows, int channels, int tile_size, int tiles,
              int64 columns, const int64* __restrict__ groups, const double* __restrict__ origins,
              int copies, int64 cells, Acc* out) {
  out += blockIdx.x % copies * cells;
  for_each_tile<1>(splits, rows, channels, tile_size, tiles, [&](const Tile<1>& tile) {
    tile.walk(tile.first_row(), [&](const Piece& piece, const auto& team) {
      const int64 first_cell = groups ? groups[piece.row] * columns : 0;
      for_entries(values, indices, piece, team, [&](const Entries<T, Index>& entries) {
#pragma unroll
        for (int i = 0; i < entries.SIZE; ++i) {
          if (!entries.exists[i]) continue;
          const int64 cell = first_cell + entries.columns[i];
          const Acc value = OPERATION == Operation::Count ? Acc(1) : Acc(entries.values[i]);
          if constexpr (OPERATION == Operation::Max || OPERATION == Operation::Min)
            improve<OPERATION == Operation::Max>(out + cell, value);
          else if constexpr (OPERATION == Operation::Deviations)
            add_to(out + cell, (value - origins[cell]) * (value - origins[cell]));
          else
            add_to(out + cell, value);
        }
      });
    });
  });
}
