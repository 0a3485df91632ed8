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

// `Cost::finish` for frames that are not near. It is shorter, since none is zero or tiny.
template <class Cost>
__device__ float finish_far(float sum) {
  if constexpr (IS_COSINE<Cost>) return fmin(0.5f * sum, 2.f);
  return Cost::is_sum ? sum : approximate_root(sum);
}

// The share of their squared lengths up to which two frames are near. It is the error of their
// product, over the 1e-5 that a cost may be off. One part of that error is from within the groups,
// and one grows with each addition of a group's sum.
template <bool SPLIT>
__device__ float near_share(int groups) {
  return (1e-6f + groups * (SPLIT ? 3e-8f : 5e-8f)) * 1e5f;
}

// The frames of a row of x that the window allows for a frame of y.
struct Reach {
  int first, stop;

  __device__ Reach(const Place& x, const Place& y) {
    const Band<1> band(x.length, y.length, max(x.radius, y.radius));
    first = y.index - band.below, stop = y.index + band.above + 1;
  }
  __device__ bool has(int index) const { return first <= index && index < stop; }
};

template <class Cost, bool SPLIT>
struct Tile {
  // The edge and the gap also keep stores and reads of the costs from meeting a bank twice.
  struct Line {
    Pack<float, PATCH> costs[WARP];
    Edge<float> outgoing, gap;
  };

  // Idle lanes read up to 32 entries before and after `lines` and `incoming`, within this struct.
  union {
    Stage stages[STAGES];
    struct {
      Slices slices;
      Line lines[HEIGHT];
    };
  };
  Edge<float> incoming[HEIGHT];
  Frame x_frames[HEIGHT], y_frames[WIDTH];
  Patch near_patches[HEIGHT / PATCH * WARP];
  Arrival arrivals[STAGES];
  int near_count;

  __device__ void reset() {
    if (threadIdx.x < STAGES) arrivals[threadIdx.x].reset(1);
  }

  // Starts to bring in the frames of a tile. The block has had `number` tiles before.
  __device__ Pipeline<SPLIT> start(Span rows, Span columns, uint32 number) {
    const Pipeline<SPLIT> pipeline = {stages, arrivals, number * rows.side.groups(), rows, columns};
    fence_before_copies();
    __syncthreads();
    if (threadIdx.x == 0) {
      near_count = 0;
      pipeline.arrival(0).start_copy(x_frames, rows.side.frames + rows.first, rows.count);
      pipeline.arrival(0).start_copy(y_frames, columns.side.frames + columns.first, columns.count);
    }
    if (this_lane() == 0 && threadIdx.x / WARP < STAGES - 1) pipeline.fetch(threadIdx.x / WARP);
    return pipeline;
  }

  // Fills `lines` with costs, which are infinite outside the window. A barrier must follow.
  __device__ void finish(const Pipeline<SPLIT>& pipeline, bool windowed) {
    const Span &rows = pipeline.rows, &columns = pipeline.columns;
    const bool has_near = from_products(Dots(pipeline), rows.side.groups());
    if (!__syncthreads_or(has_near | windowed)) return;
    list_near_patches(rows.count, columns.count, windowed);
    __syncthreads();
    using Direct = Differences<IS_COSINE<Cost>>;
    for (int first = 0; first < near_count; first += Direct::PATCHES)
      Direct().compute(rows, columns, slices, near_patches + first, near_count - first,
                       [&](int i, int across, const auto& sums) { replace_near(i, across, sums); });
  }

 private:
  using Dots = Products<SPLIT>;

  // Frames are also near below this squared distance, where their product may have underflowed.
  static constexpr float MIN_DISTANCE = 0x1p-70f;
  static constexpr float NEAR = -1;

  // Stores each cell's cost, or NEAR, and tells whether any is near. Cells past the tile's frames
  // get any value.
  __device__ bool from_products(const Dots& products, int groups) {
    const float share = near_share<SPLIT>(groups);
    Summary xs[Dots::ROWS];
#pragma unroll
    for (int r = 0; r < Dots::ROWS; ++r) xs[r] = x_frames[Dots::row(r)].summary;
    float lowest = 0;
#pragma unroll
    for (int pair = 0; pair < Dots::PAIRS; ++pair) {
      const int j = Dots::column(pair);
      const Summary ys[2] = {y_frames[j].summary, y_frames[j + 1].summary};
#pragma unroll
      for (int r = 0; r < Dots::ROWS; ++r) {
        Pack<float, 2> costs;
#pragma unroll
        for (int k = 0; k < 2; ++k) {
          const Summary &a = xs[r], &b = ys[k];
          const float squares = a.squares + b.squares, dot = products.at(r, pair, k);
          const float gap = (a.offset.high - b.offset.high) + (a.offset.low - b.offset.low);
          const float sum = fma(gap, gap, fma(-2 * a.scale * b.scale, dot, squares));
          costs.at[k] = sum > fma(share, squares, MIN_DISTANCE) ? finish_far<Cost>(sum) : NEAR;
          lowest = fmin(lowest, costs.at[k]);
        }
        reinterpret_cast<Pack<float, 2>*>(lines[Dots::row(r)].costs)[j / 2] = costs;
      }
    }
    return lowest == NEAR;
  }

  // Also makes the cells outside the window, and past the tile's frames, infinite.
  __device__ void list_near_patches(int rows, int columns, bool windowed) {
    const int lane = this_lane();
    Place ys[PATCH];
#pragma unroll
    for (int k = 0; k < PATCH; ++k) ys[k] = y_frames[lane * PATCH + k].place;
    for (int top = threadIdx.x / WARP * PATCH; top < rows; top += THREADS / WARP * PATCH) {
      float lowest = 0;
#pragma unroll
      for (int i = top; i < top + PATCH; ++i) {
        Pack<float, PATCH> costs = lines[i].costs[lane];
        if (windowed || i >= rows || columns < WIDTH) {
          const Place a = x_frames[i].place;
#pragma unroll
          for (int k = 0; k < PATCH; ++k)
            if (i >= rows | lane * PATCH + k >= columns | !Reach(a, ys[k]).has(a.index))
              costs.at[k] = infinity<float>();
          lines[i].costs[lane] = costs;
        }
#pragma unroll
        for (int k = 0; k < PATCH; ++k) lowest = fmin(lowest, costs.at[k]);
      }
      if (lowest == NEAR)
        near_patches[atomicAdd(&near_count, 1)] = {uint8(top / PATCH), uint8(lane)};
    }
  }

  __device__ void replace_near(int i, int across, const float (&sums)[PATCH]) {
    Pack<float, PATCH> costs = lines[i].costs[across];
#pragma unroll
    for (int k = 0; k < PATCH; ++k) {
      float sum = sums[k];
      if (IS_COSINE<Cost> && x_frames[i].is_zero != y_frames[across * PATCH + k].is_zero)
        sum += Cosine::ONE_IS_ZERO;
      if (costs.at[k] == NEAR) costs.at[k] = fmin(Cost::finish(sum), infinity<float>());
    }
    lines[i].costs[across] = costs;
  }
};
