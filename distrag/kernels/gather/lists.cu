// Finds the run of items that each requested list holds, in two launches. Each warp takes a span of
// the runs. A *tally* is a number of items, and a flag that a requested list does not exist. There
// is a tally for each warp, followed by the total.

#include "../rows.cuh"

// Writes where each run starts in the source, and where it ends counting from the span's start.
template <class Index>
__global__ void measure_lists(const Index* __restrict__ splits, int64 count,
                              const int64* __restrict__ lists, int64 runs, int span,
                              Index* __restrict__ starts, int64* tallies, Index* __restrict__ out) {
  constexpr int BATCH = 4;  // lists that a lane has in flight
  const int64 warp = first_warp(), end = min((warp + 1) * span, runs);
  if (warp * span > runs) return;
  Index size = 0;
  bool lacks = false;
  for (int64 run = warp * span + this_lane(); run - this_lane() < end; run += BATCH * WARP) {
    Index begins[BATCH] = {}, ends[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const bool is_wanted = run + i * WARP < end;
      const uint64 list = is_wanted ? lists[run + i * WARP] : -1;
      if (list < count) begins[i] = splits[list], ends[i] = splits[list + 1];
      lacks |= is_wanted && list >= count;
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const Index sum = inclusive_sum(ends[i] - begins[i]);
      if (run + i * WARP < end)
        starts[run + i * WARP] = begins[i], out[run + i * WARP + 1] = size + sum;
      size += __shfl_sync(ALL_LANES, sum, WARP - 1);
    }
  }
  lacks = __any_sync(ALL_LANES, lacks);
  if (this_lane() == 0) tallies[2 * warp] = size, tallies[2 * warp + 1] = lacks;
}

// Adds the size of the spans before each.
template <class Index>
__global__ void place_lists(int64 runs, int span, int64* tallies, Index* __restrict__ out) {
  const int64 warp = first_warp(), end = min((warp + 1) * span, runs);
  if (warp * span > runs) return;
  int64 before = 0, lacks = tallies[2 * warp + 1];
#pragma unroll 8
  for (int other = this_lane(); other < warp; other += WARP)
    before += tallies[2 * other], lacks |= tallies[2 * other + 1];
  before = warp_sum(before);
  lacks = __any_sync(ALL_LANES, lacks);
#pragma unroll 8
  for (int64 run = warp * span + this_lane(); run < end; run += WARP) out[run + 1] += before;
  if (warp == runs / span && this_lane() == 0)
    out[0] = 0, tallies[2 * warp + 2] = before + tallies[2 * warp], tallies[2 * warp + 3] = lacks;
}
