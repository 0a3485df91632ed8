// The DTW recurrence, with the table in registers. tapes.py draws the layout.
//
// A lane holds K frames of one row and the K table cells under them. The other side streams past,
// R frames a step. Each lane runs one step behind its left neighbour and takes that neighbour's
// last cells by shuffle. A row longer than its track goes on in the next strip, through a column in
// global memory.
//
// Streamed rows follow one another without draining the pipeline. The NaN frames between them make
// every cell NaN, which the minimum treats as "no path", and the 0 in the border beside them is the
// corner from which the next table starts.
//
// Blocks take (held run, streamed run) items from a counter. Their warps share the held strip,
// which thus stays in L1, and each follows its own track of the stream.
//
// A pair with an empty row, a NaN or an infinity gets a meaningless value, and harms no other pair.

#include "costs.cuh"
#include "tapes.cuh"

// The least of three values that are NaN or not negative. NaN loses.
template <class T>
__device__ T least(T a, T b, T c) {
  if constexpr (sizeof(T) == 8) {
    using Bits = unsigned long long;
    const auto bits = [](T value) { return Bits(__double_as_longlong(value)); };
    return __longlong_as_double(min(min(bits(a), bits(b)), bits(c)));
  } else {
#if __CUDA_ARCH__ >= 900
    // Such floats order as their bits do, and Hopper has a three-way integer minimum.
    return __uint_as_float(min(min(__float_as_uint(a), __float_as_uint(b)), __float_as_uint(c)));
#else
    return fminf(fminf(a, b), c);
#endif
  }
}

// cells[index] by a tree of selects: a run-time subscript would move the array out of registers.
template <int BIT, int FIRST = 0, class T, int K>
__device__ T pick(const T (&cells)[K], int index) {
  if constexpr (BIT == 0) {
    return cells[FIRST];
  } else if constexpr (FIRST + BIT >= K) {
    return pick<BIT / 2, FIRST>(cells, index);
  } else {
    const T low = pick<BIT / 2, FIRST>(cells, index);
    const T high = pick<BIT / 2, FIRST + BIT>(cells, index);
    return index & BIT ? high : low;
  }
}

template <class T, int K>
__device__ void load_channel(const T* source, T (&frames)[K]) {
#pragma unroll
  for (int k = 0; k < K; k += WIDE<T>) {
    const auto pack = *reinterpret_cast<const Pack<T, WIDE<T>>*>(source + k * WARP);
#pragma unroll
    for (int i = 0; i < WIDE<T>; ++i) frames[k + i] = pack.at[i];
  }
}

// The R x K local costs of one step. One channel stays in registers for the whole strip.
template <class T, class Cost, int K, int R, bool ONE_CHANNEL>
struct Costs {
  T held[K];
  Pack<T, R> streamed;

  __device__ Costs(const T* strip, int) { load_channel(strip, held); }
  __device__ void load(const Pack<T, R>* step) { streamed = *step; }
  __device__ T extend(T path, int r, int k) const {
    if constexpr (Cost::is_sum) return Cost::add(path, held[k], streamed.at[r]);
    return path + Cost::finish(Cost::add(T(0), held[k], streamed.at[r]));
  }
};

// Several channels are summed as in a matrix product: K + R loads feed 2 K R instructions.
template <class T, class Cost, int K, int R>
struct Costs<T, Cost, K, R, false> {
  const T* strip;
  int channels;
  T sums[R][K];

  __device__ Costs(const T* strip, int channels) : strip(strip), channels(channels) {}
  __device__ void load(const Pack<T, R>* step) {
    add_channel<true>(step, 0);
#pragma unroll 4
    for (int channel = 1; channel < channels; ++channel) add_channel<false>(step, channel);
  }
  template <bool FIRST>
  __device__ void add_channel(const Pack<T, R>* step, int channel) {
    T held[K];
    load_channel(strip + int64(channel) * K * WARP, held);
    const Pack<T, R> streamed = step[channel];
#pragma unroll
    for (int r = 0; r < R; ++r)
#pragma unroll
      for (int k = 0; k < K; ++k)
        sums[r][k] = Cost::add(FIRST ? T(0) : sums[r][k], held[k], streamed.at[r]);
  }
  __device__ T extend(T path, int r, int k) const { return path + Cost::finish(sums[r][k]); }
};

// The widened band of one pair, as one lane sees it.
struct Band {
  unsigned origin, span;

  // `shift` is j - i for the lane's first cell in iteration 0, where i and j count frames of the
  // streamed and the held row. Unsigned arithmetic turns the two-sided test into one comparison.
  __device__ static Band of(int held_length, int streamed_length, int radius, unsigned shift) {
    const unsigned below = radius + max(0, streamed_length - held_length);
    const unsigned above = radius + max(0, held_length - streamed_length);
    return {shift + below, below + above};
  }
  __device__ bool allows(unsigned streamed_frame, int k) const {
    return origin + k - streamed_frame <= span;
  }
};

// With `paired`, held row i meets streamed rank i only, and there is one streamed run.
template <class T, class Cost, int K, int R, bool ONE_CHANNEL, bool WINDOWED>
__global__ void __launch_bounds__(256, 2)
    sweep(const T* __restrict__ held, const int* __restrict__ slots,
          const int* __restrict__ run_strips, int held_runs, int held_tracks,
          const T* __restrict__ stream, const T* border, int steps,
          const int* __restrict__ rank_splits, const int* __restrict__ run_ranks, int stream_runs,
          const int* __restrict__ stream_rows, const int64* __restrict__ stream_splits,
          const int* __restrict__ stream_radii, int channels, bool paired, T* columns,
          int64 column_steps, int* next_item, T* __restrict__ out, int64 held_stride,
          int64 stream_stride) {
  using Step = Pack<T, R>;
  if (ONE_CHANNEL) channels = 1;
  const int lane = threadIdx.x % WARP, track = threadIdx.x / WARP, tracks = blockDim.x / WARP;
  const int width = WARP / held_tracks, lag = lane % width;
  // [iteration][held track]. A track's first lane reads ahead of where its last lane writes.
  Step* const column = reinterpret_cast<Step*>(columns) +
                       (int64(blockIdx.x) * tracks + track) * column_steps * held_tracks +
                       lane / width;

  __shared__ int item;
  while (true) {
    __syncthreads();
    if (threadIdx.x == 0) item = atomicAdd(next_item, 1);
    __syncthreads();
    const int held_run = item / stream_runs, stream_run = item % stream_runs;
    if (held_run >= held_runs) return;

    const int last_strip = run_strips[held_run + 1] - 1;
    for (int strip = run_strips[held_run]; strip <= last_strip; ++strip) {
      const Slot slot = reinterpret_cast<const Slot*>(slots)[int64(strip) * WARP + lane];
      const int last_cell = slot.length - 1 - slot.first_frame;
      const bool starts_row = slot.first_frame == 0, ends_row = 0 <= last_cell && last_cell < K;
      const bool reads_edge = starts_row || lag == 0;
      const bool writes_column = lag == width - 1 && strip < last_strip;

      int rank = paired ? max(slot.row, 0) : run_ranks[stream_run];
      const int stop_rank = paired ? rank + 1 : run_ranks[stream_run + 1];
      int iterations = rank_splits[stop_rank] - rank_splits[rank] + width - 1;
      if (paired)
        for (int distance = 1; distance < WARP; distance *= 2)
          iterations = max(iterations, __shfl_xor_sync(ALL_LANES, iterations, distance));

      const int first_step = rank_splits[rank] - lag;
      const int64 position = int64(track) * steps + first_step;
      const Step* step = reinterpret_cast<const Step*>(stream) + position * channels;
      const Step* edge = starts_row ? reinterpret_cast<const Step*>(border) + position
                                    : column + (width - 1) * held_tracks;
      const int edge_stride = starts_row ? 1 : held_tracks;
      Step* column_end = column;

      // Only the lanes that have something to do at the end of a streamed row look out for it.
      int row = -1, row_end = -1;
      Band band = {0, 0};
      const auto enter_rank = [&] {
        row = stream_rows[int64(rank) * tracks + track];
        row_end = rank_splits[rank + 1] - 1 - first_step;
        if (WINDOWED && row >= 0) {
          const int length = stream_splits[row + 1] - stream_splits[row];
          band = Band::of(slot.length, length, max(slot.radius, stream_radii[row]),
                          unsigned(row_end + 1) * R - length + slot.first_frame);
        }
      };
      if (WINDOWED || ends_row) enter_rank();

      Costs<T, Cost, K, R, ONE_CHANNEL> costs(
          held + int64(strip) * channels * K * WARP + lane * WIDE<T>, channels);
      T cells[K], corner = infinity<T>();
      Step right;
#pragma unroll
      for (int k = 0; k < K; ++k) cells[k] = infinity<T>();
#pragma unroll
      for (int r = 0; r < R; ++r) right.at[r] = infinity<T>();

      // Two steps at a time gain 4% with the widest slots, and lose with narrower ones.
#pragma unroll(K == 32 && !WINDOWED ? 2 : 1)
      for (int iteration = 0; iteration < iterations; ++iteration) {
        Step left;
#pragma unroll
        for (int r = 0; r < R; ++r) left.at[r] = __shfl_up_sync(ALL_LANES, right.at[r], 1);
        if (reads_edge) left = *edge;
        costs.load(step);

#pragma unroll
        for (int r = 0; r < R; ++r) {
          T diagonal = corner, cell = corner = left.at[r];
#pragma unroll
          for (int k = 0; k < K; ++k) {
            cell = costs.extend(least(diagonal, cells[k], cell), r, k);
            if (WINDOWED && !band.allows(unsigned(iteration) * R + r, k)) cell = infinity<T>();
            diagonal = cells[k];
            cells[k] = cell;
          }
          right.at[r] = cell;
        }
        if (writes_column) *column_end = right;

        if (iteration == row_end) {
          if (ends_row && row >= 0)
            out[slot.row * held_stride + row * stream_stride] = pick<32>(cells, last_cell);
          if (++rank < stop_rank) enter_rank();
        }
        step += channels, edge += edge_stride, column_end += held_tracks;
      }
      __syncwarp();  // the next strip reads the column that this one wrote
    }
  }
}
