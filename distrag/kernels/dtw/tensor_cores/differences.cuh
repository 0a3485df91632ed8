// Squared distances from the differences of frames, for some square *patches* of a tile.
//
// The patches' frames come through shared memory in *slices* of 16 channels. A *team* of four lanes
// shares a patch, each with four of those channels. Under the cosine cost the frames become unit
// vectors. If these are PRECISE, they have two floats for each value, which near copies need.

#include "products.cuh"

constexpr int PATCH = WIDTH / WARP, TEAMS = THREADS / PATCH;

// A patch's position in the tile, counted in patches.
struct alignas(2) Patch {
  uint8 down, across;
};

using Quad = Pack<float, 4>;

// Frames are counted through x and then y, in *runs* of the PATCH frames on one side of a patch.
struct Slices {
  static constexpr int X_RUNS = HEIGHT / PATCH, RUNS = X_RUNS + WIDTH / PATCH;
  // Two slices, or the two floats of one. In this order, neighbouring patches share no bank.
  Quad quads[2][PATCH][RUNS][PATCH];
  bool is_needed[RUNS];
};

template <bool IS_COSINE, bool PRECISE>
struct Differences {
  // Each team takes ROUNDS patches.
  static constexpr int ROUNDS = PRECISE ? 1 : 2, PATCHES = ROUNDS * TEAMS;

  // Takes up to PATCHES patches, and calls `take(i, across, sums)` for each of their rows.
  template <class Take>
  __device__ Differences(Span rows, Span columns, Slices& slices, const Patch* patches, int count,
                         Take take) {
    Patch own[ROUNDS];
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round)
      own[round] = patches[min(round * TEAMS + team, count - 1)];
    locate(rows, columns, slices, own);
    const int pitch = rows.side.pitch;
    const bool is_idle = team / (WARP / PATCH) * (WARP / PATCH) >= count;  // the whole warp

    // Channels are summed in stages, which keeps the rounding errors small.
    float totals[ROUNDS][PATCH] = {};
    fetch(0, pitch);
    for (int block = 0; block < pitch; block += BLOCK) {
      float sums[ROUNDS][PATCH][PATCH] = {};
#pragma unroll 1
      for (int first = block; first < min(block + BLOCK, pitch); first += SLICES * SLICE) {
        __syncthreads();
        put(slices);
        __syncthreads();
        fetch(first + SLICES * SLICE, pitch);
#pragma unroll 1
        for (int slice = 0; slice < SLICES && first + slice * SLICE < pitch && !is_idle; ++slice)
#pragma unroll
          for (int round = 0; round < ROUNDS; ++round) add(sums[round], slices, slice, own[round]);
      }
#pragma unroll
      for (int round = 0; round < ROUNDS; ++round)
#pragma unroll
        for (int k = 0; k < PATCH; ++k) totals[round][k] += own_total(sums[round], k);
    }
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round)
      if (round * TEAMS + team < count)
        take(own[round].down * PATCH + part, own[round].across, totals[round]);
  }

 private:
  static constexpr int SLICE = 4 * PATCH, SLICES = PRECISE ? 1 : 2, BLOCK = 64 * SLICE;
  const int team = threadIdx.x / PATCH, part = threadIdx.x % PATCH;

  // A team brings in one run of x and half a run of y, unless no patch needs them.
  static constexpr int FRAMES = PATCH + PATCH / 2;
  const float* sources[FRAMES];
  bool is_needed[2];
  Unit units[FRAMES];
  Quad fetched[SLICES][FRAMES] = {};

  __device__ int run_of(int n) const { return n < PATCH ? team : Slices::X_RUNS + team % WARP; }
  __device__ int place_of(int n) const { return n < PATCH ? n : team / WARP * 2 + n - PATCH; }

  __device__ void locate(Span rows, Span columns, Slices& slices, const Patch (&own)[ROUNDS]) {
    if (threadIdx.x < Slices::RUNS) slices.is_needed[threadIdx.x] = false;
    __syncthreads();
    for (const Patch patch : own)
      slices.is_needed[patch.down] = slices.is_needed[Slices::X_RUNS + patch.across] = true;
    __syncthreads();
#pragma unroll
    for (int n = 0; n < FRAMES; ++n) {
      const Span& span = n < PATCH ? rows : columns;
      const int index = run_of(n) % Slices::X_RUNS * PATCH + place_of(n);
      const int frame = span.first + min(index, span.count - 1);
      sources[n] = span.side.values + frame * span.side.pitch + 4 * part;
      is_needed[n / PATCH] = slices.is_needed[run_of(n)];
      if (IS_COSINE) units[n] = span.side.frames[frame].unit;
    }
  }

  __device__ void fetch(int first, int pitch) {
#pragma unroll
    for (int n = 0; n < FRAMES; ++n)
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) {
        const int at = first + slice * SLICE;
        const bool exists = is_needed[n / PATCH] & (at + 4 * part < pitch);
        fetched[slice][n] = exists ? *reinterpret_cast<const Quad*>(sources[n] + at) : Quad{};
      }
  }

  __device__ void put(Slices& slices) const {
#pragma unroll
    for (int n = 0; n < FRAMES; ++n)
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) {
        if (!is_needed[n / PATCH]) continue;
        Quad high = fetched[slice][n], low;
#pragma unroll
        for (int c = 0; c < 4 && IS_COSINE; ++c) {
          const auto [coarse, fine] = units[n];
          const float value = high.at[c] * coarse;
          high.at[c] = value * fine.high;
          low.at[c] = fma(value, fine.low, fma(value, fine.high, -high.at[c]));
        }
        slices.quads[slice][place_of(n)][run_of(n)][part] = high;
        if (PRECISE) slices.quads[1][place_of(n)][run_of(n)][part] = low;
      }
  }

  __device__ void add(float (&sums)[PATCH][PATCH], const Slices& slices, int slice,
                      Patch patch) const {
#pragma unroll
    for (int r = 0; r < PATCH; ++r)
#pragma unroll
      for (int k = 0; k < PATCH; ++k) {
        const auto difference = [&](const auto& quads, int c) {
          const Quad a = quads[r][patch.down][part];
          const Quad b = quads[k][Slices::X_RUNS + patch.across][part];
          return a.at[c] - b.at[c];
        };
        float sum = 0;
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          float gap = difference(slices.quads[slice], c);
          if constexpr (PRECISE) gap += difference(slices.quads[1], c);
          sum = fma(gap, gap, sum);
        }
        sums[r][k] += sum;
      }
  }

  // Sums column k over the four lanes. Each gets the total of one row.
  __device__ float own_total(const float (&sums)[PATCH][PATCH], int k) const {
    const auto trade = [&](float even, float odd, int bit) {
      return (part & bit ? odd : even) + __shfl_xor_sync(ALL_LANES, part & bit ? even : odd, bit);
    };
    const float upper = trade(sums[0][k], sums[1][k], 1), lower = trade(sums[2][k], sums[3][k], 1);
    return trade(upper, lower, 2);
  }
};
