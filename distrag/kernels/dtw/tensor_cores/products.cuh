// The dot products of HEIGHT frames of x with WIDTH frames of y, by one block on Hopper.
//
// The planes come through shared memory a group at a time, ahead of their use. The size of a tile
// is set by the L2 cache, which could not feed a smaller one. A product depends on its two frames
// alone, in either order.

#include "../recurrence.cuh"
#include "hopper.cuh"
#include "sides.cuh"

constexpr int HEIGHT = 256, WIDTH = 128, THREADS = 256;

// The frames of one side of a tile.
struct Span {
  int first, count;
};

// One group of a tile. For y the low planes come first, so that they face the high planes of x.
struct Stage {
  Halves x[2 * HIGH_PLANES][HEIGHT], y[2 * HIGH_PLANES][WIDTH];
};
constexpr uint32 STAGES = 4;

// Stages are used in turn, from one tile to the next. Each use is a phase of its `Arrival`.
struct Pipeline {
  Stage* stages;
  Arrival* arrivals;
  uint32 used;

  __device__ Stage& stage(int group) const { return stages[(used + group) % STAGES]; }
  __device__ Arrival& arrival(int group) const { return arrivals[(used + group) % STAGES]; }
  __device__ void wait(int group) const { arrival(group).wait((used + group) / STAGES); }
};

// Each of the two warpgroups has two bands of 64 frames of x. While one warpgroup adds up a band's
// products, the tensor cores work for the other.
template <bool SPLIT>
struct Products {
  static constexpr int BAND = 64;
  Sums dots[2] = {};

  // Afterwards the stages are free.
  __device__ Products(const Side& x, Span rows, const Side& y, Span columns, Pipeline pipeline) {
    // The shuffle tells the compiler that all lanes have the same value.
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), groups = x.groups();
    const auto fetch = [&](int group) {  // Each warp sends one plane.
      if (group >= groups || warp >= GROUP_PLANES<SPLIT> || this_lane()) return;
      const int64 plane = group * GROUP_PLANES<SPLIT> + warp;
      Stage& stage = pipeline.stage(group);
      Arrival& arrival = pipeline.arrival(group);
      arrival.start_copy(stage.x[warp], x.planes + plane * x.room + rows.first, rows.count);
      arrival.start_copy(stage.y[warp ^ HIGH_PLANES], y.planes + plane * y.room + columns.first,
                         columns.count);
      arrival.arrive();
    };
#pragma unroll 1
    for (int group = 0; group < STAGES - 1; ++group) fetch(group);

    const int top = warp * WARP / WARPGROUP * BAND;
    const auto multiply = [&](auto is_tall) {
      Sums sums = {};
#pragma unroll 1
      for (int group = 0; group < groups; ++group) {
        pipeline.wait(group);
        start_group(sums, pipeline.stage(group), top);
        if constexpr (decltype(is_tall)::value) {
          add_to(dots[0], sums);
          start_group(sums, pipeline.stage(group), top + HEIGHT / 2);
        }
        // The block meets while the tensor cores are busy. All are done with the group before.
        __syncthreads();
        fetch(group + STAGES - 1);
        add_to(dots[decltype(is_tall)::value], sums);
      }
    };
    rows.count > HEIGHT / 2 ? multiply(Flag<true>{}) : multiply(Flag<false>{});
    __syncthreads();
  }

  // Calls `take(i, j, pair)` with this thread's products for the frames j and j + 1 of y.
  template <class Take>
  __device__ void for_each(Take take) const {
    const int top = threadIdx.x / WARP * 16 + this_lane() / 4, left = this_lane() % 4 * 2;
#pragma unroll
    for (int band = 0; band < 2; ++band)
#pragma unroll
      for (int i = 0; i < WIDTH / 2; i += 2)
        take(top + band * HEIGHT / 2 + i / 2 % 2 * 8, left + i / 4 * 8,
             Pack<float, 2>{{dots[band][i], dots[band][i + 1]}});
  }

 private:
  __device__ static void start_group(Sums& sums, const Stage& stage, int top) {
    const uint32 origin = shared_address(&stage) / 16 % (1 << 14);
    const uint32 x = origin + top, y = origin + sizeof(stage.x) / 16;
    begin_products(sums);
    // High times low parts, both ways in one instruction. Two low parts give too little to count.
#pragma unroll
    for (int plane = 0; SPLIT && plane < HIGH_PLANES; ++plane)
      start_products(sums, operand(x + plane * HEIGHT, HIGH_PLANES * HEIGHT),
                     operand(y + plane * WIDTH, HIGH_PLANES * WIDTH), plane);
#pragma unroll
    for (int plane = 0; plane < HIGH_PLANES; plane += 2)
      start_products(sums, operand(x + plane * HEIGHT, HEIGHT),
                     operand(y + (HIGH_PLANES + plane) * WIDTH, WIDTH), SPLIT || plane);
    end_products();
  }

  // Tensor cores round toward zero, which would add up. So they sum only one group.
  __device__ static void add_to(Sums& dots, Sums& sums) {
    wait_for_products(sums);
#pragma unroll
    for (int i = 0; i < WIDTH / 2; ++i) dots[i] += sums[i];
  }
};
