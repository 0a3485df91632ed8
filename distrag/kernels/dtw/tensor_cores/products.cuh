// The dot products of HEIGHT frames of x with WIDTH frames of y, by one block.
//
// The halves come through shared memory a group at a time, ahead of their use. The size of a tile
// is set by the L2 cache, which could not feed a smaller one. A product depends on its two frames
// alone, in either order.

#include "../recurrence.cuh"
#include "hopper.cuh"
#include "sides.cuh"

constexpr int HEIGHT = 256, WIDTH = 128, THREADS = 2 * WARPGROUP, STAGES = 4;

// The frames of one side of a tile. The first is the first of a bundle.
struct Span {
  const Side& side;
  int first, count;
};

// One group of a tile.
struct Stage {
  Halves x[HEIGHT * GROUP_PLANES<true>], y[WIDTH * GROUP_PLANES<true>];
};

// Brings a tile's groups to the stages. These are used in turn, from one tile to the next, and each
// use is a phase of the stage's `Arrival`.
template <bool SPLIT>
struct Pipeline {
  Stage* stages;
  Arrival* arrivals;
  uint32 earlier_groups;
  Span rows, columns;

  __device__ Stage& stage(int group) const { return stages[(earlier_groups + group) % STAGES]; }
  __device__ Arrival& arrival(int group) const {
    return arrivals[(earlier_groups + group) % STAGES];
  }
  __device__ void wait(int group) const { arrival(group).wait((earlier_groups + group) / STAGES); }

  // One thread calls this, once the group's stage is free.
  __device__ void fetch(int group) const {
    if (group >= rows.side.groups()) return;
    const auto copy = [&](Halves* target, const Span& span) {
      const int bundles = (span.count + BUNDLE - 1) / BUNDLE;
      arrival(group).start_copy(target, span.side.bundle<SPLIT>(group, span.first),
                                bundles * BUNDLE * GROUP_PLANES<SPLIT>);
    };
    copy(stage(group).x, rows), copy(stage(group).y, columns);
    arrival(group).arrive();
  }
};

// Each of the two warpgroups has two bands of 64 frames of x. While one warpgroup adds up a band's
// products, the tensor cores work for the other.
template <bool SPLIT>
struct Products {
  static constexpr int BAND = 64, PAIRS = WIDTH / 8;
  Sums dots[2] = {};

  // All but one of the stages must have been fetched. Afterwards all are free.
  __device__ explicit Products(const Pipeline<SPLIT>& pipeline) {
    // The shuffle tells the compiler that all lanes have the same value.
    const int top = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP * BAND, 0);
    const auto multiply = [&](auto is_tall) {
      Sums sums = {};
#pragma unroll 1
      for (int group = 0; group < pipeline.rows.side.groups(); ++group) {
        pipeline.wait(group);
        start_group(sums, pipeline.stage(group), top);
        if constexpr (decltype(is_tall)::value) {
          add_to(dots[0], sums);
          start_group(sums, pipeline.stage(group), top + HEIGHT / 2);
        }
        // The block meets while the tensor cores are busy. All are done with the group before.
        __syncthreads();
        if (threadIdx.x == 0) pipeline.fetch(group + STAGES - 1);
        add_to(dots[decltype(is_tall)::value], sums);
      }
    };
    pipeline.rows.count > HEIGHT / 2 ? multiply(Flag<true>{}) : multiply(Flag<false>{});
    __syncthreads();
  }

  // In each band, a thread has the products of two frames of x with PAIRS pairs of frames of y.
  __device__ static int row(int band, int r) {
    return band * (HEIGHT / 2) + threadIdx.x / WARP * 16 + r * 8 + this_lane() / 4;
  }
  __device__ static int column(int pair) { return pair * 8 + this_lane() % 4 * 2; }
  __device__ float at(int r, int pair, int k) const { return dots[0][4 * pair + 2 * r + k]; }
  __device__ void next_band() { memcpy(dots[0], dots[1], sizeof(Sums)); }

 private:
  __device__ static void start_group(Sums& sums, const Stage& stage, int top) {
    constexpr int PLANES = GROUP_PLANES<SPLIT>, Y_HIGH = PLANES - HIGH_PLANES;
    const uint32 origin = shared_address(&stage) / 16 % (1 << 14);
    const auto planes = [](uint32 start, int first, int distance) {
      return operand(start + first * BUNDLE, distance * BUNDLE, PLANES * BUNDLE);
    };
    const uint32 x = origin + top * PLANES, y = origin + sizeof(stage.x) / 16;
    begin_products(sums);
    // High times low parts, both ways in one instruction. Two low parts give too little to count.
#pragma unroll
    for (int p = 0; SPLIT && p < HIGH_PLANES; ++p)
      start_products(sums, planes(x, p, HIGH_PLANES), planes(y, p, HIGH_PLANES), p);
#pragma unroll
    for (int p = 0; p < HIGH_PLANES; p += 2)
      start_products(sums, planes(x, p, 1), planes(y, Y_HIGH + p, 1), SPLIT || p);
    end_products();
  }

  // Tensor cores round toward zero, which would add up. So they sum only one group.
  __device__ static void add_to(Sums& dots, Sums& sums) {
    wait_for_products(sums);
#pragma unroll
    for (int i = 0; i < WIDTH / 2; ++i) dots[i] += sums[i];
  }
};
