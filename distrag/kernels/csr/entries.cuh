// Loading a row's entries. The kernels walk a matrix as tiles.cuh walks any ragged array, with the
// dense operand's columns, in packs of N, as the channels.

#include "../segments/tiles.cuh"

// The entries that a lane has in flight.
template <class T, class Index>
struct Entries {
  static constexpr int SIZE = 4;
  T values[SIZE];
  Index columns[SIZE];
  bool exists[SIZE];
};

// Calls `visit(entries)` until a team has seen all of a piece.
template <class T, class Index, class Team, class Visit>
__device__ void for_entries(const T* values, const Index* indices, const Piece& piece,
                            const Team& team, Visit visit) {
  Entries<T, Index> entries;
  values += piece.first, indices += piece.first;
#pragma unroll 1
  for (int first = team.level; first < piece.count; first += entries.SIZE * team.depth) {
#pragma unroll
    for (int i = 0; i < entries.SIZE; ++i) {
      const int at = first + i * team.depth;
      entries.exists[i] = at < piece.count;
      if (entries.exists[i]) entries.columns[i] = indices[at], entries.values[i] = values[at];
    }
    visit(entries);
  }
}
