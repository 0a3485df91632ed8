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

  // Idle lanes read up to 35 entries before and after `lines` and `incoming`, within this struct.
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
  int near_counts[2];

  __device__ void reset() {
    if (threadIdx.x < STAGES) arrivals[threadIdx.x].reset(1);
  }

  // Starts to bring in the frames of a tile. The block has had `number` tiles before.
  __device__ Pipeline<SPLIT> start(Span rows, Span columns, uint32 number) {
    const Pipeline<SPLIT> pipeline = {stages, arrivals, number * rows.side.groups(), rows, columns};
    fence_before_copies();
    __syncthreads();
    if (threadIdx.x == 0) {
      near_counts[0] = near_counts[1] = 0;
      pipeline.arrival(0).start_copy(x_frames, rows.side.frames + rows.first, rows.count);
      pipeline.arrival(0).start_copy(y_frames, columns.side.frames + columns.first, columns.count);
    }
    if (this_lane() == 0 && threadIdx.x / WARP < STAGES - 1) pipeline.fetch(threadIdx.x / WARP);
    return pipeline;
  }

  // Fills `lines` with costs, which are infinite outside the window. A barrier must follow.
  __device__ void finish(const Pipeline<SPLIT>& pipeline, bool windowed) {
    const Span &rows = pipeline.rows, &columns = pipeline.columns;
    Dots dots(pipeline);
    bool has_near = false;
#pragma unroll 1
    for (int band = 0; band * (HEIGHT / 2) < rows.count; ++band, dots.next_band())
      has_near |= from_products(dots, band, rows.side.groups());

    // Under the cosine cost, the few cells that are still too near go round again, more precisely.
#pragma unroll 1
    for (bool is_precise = false; __syncthreads_or(has_near | windowed); is_precise = true) {
      int& count = near_counts[is_precise];
      list_near_patches(rows.count, columns.count, windowed, count);
      __syncthreads();
      has_near = windowed = false;
      const auto take = [&](int i, int across, const auto& sums) {
        has_near |= replace_near(i, across, sums, is_precise);
      };
      const auto compute = [&](auto precise) {
        using Some = Differences<IS_COSINE<Cost>, decltype(precise)::value>;
        for (int first = 0; first < count; first += Some::PATCHES)
          Some(rows, columns, slices, near_patches + first, count - first, take);
      };
      if (IS_COSINE<Cost> && is_precise)
        compute(Flag<IS_COSINE<Cost>>{});
      else
        compute(Flag<false>{});
    }
  }

 private:
  using Dots = Products<SPLIT>;

  // Frames are also near below this squared distance, where their product may have underflowed.
  static constexpr float MIN_DISTANCE = 0x1p-70f;
  // Unit vectors in a single float are too coarse for a squared distance below this.
  static constexpr float MIN_UNIT_DISTANCE = 1e-3f;
  static constexpr float NEAR = -1;

  // Stores each cell's cost, or NEAR, and tells whether any is near. Cells past the tile's frames
  // get any value.
  __device__ bool from_products(const Dots& products, int band, int groups) {
    const float share = near_share<SPLIT>(groups);
    Summary xs[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) xs[r] = x_frames[Dots::row(band, r)].summary;
    int lowest = 0;  // NEAR is negative as an integer too, and those have a three-way minimum.
#pragma unroll
    for (int pair = 0; pair < Dots::PAIRS; ++pair) {
      const int j = Dots::column(pair);
      const Summary ys[2] = {y_frames[j].summary, y_frames[j + 1].summary};
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        Pack<float, 2> costs;
#pragma unroll
        for (int k = 0; k < 2; ++k) {
          const Summary &a = xs[r], &b = ys[k];
          const float squares = a.squares + b.squares, dot = products.at(r, pair, k);
          const float gap = (a.offset.high - b.offset.high) + (a.offset.low - b.offset.low);
          const float sum = fma(gap, gap, fma(-2 * a.scale * b.scale, dot, squares));
          costs.at[k] = sum > fma(share, squares, MIN_DISTANCE) ? finish_far<Cost>(sum) : NEAR;
          lowest = min(lowest, __float_as_int(costs.at[k]));
        }
        reinterpret_cast<Pack<float, 2>*>(lines[Dots::row(band, r)].costs)[j / 2] = costs;
      }
    }
    return lowest < 0;
  }

  // Also makes the cells outside the window, and past the tile's frames, infinite.
  __device__ void list_near_patches(int rows, int columns, bool windowed, int& count) {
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
      if (lowest == NEAR) near_patches[atomicAdd(&count, 1)] = {uint8(top / PATCH), uint8(lane)};
    }
  }

  // Returns whether any of the cells is left for the precise round.
  __device__ bool replace_near(int i, int across, const float (&sums)[PATCH], bool is_precise) {
    Pack<float, PATCH> costs = lines[i].costs[across];
    bool is_left = false;
#pragma unroll
    for (int k = 0; k < PATCH; ++k) {
      float sum = sums[k];
      if (IS_COSINE<Cost> && x_frames[i].is_zero != y_frames[across * PATCH + k].is_zero)
        sum += Cosine::ONE_IS_ZERO;
      const bool is_sure = !IS_COSINE<Cost> || is_precise || !(sum < MIN_UNIT_DISTANCE);
      if (costs.at[k] == NEAR && is_sure) costs.at[k] = fmin(Cost::finish(sum), infinity<float>());
      is_left |= costs.at[k] == NEAR;
    }
    lines[i].costs[across] = costs;
    return is_left;
  }
};
