// A tile of local costs in shared memory.
//
// A squared distance is |a|^2 + |b|^2 - 2 a.b. That form cancels where frames are *near*, compared
// with their lengths, so those cells are computed again from the differences.

#include "../band.cuh"
#include "../strip.cuh"
#include "differences.cuh"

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

// The share of their squared lengths up to which two frames are near. It is the error of their
// product, over the 1e-5 that a cost may be off. One part of that error is from within the groups,
// and one grows with each addition of a group's sum.
template <bool SPLIT>
__device__ float near_share(int groups) {
  return (1e-6f + groups * (SPLIT ? 3e-8f : 5e-8f)) / 1e-5f;
}

struct Tile {
  // Frames are also near below this squared distance, where their product may have underflowed.
  static constexpr float MIN_DISTANCE = 0x1p-70f;
  static constexpr float NEAR = -1;

  // The edges also pad the lines, so that stores and reads of the costs meet no bank twice.
  struct Line {
    Pack<float, PATCH> costs[WARP];
    Edge<float> incoming, outgoing;
  };
  // Idle lanes read up to 32 lines before and after `lines`, which is still within this struct.
  union {
    Stage stages[STAGES];
    struct {
      Slices slices;
      Line lines[HEIGHT];
    };
  };
  Frame x_frames[HEIGHT], y_frames[WIDTH];
  Arrival arrivals[STAGES];
  uint32 used_stages;
  Patch near_patches[HEIGHT / PATCH * WARP];
  int near_count;

  template <bool SPLIT>
  __device__ void reset() {
    if (threadIdx.x < STAGES) arrivals[threadIdx.x].reset(GROUP_PLANES<SPLIT>), used_stages = 0;
  }

  // Fills `lines` with costs, and the two arrays of frames. Cells outside the window cost infinity.
  template <class Cost, bool SPLIT>
  __device__ void fill(const Side& x, Span rows, const Side& y, Span columns, bool windowed) {
    fence_before_copies();
    __syncthreads();
    const Pipeline pipeline = {stages, arrivals, used_stages};
    if (threadIdx.x == 0) {
      pipeline.arrival(0).start_copy(x_frames, x.frames + rows.first, rows.count);
      pipeline.arrival(0).start_copy(y_frames, y.frames + columns.first, columns.count);
    }
    Products<SPLIT>(x, rows, y, columns, pipeline).for_each([&](int i, int j, Pack<float, 2> dots) {
      reinterpret_cast<Pack<float, 2>*>(lines[i].costs)[j / 2] = dots;
    });
    if (threadIdx.x == 0) near_count = 0, used_stages += x.groups();
    __syncthreads();
    from_products<Cost>(rows.count, columns.count, windowed, near_share<SPLIT>(x.groups()));
    __syncthreads();

    using Direct = Differences<IS_COSINE<Cost>>;
    for (int first = 0; first < near_count; first += Direct::PATCHES)
      Direct().compute(
          x, rows, y, columns, slices, near_patches + first, near_count - first,
          [&](int i, int across, const float (&sums)[PATCH]) {
            Pack<float, PATCH> costs = lines[i].costs[across];
#pragma unroll
            for (int k = 0; k < PATCH; ++k) {
              float sum = sums[k];
              if (IS_COSINE<Cost> && x_frames[i].is_zero != y_frames[across * PATCH + k].is_zero)
                sum += Cosine::ONE_IS_ZERO;
              if (costs.at[k] == NEAR) costs.at[k] = fmin(Cost::finish(sum), infinity<float>());
            }
            lines[i].costs[across] = costs;
          });
  }

 private:
  // Turns dot products into costs, or into NEAR, and lists the patches with a near cell.
  template <class Cost>
  __device__ void from_products(int rows, int columns, bool windowed, float share) {
    const int lane = this_lane();
    // No frame of zeros gets this far, so the cosine cost is simpler here.
    const auto finish = [](float sum) {
      return IS_COSINE<Cost> ? fmin(0.5f * sum, 2.f) : Cost::finish(sum);
    };
    Summary ys[PATCH];
#pragma unroll
    for (int k = 0; k < PATCH; ++k) ys[k] = y_frames[lane * PATCH + k].summary;
    for (int top = threadIdx.x / WARP * PATCH; top < rows; top += THREADS / WARP * PATCH) {
      Pack<float, PATCH> costs[PATCH];
#pragma unroll
      for (int r = 0; r < PATCH; ++r) {
        const Summary a = x_frames[top + r].summary;
        costs[r] = lines[top + r].costs[lane];
#pragma unroll
        for (int k = 0; k < PATCH; ++k) {
          const Summary& b = ys[k];
          const float squares = a.squares + b.squares;
          const float gap = (a.offset.high - b.offset.high) + (a.offset.low - b.offset.low);
          const float sum = fma(gap, gap, fma(-2 * a.scale * b.scale, costs[r].at[k], squares));
          costs[r].at[k] = sum > fma(share, squares, MIN_DISTANCE) ? finish(sum) : NEAR;
        }
      }
      if (windowed || top + PATCH > rows || columns < WIDTH) {
#pragma unroll
        for (int r = 0; r < PATCH; ++r)
#pragma unroll
          for (int k = 0; k < PATCH; ++k) {
            const Place a = x_frames[top + r].place;
            if (top + r >= rows || lane * PATCH + k >= columns ||
                (windowed && !Reach(a, y_frames[lane * PATCH + k].place).has(a.index)))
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
      if (lowest == NEAR)
        near_patches[atomicAdd(&near_count, 1)] = {uint8(top / PATCH), uint8(lane)};
    }
  }
};
