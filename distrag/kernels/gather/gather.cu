// Copies runs of items. Each warp fills one span of the result, and finds the runs that it covers.
// A run comes from `source`, or, with a table, from an array of its own.

#include "../rows.cuh"

// Lays a warp's lanes over words of the result. It calls `load(cursor, has_moved, item, word)` for
// BATCH words of each lane, and only then stores them, which keeps BATCH loads in flight.
template <int BATCH, class Word, class Load>
__device__ void fill(Word* out, int64 items, uint32 width, int span, const int64* splits,
                     int64 runs, Load load) {
  const int64 words = items * width;
  const uint32 items_a_step = WARP / width, words_a_step = WARP % width;
  for (int64 first = first_warp() * span; first < words; first += all_warps() * span) {
    Cursor cursor = splits ? Cursor::at(splits, runs, first / width) : Cursor{};
    const int count = min(int64(span), words - first);
    int64 item = (first + this_lane()) / width;
    uint32 word = (first + this_lane()) % width;
    bool has_moved = true;
    for (int at = this_lane(); at < count; at += BATCH * WARP) {
      Word batch[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (at + i * WARP >= count) continue;
        has_moved |= splits && cursor.seek(item);
        batch[i] = load(cursor, has_moved, item, word);
        has_moved = false;
        item += items_a_step, word += words_a_step;
        if (word >= width) ++item, word -= width;
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (at + i * WARP < count) out[first + at + i * WARP] = batch[i];
    }
  }
}

template <class Word>
constexpr int BATCH = sizeof(Word) == 16 ? 4 : 8;

// An item is `width` words, and the source's items lie `stride` words apart.
template <class Word>
__global__ void gather(const void* source, const int64* __restrict__ table, int64 stride,
                       const int64* __restrict__ starts, const int64* __restrict__ splits,
                       int64 runs, int64 step, int64 items, int width, int span, void* out) {
  const Word* const words = static_cast<const Word*>(source);
  const Word* origin;  // of item 0 of the result, if the present run went back that far
  fill<BATCH<Word>>(static_cast<Word*>(out), items, width, span, splits, runs,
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
  fill<4>(out, items, 1, span, splits, runs, [&](const Cursor& run, bool, int64 item, uint32) {
    return starts[run.row] + (item - run.start) * step;
  });
}

// Joins the row splits in a table, less their leading zeros.
template <class Index>
__global__ void join_splits(const int64* __restrict__ table, const int64* __restrict__ list_offsets,
                            const int64* __restrict__ item_offsets, int64 sources, int64 lists,
                            int span, Index* __restrict__ ends) {
  fill<4>(ends, lists, 1, span, list_offsets, sources,
          [&](const Cursor& source, bool, int64 list, uint32) {
            const auto* splits = reinterpret_cast<const Index*>(table[source.row]);
            return item_offsets[source.row] + splits[list - source.start + 1];
          });
}
