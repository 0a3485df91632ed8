// The dot products of TILE frames of x with TILE frames of y, by a block of four warps on Hopper.
//
// The planes come through shared memory a group at a time, two groups ahead of their use. A product
// depends on its two frames alone, in either order.

#include "sides.cuh"

constexpr int TILE = 128, THREADS = 128;

// Starts to copy 16 bytes to shared memory.
__device__ void start_copy(void* target, const void* source) {
  const uint32 address = __cvta_generic_to_shared(target);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(source));
}
__device__ void end_batch_of_copies() { asm volatile("cp.async.commit_group;"); }

// Waits for all of the block's batches but the latest, and shows them to the tensor cores.
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group 1; fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
}

// Two planes in shared memory, as the tensor cores take them. `distance` is counted in planes.
__device__ uint64 describe(const Halves* first, int distance) {
  const uint32 start = uint32(__cvta_generic_to_shared(first)) / 16 % (1 << 14);
  return (start | distance * TILE << 16) | uint64(8) << 32;
}

// A thread's share of the products of 64 frames of x with TILE frames of y.
using Sums = float[TILE / 2];

#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define ALL_SUMS SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48)

__device__ void begin_products(Sums& sums) { asm volatile("wgmma.fence.sync.aligned;" : ALL_SUMS); }

// Starts to multiply two planes of x with two of y. The products replace `sums`, or add to them.
__device__ void start_products(Sums& sums, uint64 x, uint64 y, bool adds) {
  asm volatile(
      "{ .reg .pred adds; setp.ne.b32 adds, %66, 0;"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, "
      "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, "
      "%38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, "
      "%56, %57, %58, %59, %60, %61, %62, %63}, %64, %65, adds, 1, 1, 0, 0; }"
      : ALL_SUMS
      : "l"(x), "l"(y), "r"(int(adds)));
}
__device__ void end_products() { asm volatile("wgmma.commit_group.sync.aligned;"); }
__device__ void wait_for_products(Sums& sums) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : ALL_SUMS::"memory");
}

// One group of a tile. For y the low planes come first, so that they face the high planes of x.
struct Stage {
  Halves x[2 * HIGH_PLANES][TILE], y[2 * HIGH_PLANES][TILE];
};
using Stages = Stage[3];

template <bool SPLIT>
struct Products {
  static constexpr int BANDS = 2, BAND = TILE / BANDS;
  Sums dots[BANDS] = {};

  // Afterwards the stages are free, and copies that were started earlier have arrived too.
  __device__ Products(const Side& x, int x_first, const Side& y, int y_first, Stages& stages) {
    const Halves* x_halves = x.planes + x_first + threadIdx.x;
    const Halves* y_halves = y.planes + y_first + threadIdx.x;
    const auto fetch = [&](int group, Stage& stage) {
      if (group < x.groups()) {
#pragma unroll
        for (int plane = 0; plane < GROUP_PLANES<SPLIT>; ++plane) {
          start_copy(&stage.x[plane][threadIdx.x], x_halves), x_halves += x.room;
          start_copy(&stage.y[plane ^ HIGH_PLANES][threadIdx.x], y_halves), y_halves += y.room;
        }
      }
      end_batch_of_copies();
    };
    fetch(0, stages[0]), fetch(1, stages[1]);
    Sums sums = {};
#pragma unroll 1
    for (int group = 0, now = 0, free = 2; group < x.groups(); ++group) {
      wait_for_copies();
#pragma unroll
      for (int band = 0; band < BANDS; ++band) {
        start_group(sums, stages[now], band * BAND);
        if (band == 0) fetch(group + 2, stages[free]);
        wait_for_products(sums);
        // Tensor cores round toward zero, which would add up. So they sum only one group.
#pragma unroll
        for (int i = 0; i < TILE / 2; ++i) dots[band][i] += sums[i];
      }
      free = now, now = now == 2 ? 0 : now + 1;
    }
    __syncthreads();
  }

  // Calls `take(i, j, pair)` with this thread's products for the frames j and j + 1 of y.
  template <class Take>
  __device__ void for_each(Take take) const {
    const int top = threadIdx.x / WARP * 16 + this_lane() / 4, left = this_lane() % 4 * 2;
#pragma unroll
    for (int band = 0; band < BANDS; ++band)
#pragma unroll
      for (int i = 0; i < TILE / 2; i += 2)
        take(top + band * BAND + i / 2 % 2 * 8, left + i / 4 * 8,
             Pack<float, 2>{{dots[band][i], dots[band][i + 1]}});
  }

 private:
  __device__ static void start_group(Sums& sums, const Stage& stage, int top) {
    begin_products(sums);
    // High times low parts, both ways in one instruction. Two low parts give too little to count.
#pragma unroll
    for (int plane = 0; SPLIT && plane < HIGH_PLANES; ++plane)
      start_products(sums, describe(stage.x[plane] + top, HIGH_PLANES),
                     describe(stage.y[plane], HIGH_PLANES), plane);
#pragma unroll
    for (int plane = 0; plane < HIGH_PLANES; plane += 2)
      start_products(sums, describe(stage.x[plane] + top, 1),
                     describe(stage.y[HIGH_PLANES + plane], 1), SPLIT || plane);
    end_products();
  }
};
