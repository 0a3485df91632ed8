// Copies runs of items. Each warp fills one span of the result, and finds the runs that it covers.
// A run comes from `source`, or, with a table, from an array of its own.

#include "../rows.cuh"

constexpr int BATCH = 4;  // packs that a lane has in flight

// Lays a warp's lanes over the result, in packs of N words; `span` counts packs. With no `splits`,
// each item is a run. `describe(run)` gives one number, and `load(that, item, word)` a word of an
// item.
template <int N, class Word, class Describe, class Load>
__device__ void fill(Word* out, int64 items, uint32 width, int span, const int64* splits,
                     int64 runs, Describe describe, Load load) {
  constexpr int STEP = WARP * N, LEAP = STEP - N + 1;  // from a pack's last word to the next pack
  const int64 words = items * width;
  const uint32 items_a_leap = LEAP / width, words_a_leap = LEAP % width;
  for (int64 first = first_warp() * span * N; first < words; first += all_warps() * span * N) {
    const int64 base = first / width;
    auto window = window_at(splits, runs, base, describe);
    const int count = min(int64(span) * N, words - first), own = this_lane() * N;
    const int last_item = min(items - 1 - base, int64(count));
    uint32 word = first - base * width + own;
    int item = word / width;
    word %= width;
    for (int at = 0; at < count; at += BATCH * STEP) {
      Pack<Word, N> batch[BATCH];
#pragma unroll
      for (int slot = 0; slot < BATCH; ++slot) {
        if (at + slot * STEP >= count) continue;
        Pack<int, N> wanted;
        uint32 wanted_words[N];
#pragma unroll
        for (int i = 0; i < N; ++i) {
          wanted.at[i] = min(item, last_item), wanted_words[i] = word;
          item += i < N - 1 ? 0 : items_a_leap, word += i < N - 1 ? 1 : words_a_leap;
          if (word >= width) ++item, word -= width;
        }
        Pack<int64, N> found;
        if (splits) found = window.locate(wanted);
#pragma unroll
        for (int i = 0; i < N && !splits; ++i) found.at[i] = describe(base + wanted.at[i]);
#pragma unroll
        for (int i = 0; i < N; ++i)
          batch[slot].at[i] = load(found.at[i], base + wanted.at[i], wanted_words[i]);
      }
#pragma unroll
      for (int slot = 0; slot < BATCH; ++slot)
        store(out + first + at + own + slot * STEP, batch[slot], count - at - own - slot * STEP);
    }
  }
}

// An item is `width` words, and the source's items lie `stride` words apart.
template <class Word, int N>
__global__ void gather(const void* source, const int64* __restrict__ table, int64 stride,
                       const int64* __restrict__ starts, const int64* __restrict__ splits,
                       int64 runs, int64 step, int64 items, int width, int span, void* out) {
  const int64 item_bytes = stride * int64(sizeof(Word)), step_bytes = step * item_bytes;
  fill<N>(
      static_cast<Word*>(out), items, width, span, splits, runs,
      [&](int64 run) {  // the address of the result's item 0, if the run went back that far
        const int64 start = splits ? splits[run] : run;
        return (table ? table[run] : int64(source) + starts[run] * item_bytes) - start * step_bytes;
      },
      [&](int64 origin, int64 item, uint32 word) {
        return __ldg(reinterpret_cast<const Word*>(origin + item * step_bytes) + word);
      });
}

template <class Index>
__global__ void positions(const Index* __restrict__ starts, const int64* __restrict__ splits,
                          int64 runs, int64 step, int64 items, int span, Index* __restrict__ out) {
  fill<1>(
      out, items, 1, span, splits, runs,
      [&](int64 run) { return starts[run] - splits[run] * step; },
      [&](int64 origin, int64 item, uint32) { return origin + item * step; });
}

// Joins the row splits in a table, less their leading zeros.
template <class Index>
__global__ void join_splits(const int64* __restrict__ table, const int64* __restrict__ list_offsets,
                            const int64* __restrict__ item_offsets, int64 sources, int64 lists,
                            int span, Index* __restrict__ ends) {
  fill<1>(ends, lists, 1, span, list_offsets, sources, RowNumber(),
          [&](int64 source, int64 list, uint32) {
            const auto* splits = reinterpret_cast<const Index*>(table[source]);
            return item_offsets[source] + splits[list - list_offsets[source] + 1];
          });
}
