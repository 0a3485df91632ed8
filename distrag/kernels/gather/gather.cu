// Copies runs of items. Each warp fills one span of the result, and finds the runs that it covers.
// A run comes from `source`, or, with a table, from an array of its own.

#include "../rows.cuh"

constexpr int BATCH = 4;  // packs that a lane has in flight

// Lays a warp's lanes over the result, in packs of N words; `span` counts packs. It calls
// `load(cursor, has_moved, item, word)` for a batch of packs, and only then stores them.
template <int N, class Word, class Load>
__device__ void fill(Word* out, int64 items, uint32 width, int span, const int64* splits,
                     const int64* starts, int64 runs, Load load) {
  constexpr int STEP = WARP * N, LEAP = STEP - N + 1;  // from a pack's last word to the next pack
  const int64 words = items * width;
  const uint32 items_a_leap = LEAP / width, words_a_leap = LEAP % width;
  for (int64 first = first_warp() * span * N; first < words; first += all_warps() * span * N) {
    Cursor cursor = splits ? Cursor::at(splits, runs, first / width) : Cursor{};
    const int count = min(int64(span) * N, words - first), own = this_lane() * N;
    int64 item = (first + own) / width;
    uint32 word = (first + own) % width;
    bool has_moved = true;
    for (int at = own; at - own < count; at += BATCH * STEP) {
      if (splits) cursor.look_ahead(splits), cursor.look_ahead(starts);
      Pack<Word, N> batch[BATCH];
#pragma unroll
      for (int slot = 0; slot < BATCH; ++slot) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          if (at + slot * STEP + i >= count) continue;
          has_moved |= splits && cursor.seek(item);
          batch[slot].at[i] = load(cursor, has_moved, item, word);
          has_moved = false;
          if (i < N - 1)
            ++word;
          else
            item += items_a_leap, word += words_a_leap;
          if (word >= width) ++item, word -= width;
        }
      }
#pragma unroll
      for (int slot = 0; slot < BATCH; ++slot)
        store(out + first + at + slot * STEP, batch[slot], count - at - slot * STEP);
    }
  }
}

// An item is `width` words, and the source's items lie `stride` words apart.
template <class Word, int N>
__global__ void gather(const void* source, const int64* __restrict__ table, int64 stride,
                       const int64* __restrict__ starts, const int64* __restrict__ splits,
                       int64 runs, int64 step, int64 items, int width, int span, void* out) {
  const Word* const words = static_cast<const Word*>(source);
  const Word* origin;  // of item 0 of the result, if the present run went back that far
  fill<N>(static_cast<Word*>(out), items, width, span, splits, table ? table : starts, runs,
          [&](const Cursor& run, bool has_moved, int64 item, uint32 word) {
            if (!splits) return __ldg(words + starts[item] * stride + word);
            if (has_moved) {
              origin = table ? reinterpret_cast<const Word*>(table[run.row])
                             : words + starts[run.row] * stride;
              origin -= run.start * step * stride;
            }
            return __ldg(origin + item * (step * stride) + word);
          });
}

template <class Index>
__global__ void positions(const Index* __restrict__ starts, const int64* __restrict__ splits,
                          int64 runs, int64 step, int64 items, int span, Index* __restrict__ out) {
  fill<1>(out, items, 1, span, splits, starts, runs,
          [&](const Cursor& run, bool, int64 item, uint32) {
            return starts[run.row] + (item - run.start) * step;
          });
}

// Joins the row splits in a table, less their leading zeros.
template <class Index>
__global__ void join_splits(const int64* __restrict__ table, const int64* __restrict__ list_offsets,
                            const int64* __restrict__ item_offsets, int64 sources, int64 lists,
                            int span, Index* __restrict__ ends) {
  fill<1>(ends, lists, 1, span, list_offsets, table, sources,
          [&](const Cursor& source, bool, int64 list, uint32) {
            const auto* splits = reinterpret_cast<const Index*>(table[source.row]);
            return item_offsets[source.row] + splits[list - source.start + 1];
          });
}
