// Keeps the items under a mask. A warp takes a span of 1,024 items. The mask is first packed into
// *marks*, one for each 32 items: their bits, and how many items the span keeps before them.

#include "../warp.cuh"

[[maybe_unused]] constexpr int SPAN = WARP * WARP;

struct alignas(8) Marks {
  uint32 bits, before;

  __device__ int rank_of(int bit) const { return before + __popc(bits & ((1u << bit) - 1)); }
};

// Also counts what each span keeps. The spans cover one item more than there are, for the last
// split.
template <class Count>
__global__ void pack_mask(const bool* __restrict__ mask, int64 items, void* marks,
                          Count* __restrict__ counts) {
  for (int64 span = first_warp(); span * SPAN <= items; span += all_warps()) {
    bool is_kept[WARP];
#pragma unroll
    for (int i = 0; i < WARP; ++i) {
      const int64 item = span * SPAN + i * WARP + this_lane();
      is_kept[i] = item < items ? mask[item] : false;
    }
    uint32 own = 0;
#pragma unroll
    for (int i = 0; i < WARP; ++i)
      if (const uint32 bits = __ballot_sync(ALL_LANES, is_kept[i]); i == this_lane()) own = bits;
    const uint32 sum = inclusive_sum(__popc(own));
    static_cast<Marks*>(marks)[span * WARP + this_lane()] = {own, sum - __popc(own)};
    if (this_lane() == WARP - 1) counts[span] = sum;
  }
}

// `starts` has the number of items that are kept before each span.
template <class Index>
__global__ void move_splits(const Index* __restrict__ splits, int64 count, const void* marks,
                            const int64* __restrict__ starts, Index* __restrict__ out) {
  for (int64 at = first_thread(); at < count; at += all_threads()) {
    const int64 item = splits[at];
    out[at] =
        starts[item / SPAN] + static_cast<const Marks*>(marks)[item / WARP].rank_of(item % WARP);
  }
}

template <class Word>
__global__ void copy_marked(const void* source, int64 spans, const void* marks,
                            const int64* __restrict__ starts, void* out) {
  constexpr int BATCH = 8;  // loads that a lane has in flight
  const int lane = this_lane();
  for (int64 span = first_warp(); span < spans; span += all_warps()) {
    const Marks own = static_cast<const Marks*>(marks)[span * WARP + lane];
    const Word* const words = static_cast<const Word*>(source) + span * SPAN + lane;
    Word* const target = static_cast<Word*>(out) + starts[span];
    for (int first = 0; first < WARP; first += BATCH) {
      Word batch[BATCH];
      int ranks[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const Marks held = {__shfl_sync(ALL_LANES, own.bits, first + i),
                            __shfl_sync(ALL_LANES, own.before, first + i)};
        ranks[i] = held.bits >> lane & 1 ? held.rank_of(lane) : -1;
        if (ranks[i] >= 0) batch[i] = words[(first + i) * WARP];
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (ranks[i] >= 0) target[ranks[i]] = batch[i];
    }
  }
}
