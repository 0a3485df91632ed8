// A tile of local costs in shared memory.
//
// A squared distance is |a|^2 + |b|^2 - 2 a.b. That form cancels where frames are *near*, compared
// with their lengths, so those cells are computed again from the differences. Near cells come in
// clusters, and are taken in square *patches*, which share their loads.

#include "../band.cuh"
#include "../strip.cuh"
#include "products.cuh"

constexpr int PATCH = TILE / WARP;  // which is also the number of frames of y in a lane

template <class Cost>
constexpr bool IS_COSINE = false;
template <>
constexpr bool IS_COSINE<Cosine> = true;

// The frames of a row of x that the window allows for a frame of y.
struct Reach {
  int first, stop;

  __device__ Reach(const Place& x, const Place& y) {
    const Band<1> band(x.length, y.length, max(x.radius, y.radius));
    first = y.index - band.below, stop = y.index + band.above + 1;
  }
  __device__ bool has(int index) const { return first <= index && index < stop; }
};

// Four channels of a frame. As a unit vector it has twice the precision, which near copies need.
template <class Cost>
struct Channels {
  Pack<float, 4> high, low;

  __device__ void make_unit(float coarse, TwoFloats fine) {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const float value = high.at[c] * coarse;
      high.at[c] = value * fine.high;
      low.at[c] = fma(value, fine.low, fma(value, fine.high, -high.at[c]));
    }
  }
  __device__ float squared_distance(const Channels& other) const {
    float sum = 0;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      float difference = high.at[c] - other.high.at[c];
      if constexpr (IS_COSINE<Cost>) difference += low.at[c] - other.low.at[c];
      sum = fma(difference, difference, sum);
    }
    return sum;
  }
};

// The frames of one side of a tile.
struct Span {
  int first, count;
};

struct Tile {
  // A cell is near unless it is over this share of its squared lengths, plus room for underflow.
  static constexpr float MIN_SHARE = 1 / 8.f, MIN_DISTANCE = 0x1p-70f, NEAR = -1;

  // The edges also pad the lines, so that stores and reads of the costs meet no bank twice.
  struct Line {
    Pack<float, PATCH> costs[WARP];
    Edge<float> incoming, outgoing;
  };
  struct Frames {
    Place places[TILE];
    Summary summaries[TILE];

    __device__ void fetch(const Side& side, int first) {
      start_copy(places + threadIdx.x, &side.frames[first + threadIdx.x].place);
      start_copy(summaries + threadIdx.x, &side.frames[first + threadIdx.x].summary);
    }
  };

  union {
    Stages stages;
    Line lines[TILE];
  };
  Frames x_frames, y_frames;
  uint16 near_patches[WARP * WARP];
  int near_count;

  // Fills `lines` with costs, and the two `Frames`. Cells outside the window cost infinity.
  template <class Cost, bool SPLIT>
  __device__ void fill(const Side& x, Span rows, const Side& y, Span columns, bool windowed) {
    x_frames.fetch(x, rows.first), y_frames.fetch(y, columns.first);
    if (threadIdx.x == 0) near_count = 0;
    Products<SPLIT>(x, rows.first, y, columns.first, stages)
        .for_each([&](int i, int j, Pack<float, 2> dots) {
          reinterpret_cast<Pack<float, 2>*>(lines[i].costs)[j / 2] = dots;
        });
    __syncthreads();
    from_products<Cost>(rows.count, columns.count, windowed);
    __syncthreads();
    // PATCH lanes share a patch. A warp stays whole for its shuffles, and repeats the last patch.
    for (int first = threadIdx.x / WARP * (WARP / PATCH); first < near_count;
         first += THREADS / PATCH) {
      const int number = first + this_lane() / PATCH;
      from_differences<Cost>(x, rows, y, columns, near_patches[min(number, near_count - 1)],
                             number < near_count);
    }
  }

 private:
  // Turns dot products into costs, or into NEAR, and lists the patches with a near cell.
  template <class Cost>
  __device__ void from_products(int rows, int columns, bool windowed) {
    const int lane = this_lane();
    Summary ys[PATCH];
#pragma unroll
    for (int k = 0; k < PATCH; ++k) ys[k] = y_frames.summaries[lane * PATCH + k];
    for (int top = threadIdx.x / WARP * PATCH; top < rows; top += THREADS / WARP * PATCH) {
      Pack<float, PATCH> costs[PATCH];
#pragma unroll
      for (int r = 0; r < PATCH; ++r) {
        const Summary a = x_frames.summaries[top + r];
        costs[r] = lines[top + r].costs[lane];
#pragma unroll
        for (int k = 0; k < PATCH; ++k) {
          const Summary& b = ys[k];
          const float squares = a.squares + b.squares;
          const float gap = (a.offset.high - b.offset.high) + (a.offset.low - b.offset.low);
          const float sum = fma(gap, gap, fma(-2 * a.scale * b.scale, costs[r].at[k], squares));
          costs[r].at[k] = sum > fma(MIN_SHARE, squares, MIN_DISTANCE) ? Cost::finish(sum) : NEAR;
        }
      }
      if (windowed || top + PATCH > rows || columns < TILE) {
#pragma unroll
        for (int r = 0; r < PATCH; ++r)
#pragma unroll
          for (int k = 0; k < PATCH; ++k) {
            const Place a = x_frames.places[top + r];
            if (top + r >= rows || lane * PATCH + k >= columns ||
                (windowed && !Reach(a, y_frames.places[lane * PATCH + k]).has(a.index)))
              costs[r].at[k] = infinity<float>();
          }
      }
      float lowest = 0;
#pragma unroll
      for (int r = 0; r < PATCH; ++r) {
        lines[top + r].costs[lane] = costs[r];
#pragma unroll
        for (int k = 0; k < PATCH; ++k) lowest = fmin(lowest, costs[r].at[k]);
      }
      if (lowest == NEAR) near_patches[atomicAdd(&near_count, 1)] = top / PATCH * WARP + lane;
    }
  }

  // Computes a patch's near cells. Its lanes share the channels, and then each writes one row.
  template <class Cost>
  __device__ void from_differences(const Side& x, Span rows, const Side& y, Span columns, int patch,
                                   bool writes) {
    const int top = patch / WARP * PATCH, left = patch % WARP * PATCH, part = this_lane() % PATCH;
    const bool is_aligned = (x.channels % 4 | uint64(x.values) % 16 | uint64(y.values) % 16) == 0;
    // The patch's frames of x, and then those of y.
    const float* values[2 * PATCH];
    float coarse_units[2 * PATCH];
    TwoFloats fine_units[2 * PATCH];
#pragma unroll
    for (int n = 0; n < 2 * PATCH; ++n) {
      const Side& side = n < PATCH ? x : y;
      const int at = n < PATCH ? rows.first + min(top + n, rows.count - 1)
                               : columns.first + min(left + n - PATCH, columns.count - 1);
      values[n] = side.values + at * side.channels;
      coarse_units[n] = side.frames[at].coarse_unit, fine_units[n] = side.frames[at].fine_unit;
    }

    float sums[PATCH][PATCH] = {};
#pragma unroll 2
    for (int first = 4 * part; first < x.channels; first += 4 * PATCH) {
      Channels<Cost> channels[2 * PATCH];
      if (is_aligned) {
#pragma unroll
        for (int n = 0; n < 2 * PATCH; ++n)
          channels[n].high = *reinterpret_cast<const Pack<float, 4>*>(values[n] + first);
      } else {
#pragma unroll
        for (int n = 0; n < 2 * PATCH; ++n)
#pragma unroll
          for (int c = 0; c < 4; ++c)
            channels[n].high.at[c] = first + c < x.channels ? values[n][first + c] : 0;
      }
#pragma unroll
      for (int n = 0; n < 2 * PATCH && IS_COSINE<Cost>; ++n)
        channels[n].make_unit(coarse_units[n], fine_units[n]);
#pragma unroll
      for (int r = 0; r < PATCH; ++r)
#pragma unroll
        for (int k = 0; k < PATCH; ++k)
          sums[r][k] += channels[r].squared_distance(channels[PATCH + k]);
    }

#pragma unroll
    for (int k = 0; k < PATCH; ++k) {
      float own = 0;
#pragma unroll
      for (int r = 0; r < PATCH; ++r) {
        float sum = sums[r][k];
#pragma unroll
        for (int distance = 1; distance < PATCH; distance *= 2)
          sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        if (IS_COSINE<Cost> && (coarse_units[r] == 0) != (coarse_units[PATCH + k] == 0))
          sum += Cosine::ONE_IS_ZERO;
        if (r == part) own = sum;
      }
      float& cost = lines[top + part].costs[left / PATCH].at[k];
      if (writes && cost == NEAR) cost = fmin(Cost::finish(own), infinity<float>());
    }
  }
};
