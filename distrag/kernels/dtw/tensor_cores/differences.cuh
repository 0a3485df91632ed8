// Squared distances from the differences of frames, for some square *patches* of a tile.
//
// The tile's frames come through shared memory, 16 channels at a time. Four lanes share a patch,
// each with four of those channels. Under the cosine cost the frames become unit vectors with twice
// the precision of a float, which near copies need.

#include "../costs.cuh"
#include "products.cuh"

constexpr int PATCH = TILE / WARP;

// The frames of one side of a tile.
struct Span {
  int first, count;
};

// A patch's position in the tile, counted in patches.
struct alignas(2) Patch {
  uint8 down, across;
};

using Quad = Pack<float, 4>;

// The index is [side][frame of a patch][patch][lane], so that neighbouring patches share no bank.
struct Slices {
  Quad high[2][PATCH][WARP][PATCH], low[2][PATCH][WARP][PATCH];
};

template <bool IS_COSINE>
struct Differences {
  static constexpr int ROUNDS = 4, PATCHES = ROUNDS * THREADS / PATCH;
  const int team = threadIdx.x / PATCH, part = threadIdx.x % PATCH;

  // Calls `take(i, j, sum)` for the cells of the first PATCHES patches, or of all if they are
  // fewer.
  template <class Take>
  __device__ void compute(const Side& x, Span rows, const Side& y, Span columns, Slices& slices,
                          const Patch* patches, int count, Take take) {
#pragma unroll
    for (int r = 0; r < PATCH; ++r) locate(0, r, x, rows), locate(1, r, y, columns);
    // A warp stays whole for its shuffles, and repeats the last patch.
    const int rounds = (count - team / 8 * 8 + WARP - 1) / WARP;
    Patch own[ROUNDS];
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round)
      own[round] = patches[min(round * WARP + team, count - 1)];

    float sums[ROUNDS][PATCH][PATCH] = {};
    fetch(0, x.pitch);
#pragma unroll 1
    for (int first = 0; first < x.pitch; first += 4 * PATCH) {
      __syncthreads();
      put(slices);
      __syncthreads();
      fetch(first + 4 * PATCH, x.pitch);
#pragma unroll
      for (int round = 0; round < ROUNDS; ++round)
        if (round < rounds) add(sums[round], slices, own[round]);
    }

#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
#pragma unroll
      for (int k = 0; k < PATCH; ++k) {
        if (round >= rounds) continue;
        const float sum = own_total(sums[round], k);
        if (round * WARP + team < count)
          take(own[round].down * PATCH + part, own[round].across * PATCH + k, sum);
      }
    }
  }

 private:
  // A thread brings in its four channels of one patch's frames on each side.
  const float* sources[2][PATCH];
  Unit units[2][PATCH];
  Quad fetched[2][PATCH];

  __device__ void locate(int s, int r, const Side& side, Span span) {
    const int frame = span.first + min(team * PATCH + r, span.count - 1);
    sources[s][r] = side.values + frame * side.pitch + 4 * part;
    if (IS_COSINE) units[s][r] = side.frames[frame].unit;
  }

  __device__ void fetch(int first, int pitch) {
#pragma unroll
    for (int n = 0; n < 2 * PATCH; ++n) {
      Quad& quad = fetched[n / PATCH][n % PATCH] = {};
      if (first + 4 * part < pitch)
        quad = *reinterpret_cast<const Quad*>(sources[n / PATCH][n % PATCH] + first);
    }
  }

  __device__ void put(Slices& slices) const {
#pragma unroll
    for (int n = 0; n < 2 * PATCH; ++n) {
      const int s = n / PATCH, r = n % PATCH;
      Quad high = fetched[s][r];
      if constexpr (IS_COSINE) {
        const auto [coarse, fine] = units[s][r];
        Quad low;
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          const float value = high.at[c] * coarse;
          high.at[c] = value * fine.high;
          low.at[c] = fma(value, fine.low, fma(value, fine.high, -high.at[c]));
        }
        slices.low[s][r][team][part] = low;
      }
      slices.high[s][r][team][part] = high;
    }
  }

  __device__ void add(float (&sums)[PATCH][PATCH], const Slices& slices, Patch patch) const {
#pragma unroll
    for (int r = 0; r < PATCH; ++r)
#pragma unroll
      for (int k = 0; k < PATCH; ++k) {
        const auto difference = [&](const auto& quads, int c) {
          const Quad a = quads[0][r][patch.down][part], b = quads[1][k][patch.across][part];
          return a.at[c] - b.at[c];
        };
        float sum = 0;  // Summing in two stages keeps the rounding errors small.
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          float gap = difference(slices.high, c);
          if constexpr (IS_COSINE) gap += difference(slices.low, c);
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
