// Squared distances from the differences of frames, for some square *patches* of a tile.
//
// The tile's frames come through shared memory, 16 channels at a time. Four lanes share a patch,
// each with four of those channels. Under the cosine cost the frames become unit vectors. If these
// are *precise*, they have two floats for each value, which near copies need.

#include "products.cuh"

constexpr int PATCH = WIDTH / WARP;

// A patch's position in the tile, counted in patches.
struct alignas(2) Patch {
  uint8 down, across;
};

using Quad = Pack<float, 4>;

// Four channels for each lane of each frame. The frames of x come first, and then those of y. They
// are grouped by their place in a patch, so that neighbouring patches share no bank.
struct Slices {
  static constexpr int FRAMES = HEIGHT + WIDTH;
  Quad high[PATCH][FRAMES / PATCH][PATCH], low[PATCH][FRAMES / PATCH][PATCH];
};

template <bool IS_COSINE>
struct Differences {
  static constexpr int TEAMS = THREADS / PATCH, ROUNDS = 4, PATCHES = ROUNDS * TEAMS;
  static constexpr int SLICE = 4 * PATCH, BLOCK = 64 * SLICE;
  const int team = threadIdx.x / PATCH, part = threadIdx.x % PATCH;
  const bool is_precise;

  __device__ explicit Differences(bool is_precise) : is_precise(IS_COSINE && is_precise) {}

  // Takes up to PATCHES patches, and calls `take(i, across, sums)` for each of their rows.
  template <class Take>
  __device__ void compute(Span rows, Span columns, Slices& slices, const Patch* patches, int count,
                          Take take) {
#pragma unroll
    for (int n = 0; n < QUADS; ++n) n < PATCH ? locate(n, rows, 0) : locate(n, columns, HEIGHT);
    const int pitch = rows.side.pitch;
    // A warp stays whole for its shuffles, and repeats the last patch.
    const int rounds = (count - team / 8 * 8 + TEAMS - 1) / TEAMS;
    Patch own[ROUNDS];
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round)
      own[round] = patches[min(round * TEAMS + team, count - 1)];

    // Channels are summed in stages, which keeps the rounding errors small.
    float totals[ROUNDS][PATCH] = {};
    fetch(0, pitch);
    for (int block = 0; block < pitch; block += BLOCK) {
      float sums[ROUNDS][PATCH][PATCH] = {};
#pragma unroll 1
      for (int first = block; first < min(block + BLOCK, pitch); first += SLICE) {
        __syncthreads();
        put(slices);
        __syncthreads();
        fetch(first + SLICE, pitch);
#pragma unroll
        for (int round = 0; round < ROUNDS; ++round)
          if (round < rounds)
            is_precise ? add<true>(sums[round], slices, own[round])
                       : add<false>(sums[round], slices, own[round]);
      }
#pragma unroll
      for (int round = 0; round < ROUNDS; ++round)
#pragma unroll
        for (int k = 0; k < PATCH; ++k)
          if (round < rounds) totals[round][k] += own_total(sums[round], k);
    }
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round)
      if (round * TEAMS + team < count)
        take(own[round].down * PATCH + part, own[round].across, totals[round]);
  }

 private:
  // A thread brings in its four channels of some frames.
  static constexpr int QUADS = Slices::FRAMES / TEAMS;
  const float* sources[QUADS];
  Unit units[QUADS];
  Quad fetched[QUADS];

  __device__ int frame_of(int n) const {
    return n < PATCH ? team * PATCH + n
                     : HEIGHT + team % WARP * PATCH + team / WARP * 2 + n - PATCH;
  }

  __device__ void locate(int n, Span span, int origin) {
    const Side& side = span.side;
    const int frame = span.first + min(frame_of(n) - origin, span.count - 1);
    sources[n] = side.values + frame * side.pitch + 4 * part;
    if (IS_COSINE) units[n] = side.frames[frame].unit;
  }

  __device__ void fetch(int first, int pitch) {
#pragma unroll
    for (int n = 0; n < QUADS; ++n)
      fetched[n] =
          first + 4 * part < pitch ? *reinterpret_cast<const Quad*>(sources[n] + first) : Quad{};
  }

  __device__ void put(Slices& slices) const {
#pragma unroll
    for (int n = 0; n < QUADS; ++n) {
      const int r = frame_of(n) % PATCH, patch = frame_of(n) / PATCH;
      Quad high = fetched[n];
      if constexpr (IS_COSINE) {
        const auto [coarse, fine] = units[n];
        Quad low;
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          const float value = high.at[c] * coarse;
          high.at[c] = value * fine.high;
          low.at[c] = fma(value, fine.low, fma(value, fine.high, -high.at[c]));
        }
        if (is_precise) slices.low[r][patch][part] = low;
      }
      slices.high[r][patch][part] = high;
    }
  }

  template <bool PRECISE>
  __device__ void add(float (&sums)[PATCH][PATCH], const Slices& slices, Patch patch) const {
#pragma unroll
    for (int r = 0; r < PATCH; ++r)
#pragma unroll
      for (int k = 0; k < PATCH; ++k) {
        const auto difference = [&](const auto& quads, int c) {
          const Quad a = quads[r][patch.down][part];
          const Quad b = quads[k][HEIGHT / PATCH + patch.across][part];
          return a.at[c] - b.at[c];
        };
        float sum = 0;
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          float gap = difference(slices.high, c);
          if constexpr (PRECISE) gap += difference(slices.low, c);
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
