// The two steps that are like matrix products: from frames to local costs, and from an alignment to
// gradients. A block takes a *tile* of 64 x 64 cells, with 16 threads across it.

#include "pair.cuh"

constexpr int TILE = 64, THREADS = 256, SIDE = 16, OWN = TILE / SIDE;

// Calls `visit(row, column, place)` for each cell of a tile, with the place -1 outside the window.
// Neighbouring threads get neighbours on an anti-diagonal, which are next to each other in memory.
template <int BLOCK, class Visit>
__device__ void along_anti_diagonals(const Pair& pair, int top, int left, Visit visit) {
  constexpr int STRIDE = BLOCK / TILE;
  const int row = threadIdx.x % TILE, i = top + row,
            first = (threadIdx.x / TILE - row) & (TILE - 1);
  const int low = pair.first_column(i), high = i < pair.n ? pair.stop_column(i) : 0;
  const int low_line = (i + low) % pair.band;
#pragma unroll
  for (int turn = 0; turn < TILE / STRIDE; ++turn) {
    const int column = (first + turn * STRIDE) % TILE, j = left + column, line = low_line + j - low;
    const int64 place = pair.place(line < pair.band ? line : line - pair.band, i);
    visit(row, column, low <= j && j < high ? place : -1);
  }
}

// `y_tiles` is the most tiles in one row of tiles that the window meets. A block has half the usual
// threads, so that each load from shared memory feeds more cells.
template <class T>
__global__ void __launch_bounds__(THREADS / 2)
    local_costs(const T* __restrict__ x, int x_frames, const T* __restrict__ y, int y_frames,
                int channels, const int64* __restrict__ lengths, int64 pairs, Problem problem,
                int64 y_tiles, T* __restrict__ costs) {
  constexpr int DEPTH = 16, PITCH = TILE + 4, ROWS = 2 * OWN;
  __shared__ Pack<T, OWN> memory[TILE * TILE / OWN];
  T* const tile = memory->at;
  T *const xs = tile, *const ys = tile + DEPTH * PITCH;  // [channel][frame], until the costs come
  const int across = threadIdx.x % SIDE, down = threadIdx.x / SIDE;
  const int64 x_tiles = (x_frames + TILE - 1) / TILE;

  for (int64 item = blockIdx.x; item < pairs * x_tiles * y_tiles; item += gridDim.x) {
    const int64 number = item / (x_tiles * y_tiles);
    const Pair pair(problem, lengths, number, x_frames, y_frames);
    const int top = item / y_tiles % x_tiles * TILE;
    const int left = (pair.first_column(top) / TILE + item % y_tiles) * TILE;
    if (!pair.meets(top, left, TILE)) continue;

    const T* const x_tile = x + (number * x_frames + top + down) * channels + across;
    const T* const y_tile = y + (number * y_frames + left + down) * channels + across;
    T sums[ROWS][OWN] = {};
    for (int first = 0; first < channels; first += DEPTH) {
      __syncthreads();
#pragma unroll
      for (int ahead = 0; ahead < TILE; ahead += TILE / ROWS) {
        const int frame = down + ahead, at = ahead * channels + first;
        const bool is_real = first + across < channels;
        xs[across * PITCH + frame] = is_real && top + frame < pair.n ? x_tile[at] : T(0);
        ys[across * PITCH + frame] = is_real && left + frame < pair.m ? y_tile[at] : T(0);
      }
      __syncthreads();
#pragma unroll 4
      for (int channel = 0; channel < min(channels - first, DEPTH); ++channel) {
        const auto a = reinterpret_cast<const Pack<T, ROWS>*>(xs + channel * PITCH)[down];
        const auto b = reinterpret_cast<const Pack<T, OWN>*>(ys + channel * PITCH)[across];
#pragma unroll
        for (int r = 0; r < ROWS; ++r)
#pragma unroll
          for (int c = 0; c < OWN; ++c)
            sums[r][c] = fma(a.at[r] - b.at[c], a.at[r] - b.at[c], sums[r][c]);
      }
    }

    __syncthreads();
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
#pragma unroll
      for (int c = 0; c < OWN; ++c) tile[(down * ROWS + r) * TILE + across * OWN + c] = sums[r][c];
    __syncthreads();
    along_anti_diagonals<THREADS / 2>(pair, top, left, [&](int row, int column, int64 place) {
      if (place >= 0) costs[place] = tile[row * TILE + column];
    });
  }
}

// The gradient by x or, with OF_Y, by y: twice the sum of E (own frame - other frame). A block
// takes 64 own frames and WIDTH channels, and goes along the other sequence. Most tiles of an
// alignment are all zeros, and are skipped.
template <class T, bool OF_Y, int WIDTH>
__global__ void __launch_bounds__(THREADS)
    gradients(const T* __restrict__ x, int x_frames, const T* __restrict__ y, int y_frames,
              int channels, const int64* __restrict__ lengths, int64 pairs, Problem problem,
              const T* __restrict__ alignment, const int* __restrict__ extents,
              T* __restrict__ out) {
  constexpr int SPAN = WIDTH / SIDE, DEPTH = 16, PITCH = TILE + 4;
  __shared__ Pack<T, OWN> weights[TILE][PITCH / OWN];  // [other frame][own frame]
  __shared__ T others[DEPTH][WIDTH];
  const int across = threadIdx.x % SIDE, down = threadIdx.x / SIDE;
  const int own_frames = OF_Y ? y_frames : x_frames, other_frames = OF_Y ? x_frames : y_frames;
  const int64 tiles = (own_frames + TILE - 1) / TILE, slices = (channels + WIDTH - 1) / WIDTH;

  for (int64 item = blockIdx.x; item < pairs * tiles * slices; item += gridDim.x) {
    const int64 number = item / (tiles * slices);
    const int start = item / slices % tiles * TILE, first_channel = item % slices * WIDTH + across;
    const Pair pair(problem, lengths, number, x_frames, y_frames);
    const int own_length = OF_Y ? pair.m : pair.n, other_length = OF_Y ? pair.n : pair.m;
    const T* const own = (OF_Y ? y : x) + number * own_frames * channels;
    const T* const other = (OF_Y ? x : y) + number * other_frames * channels;
    const auto value_in = [&](const T* frames, int length, int frame, int s) {
      const int channel = first_channel + s * SIDE;
      return frame < length && channel < channels ? frames[int64(frame) * channels + channel]
                                                  : T(0);
    };

    T frames[OWN][SPAN], sums[OWN][SPAN] = {};
#pragma unroll
    for (int r = 0; r < OWN; ++r)
#pragma unroll
      for (int s = 0; s < SPAN; ++s)
        frames[r][s] = value_in(own, own_length, start + down * OWN + r, s);

    const int earliest = max(start - (OF_Y ? pair.above : pair.below), 0) / TILE * TILE;
    const int stop = min(start + TILE + (OF_Y ? pair.below : pair.above), other_length);
    for (int first = earliest; first < stop; first += TILE) {
      const int top = OF_Y ? first : start, left = OF_Y ? start : first;
      if (!pair.meets(top, left, TILE)) continue;
      const int i = top + threadIdx.x % TILE;
      const Extent extent =
          i < pair.n ? reinterpret_cast<const Extent*>(extents)[number * x_frames + i] : Extent{};
      if (!__syncthreads_or(extent.first < left + TILE && left < extent.stop)) continue;
      along_anti_diagonals<THREADS>(pair, top, left, [&](int row, int column, int64 place) {
        const int mine = OF_Y ? column : row;
        const T weight = place >= 0 ? alignment[place] : T(0);
        weights[OF_Y ? row : column][mine / OWN].at[mine % OWN] = weight;
      });

      for (int part = 0; part < TILE; part += DEPTH) {
        __syncthreads();
#pragma unroll
        for (int s = 0; s < SPAN; ++s)
          others[down][across + s * SIDE] = value_in(other, other_length, first + part + down, s);
        __syncthreads();
#pragma unroll 4
        for (int frame = 0; frame < DEPTH; ++frame) {
          const Pack<T, OWN> weight = weights[part + frame][down];
#pragma unroll
          for (int s = 0; s < SPAN; ++s)
#pragma unroll
            for (int r = 0; r < OWN; ++r)
              sums[r][s] =
                  fma(weight.at[r], frames[r][s] - others[frame][across + s * SIDE], sums[r][s]);
        }
      }
    }

#pragma unroll
    for (int r = 0; r < OWN; ++r)
#pragma unroll
      for (int s = 0; s < SPAN; ++s) {
        const int frame = start + down * OWN + r, channel = first_channel + s * SIDE;
        if (frame < own_frames && channel < channels)
          out[(number * own_frames + frame) * channels + channel] =
              frame < own_length ? 2 * sums[r][s] : T(0);
      }
  }
}
