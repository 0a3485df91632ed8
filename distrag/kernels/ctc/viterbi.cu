// CTC forced alignment. __init__.py explains the method and the terms.

#include "../warp.cuh"

struct Window {
  int64 frame, frames, pair, pairs, token, tokens, source, target, halo, moves;
};

// A lane holds K pairs, and a word of moves has four bits for each: two for the blank, and two for
// the token. A move is the number of states by which the path has just advanced.
constexpr int K = 8;

__device__ int words_in(const Window& window) { return (window.pairs + K - 1) / K; }

// uint16 has the bits of a float16.
template <class T>
__device__ double widened(T value) {
  if constexpr (sizeof(T) == 2) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
    return wide;
  } else {
    return value;
  }
}

// A block takes one window. All its lanes are at the same frame, since a cell needs only the frame
// before. `moves` may be null.
template <class T>
__global__ void __launch_bounds__(256)
    advance(const T* __restrict__ log_probs, int64 classes, const int* __restrict__ tokens,
            int blank, const int64* __restrict__ windows, int64 count, double* cells,
            uint8* __restrict__ moves) {
  const double NONE = __longlong_as_double(0xfff0000000000000);
  __shared__ double last_of_warp[2][8];
  const int first = threadIdx.x * K, warp = threadIdx.x / WARP;
  for (int64 number = blockIdx.x; number < count; number += gridDim.x) {
    const Window window = reinterpret_cast<const Window*>(windows)[number];
    const int frames = window.frames, words = words_in(window);
    const T* frame = log_probs + window.frame * classes;
    uint32* word = reinterpret_cast<uint32*>(moves + window.moves) + threadIdx.x;
    const bool writes_moves = moves && threadIdx.x < words;

    double blanks[K], owns[K];
    int labels[K];
    bool may_skip[K];
    T next[K], next_blank;
#pragma unroll
    for (int k = 0; k < K; ++k) {
      const int pair = first + k;
      const bool has_token = pair < window.tokens;
      labels[k] = has_token ? tokens[window.token + pair] : blank;
      may_skip[k] = has_token && pair > 0 && labels[k] != tokens[window.token + pair - 1];
      blanks[k] = pair < window.pairs ? cells[2 * (window.source + pair)] : NONE;
      owns[k] = pair < window.pairs ? cells[2 * (window.source + pair) + 1] : NONE;
    }
    const auto fetch = [&] {
      next_blank = frame[blank];
#pragma unroll
      for (int k = 0; k < K; ++k) next[k] = frame[labels[k]];
      frame += classes;
    };
    if (frames) fetch();

    for (int t = 0; t < frames; ++t, word += words) {
      double emissions[K];
#pragma unroll
      for (int k = 0; k < K; ++k) emissions[k] = widened(next[k]);
      const double blank_emission = widened(next_blank);
      if (t + 1 < frames) fetch();  // a frame early, since it comes from DRAM

      double before = __shfl_up_sync(ALL_LANES, owns[K - 1], 1);
      if (this_lane() == WARP - 1) last_of_warp[t % 2][warp] = owns[K - 1];
      __syncthreads();
      if (this_lane() == 0) before = warp ? last_of_warp[t % 2][warp - 1] : NONE;

      uint32 codes = 0;
#pragma unroll
      for (int k = 0; k < K; ++k) {
        const double own = owns[k], gap = blanks[k];
        const bool leaves_token = before > gap, leaves_blank = gap > own;
        const double nearby = leaves_blank ? gap : own;
        const bool skips = may_skip[k] && before > nearby;
        blanks[k] = (leaves_token ? before : gap) + blank_emission;
        owns[k] = (skips ? before : nearby) + emissions[k];
        codes |= (leaves_token + (skips ? 8u : leaves_blank ? 4u : 0u)) << 4 * k;
        before = own;
      }
      if (writes_moves) *word = codes;
    }

#pragma unroll
    for (int k = 0; k < K; ++k) {
      if (first + k < window.halo || first + k >= window.pairs) continue;
      cells[2 * (window.target + first + k)] = blanks[k];
      cells[2 * (window.target + first + k) + 1] = owns[k];
    }
    __syncthreads();
  }
}

// A thread follows one window's moves from its entry in `ends`, and leaves there the state before.
template <class State>
__global__ void trace_back(const int64* __restrict__ windows, int64 count,
                           const uint8* __restrict__ moves, int64* __restrict__ ends,
                           State* __restrict__ states) {
  for (int64 number = first_thread(); number < count; number += all_threads()) {
    const Window window = reinterpret_cast<const Window*>(windows)[number];
    const auto* const words = reinterpret_cast<const uint32*>(moves + window.moves);
    int state = ends[number] - 2 * window.pair;
    for (int64 t = window.frames - 1; t >= 0; --t) {
      states[window.frame + t] = 2 * window.pair + state;
      state -= words[t * words_in(window) + state / (2 * K)] >> 2 * (state % (2 * K)) & 3;
    }
    ends[number] = 2 * window.pair + state;
  }
}
