// One pass of a stable radix sort of the entries by column. A block takes a tile of entries, puts
// them in order in shared memory, and so writes a run of neighbours for each digit.

#include "../rows.cuh"

constexpr int DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS;  // a block has a thread for each
constexpr int SLOTS = 16, TILE = SLOTS * DIGITS;

// `counts` is digits by tiles, so that its running sum says where each run goes.
template <class Column>
__global__ void count_digits(const Column* __restrict__ columns, int64 entries, int shift, int mask,
                             int64 tiles, int64* __restrict__ counts) {
  __shared__ int tally[DIGITS];
  for (int64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    tally[threadIdx.x] = 0;
    __syncthreads();
    Column own[SLOTS];
    const int64 first = tile * TILE + threadIdx.x;
#pragma unroll
    for (int i = 0; i < SLOTS; ++i)
      own[i] = first + i * DIGITS < entries ? columns[first + i * DIGITS] : -1;
#pragma unroll
    for (int i = 0; i < SLOTS; ++i)
      if (own[i] >= 0) atomicAdd(tally + (own[i] >> shift & mask), 1);
    __syncthreads();
    if (threadIdx.x <= mask) counts[threadIdx.x * tiles + tile] = tally[threadIdx.x];
  }
}

// Counts a warp's digits, and returns how many like this one came before it.
__device__ int rank_of(int digit, int* tally) {
  unsigned alike = ALL_LANES;
#pragma unroll
  for (int bit = 1; bit < DIGITS; bit *= 2) {
    const unsigned have_it = __ballot_sync(ALL_LANES, digit & bit);
    alike &= digit & bit ? have_it : ~have_it;
  }
  const int rank = tally[digit] + __popc(alike & ((1u << this_lane()) - 1));
  __syncwarp();
  if (alike >> this_lane() == 1) tally[digit] = rank + 1;
  __syncwarp();
  return rank;
}

// The first pass has no `rows`, and finds them in `splits`.
template <class Column, class Row, class Word>
__global__ __launch_bounds__(DIGITS, 2) void place_entries(
    const Column* __restrict__ columns, const Row* __restrict__ rows,
    const Word* __restrict__ values, const int64* __restrict__ splits, int64 row_count,
    int64 entries, int shift, int mask, int64 tiles, const int64* __restrict__ starts,
    Column* __restrict__ new_columns, Row* __restrict__ new_rows, Word* __restrict__ new_values) {
  constexpr int WARPS = DIGITS / WARP;
  constexpr bool IS_NARROW = sizeof(Column) <= 4 && sizeof(Row) <= 4 && sizeof(Word) <= 4;
  __shared__ int64 buffer[IS_NARROW ? TILE / 2 : TILE], targets[DIGITS];
  __shared__ int tallies[WARPS][DIGITS], warp_totals[WARPS];
  __shared__ uint8 digits[TILE];
  const int warp = threadIdx.x / WARP, own = warp * SLOTS * WARP + this_lane();

  for (int64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const int64 base = tile * TILE;
    const int size = min(int64(TILE), entries - base);
    auto entry = [&](int i) { return min(own + i * WARP, size - 1); };
    Column keys[SLOTS];
#pragma unroll
    for (int i = 0; i < SLOTS; ++i) keys[i] = columns[base + entry(i)];
    auto digit_of = [&](int i) {
      return own + i * WARP < size ? int(keys[i] >> shift & mask) : mask;
    };
    const int64 start = threadIdx.x <= mask ? starts[threadIdx.x * tiles + tile] : 0;
    for (int other = 0; other < WARPS; ++other) tallies[other][threadIdx.x] = 0;
    __syncthreads();
    int places[SLOTS];
#pragma unroll
    for (int i = 0; i < SLOTS; ++i) places[i] = rank_of(digit_of(i), tallies[warp]);
    __syncthreads();

    // Each tally becomes the place in the tile of that warp's first entry with that digit.
    int total = 0;
    for (int other = 0; other < WARPS; ++other) total += tallies[other][threadIdx.x];
    int place = inclusive_sum(total);
    if (this_lane() == WARP - 1) warp_totals[warp] = place;
    __syncthreads();
    place -= total;
    for (int other = 0; other < warp; ++other) place += warp_totals[other];
    targets[threadIdx.x] = start - place;
    for (int other = 0; other < WARPS; ++other) {
      const int count = tallies[other][threadIdx.x];
      tallies[other][threadIdx.x] = place, place += count;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < SLOTS; ++i) digits[places[i] += tallies[warp][digit_of(i)]] = digit_of(i);

    auto move = [&](auto* out, auto load) {
      const auto sorted = reinterpret_cast<decltype(out)>(buffer);
#pragma unroll
      for (int i = 0; i < SLOTS; ++i) sorted[places[i]] = load(i);
      __syncthreads();
#pragma unroll
      for (int i = 0, at = threadIdx.x; i < SLOTS; ++i, at += DIGITS)
        if (at < size) out[targets[digits[at]] + at] = sorted[at];
      __syncthreads();
    };
    move(new_columns, [&](int i) { return keys[i]; });
    move(new_values, [&](int i) { return values[base + entry(i)]; });
    if (rows) {
      move(new_rows, [&](int i) { return rows[base + entry(i)]; });
    } else {
      const int skipped = min(own - this_lane(), size - 1);
      auto window = window_at(splits, row_count, base + skipped, RowNumber());
      move(new_rows, [&](int i) { return window.locate(Pack<int, 1>{entry(i) - skipped}).at[0]; });
    }
  }
}
