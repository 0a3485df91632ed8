// Traces each pair's path back from its last cell, with one thread for each pair. `shapes` has each
// pair's two lengths and its window's radius. Path i is written backwards into `steps`, from
// splits[i + 1] - 1 down, and firsts[i] gets the index at which it starts.

#include "band.cuh"

template <class T, int K, int R>
__global__ void trace_back(const int* __restrict__ shapes, int64 pairs,
                           const T* __restrict__ values, bool starts_anywhere,
                           const uint64* __restrict__ moves, const int64* __restrict__ offsets,
                           const int64* __restrict__ splits, int64* __restrict__ firsts,
                           int* __restrict__ steps) {
  for (int64 pair = first_thread(); pair < pairs; pair += all_threads()) {
    const Band<R> band(shapes[3 * pair], shapes[3 * pair + 1], shapes[3 * pair + 2]);
    const Moves<K, R> table(offsets, pair, band.held);
    int64 at = splits[pair + 1];
    for (int i = band.held - 1, j = band.streamed - 1; values[pair] < infinity<T>();) {
      reinterpret_cast<Pack<int, 2>*>(steps)[--at] = {{i, j}};
      if (i == 0 && (j == 0 || starts_anywhere)) break;
      bool keeps_i = i == 0, keeps_j = j == 0;
      if (i && j) {
        const int frame = band.gap + j;
        const int losers =
            moves[table.word(band, i, frame / R)] >> table.shift(frame % R, i % K) & 3;
        keeps_i = losers == 3, keeps_j = losers == 1;
      }
      i -= !keeps_i, j -= !keeps_j;
    }
    firsts[pair] = at;
  }
}
