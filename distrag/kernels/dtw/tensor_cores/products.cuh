// The dot products of TILE frames of x with TILE frames of y, by a block of four warps.
//
// Each warp has a quarter of the tile in its registers. The words come through shared memory a
// group at a time, several groups ahead of their use. A product depends on its two frames alone, in
// either order.

#include "sides.cuh"

constexpr int TILE = 128, THREADS = 128;

// A tile's 16-byte chunks of one group. The chunks of a frame are permuted, so that eight frames'
// chunks of the same number lie in different banks.
struct Chunks {
  static constexpr int PER_FRAME = GROUP_WORDS / 4;
  Pack<uint32, 4> all[TILE * PER_FRAME];

  __device__ Pack<uint32, 4>* at(int frame, int chunk) {
    return all + frame * PER_FRAME + (chunk ^ frame / 2 % PER_FRAME);
  }
};

struct Stages {
  static constexpr int COUNT = 4;
  Chunks x[COUNT], y[COUNT];
};

// Starts to copy 16 bytes to shared memory.
__device__ void start_copy(void* target, const void* source) {
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(uint32(__cvta_generic_to_shared(target))),
      "l"(source));
}
__device__ void end_batch_of_copies() { asm volatile("cp.async.commit_group;"); }
template <int BATCHES_LEFT>
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(BATCHES_LEFT) : "memory");
}

// Loads four matrices of 8 chunks, of which each lane names one. It gets a word of each matrix.
__device__ Pack<uint32, 4> load_matrices(const void* chunk) {
  Pack<uint32, 4> words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "r"(uint32(__cvta_generic_to_shared(chunk)))
               : "memory");
  return words;
}

// Adds the products of 16 frames of x with 8 frames of y, over 16 halves.
__device__ void multiply_add(float (&sums)[4], const Pack<uint32, 4>& x, uint32 y0, uint32 y1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(x.at[0]), "r"(x.at[1]), "r"(x.at[2]), "r"(x.at[3]), "r"(y0), "r"(y1));
}

__device__ uint32 swapped(uint32 word) { return __byte_perm(word, 0, 0x1032); }
__device__ uint32 first_halves(uint32 a, uint32 b) { return __byte_perm(a, b, 0x5410); }

template <bool SPLIT>
struct Products {
  static constexpr int QUARTER = TILE / 2, M = QUARTER / 16, N = QUARTER / 8;
  const int lane = this_lane(), top = threadIdx.x / WARP / 2 * QUARTER,
            left = threadIdx.x / WARP % 2 * QUARTER;
  float dots[M][N][4] = {};

  // Afterwards the stages are free, and copies that were started earlier have arrived too.
  __device__ Products(const Side& x, int x_first, const Side& y, int y_first, Stages& stages) {
    const int groups = x.groups;
    const uint32* x_words = x.words + int64(x_first) * GROUP_WORDS + threadIdx.x * 4;
    const uint32* y_words = y.words + int64(y_first) * GROUP_WORDS + threadIdx.x * 4;
    const auto fetch = [&](int group) {
      if (group < groups) {
        copy(stages.x[uint32(group) % Stages::COUNT], x_words), x_words += x.count * GROUP_WORDS;
        copy(stages.y[uint32(group) % Stages::COUNT], y_words), y_words += y.count * GROUP_WORDS;
      }
      end_batch_of_copies();
    };
    for (int group = 0; group < Stages::COUNT - 1; ++group) fetch(group);
#pragma unroll 1
    for (uint32 group = 0; group < groups; ++group) {
      wait_for_copies<Stages::COUNT - 2>();
      __syncthreads();
      add(stages.x[group % Stages::COUNT], stages.y[group % Stages::COUNT],
          [&] { fetch(group + Stages::COUNT - 1); });
    }
    __syncthreads();
  }

  // Calls `take(i, j, pair)` with this thread's products for the frames j and j + 1 of y.
  template <class Take>
  __device__ void for_each(Take take) const {
#pragma unroll
    for (int m = 0; m < M; ++m)
#pragma unroll
      for (int n = 0; n < N; ++n)
#pragma unroll
        for (int half = 0; half < 2; ++half)
          take(top + 16 * m + 8 * half + lane / 4, left + 8 * n + lane % 4 * 2,
               Pack<float, 2>{{dots[m][n][2 * half], dots[m][n][2 * half + 1]}});
  }

 private:
  __device__ static void copy(Chunks& target, const uint32* words) {
    const auto own = target.at(threadIdx.x / Chunks::PER_FRAME, threadIdx.x % Chunks::PER_FRAME);
#pragma unroll
    for (int at = 0; at < TILE * Chunks::PER_FRAME; at += THREADS)
      start_copy(own + at, words + at * 4);
  }

  // Adds one group. `meanwhile` runs once the tensor cores have work.
  template <class Work>
  __device__ void add(Chunks& x, Chunks& y, Work meanwhile) {
    Pack<uint32, 4> fronts[M], backs[M], firsts[M];
#pragma unroll
    for (int m = 0; m < M; ++m) {
      fronts[m] = load_matrices(x.at(top + lane % 16, lane / 16) + 16 * m * Chunks::PER_FRAME);
      backs[m] = load_matrices(x.at(top + lane % 16, 2 + lane / 16) + 16 * m * Chunks::PER_FRAME);
#pragma unroll
      for (int i = 0; i < 4; ++i) firsts[m].at[i] = first_halves(fronts[m].at[i], backs[m].at[i]);
    }
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const auto [b] = load_matrices(y.at(left + lane % 8, lane / 8) + 8 * n * Chunks::PER_FRAME);
#pragma unroll
      for (int m = 0; m < M; ++m) {
        // Tensor cores round toward zero, which would add up. So they sum only this group.
        float sums[4] = {};
        if constexpr (SPLIT) {
          // First halves times second halves, both ways. Two second halves give too little to
          // count.
          multiply_add(sums, fronts[m], swapped(b[0]), swapped(b[1]));
          multiply_add(sums, backs[m], swapped(b[2]), swapped(b[3]));
          multiply_add(sums, firsts[m], first_halves(b[0], b[2]), first_halves(b[1], b[3]));
        } else {
          multiply_add(sums, fronts[m], b[0], b[1]);
          multiply_add(sums, backs[m], b[2], b[3]);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) dots[m][n][i] += sums[i];
      }
      if (n == 0) meanwhile();
    }
  }
};
