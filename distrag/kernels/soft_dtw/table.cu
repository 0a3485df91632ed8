// The forward and the backward pass over a pair's table. A block takes one pair, a *strip* of rows
// at a time. A thread has one row, and all go along the anti-diagonals together.

#include "pair.cuh"

constexpr int MAX_THREADS = 512;
constexpr int BATCH = 8;  // anti-diagonals whose loads are in flight together

// Passes a value from each row to the next, or to the one before. From strip to strip, it goes
// through `edge`, which has an entry for each column.
struct Relay {
  double (*values)[MAX_THREADS + 2];
  double* edge;

  // In step b of a batch, thread b has what is `entering` the strip, beside its first or last row.
  template <int DIRECTION>
  __device__ double pass(int b, double own, double entering, int rows) const {
    double* const line = values[b % 2] + 1;
    if (threadIdx.x < rows) line[threadIdx.x] = own;
    if (threadIdx.x == b) line[DIRECTION > 0 ? -1 : rows] = entering;
    __syncthreads();
    return line[int(threadIdx.x) - DIRECTION];
  }
};

// The rows and the anti-diagonals of a strip, and this thread's part in it.
struct Strip {
  int i, rows, last_row, first_diagonal, stop_diagonal, first_column;
  uint32 columns;

  __device__ Strip(const Pair& pair, int top)
      : i(top + threadIdx.x),
        rows(min(int(blockDim.x), pair.n - top)),
        last_row(top + rows - 1),
        first_diagonal(top + pair.first_column(top)),
        stop_diagonal(last_row + pair.stop_column(last_row)),
        first_column(pair.first_column(i)),
        columns(i < pair.n ? pair.stop_column(i) - first_column : 0) {}
  __device__ bool has(int j) const { return uint32(j - first_column) < columns; }
};

// The special-function unit is accurate enough for a sum from 1 to 3.
__device__ float log2_of(float sum) { return __log2f(sum); }
__device__ double log2_of(double sum) { return log2(sum); }
__device__ float inverse_of(float sum) { return __fdividef(1, sum); }
__device__ double inverse_of(double sum) { return 1 / sum; }

__device__ double lesser_of(double a, double b) { return a < b ? a : b; }

// Replaces each cost in `cells` by the weight of the cell above, and writes the weight of the cell
// to the left to `lefts`, unless that is null.
template <class T>
__device__ void forward(const Pair& pair, double gamma, Relay relay, T* cells, T* lefts, T* value) {
  constexpr double LARGEST = sizeof(T) == 8 ? 1e308 : 3e38, LN_2 = 0.6931471805599453;
  const double NONE = __longlong_as_double(0x7ff0000000000000);
  const T unit = gamma * LN_2, per_unit = fmin(1 / (gamma * LN_2), LARGEST);
  const auto after = [&](int line) { return line + 1 < pair.band ? line + 1 : 0; };
  for (int top = 0; top < pair.n; top += blockDim.x) {
    const Strip strip(pair, top);
    const int i = strip.i;
    const auto from_edge = [&](int j) {
      return top && pair.has(top - 1, j) ? relay.edge[j] : NONE;
    };
    double left = NONE, up = !i ? 0 : i == top ? from_edge(strip.first_column - 1) : NONE;
    int line = strip.first_diagonal % pair.band;
    for (int first = strip.first_diagonal; first < strip.stop_diagonal; first += BATCH) {
      const double entering = threadIdx.x < BATCH ? from_edge(first + threadIdx.x - top) : NONE;
      T costs[BATCH];
#pragma unroll
      for (int b = 0, ahead = line; b < BATCH; ++b, ahead = after(ahead))
        costs[b] = strip.has(first + b - i) ? cells[pair.place(ahead, i)] : T(0);
#pragma unroll
      for (int b = 0; b < BATCH; ++b, line = after(line)) {
        const int j = first + b - i;
        const double diagonal = up, earlier = lesser_of(left, diagonal);
        up = relay.pass<1>(b, strip.has(j - 1) ? left : NONE, entering, strip.rows);
        if (!strip.has(j)) continue;
        const double lowest = lesser_of(up, earlier), base = lesser_of(lowest, 1e308);
        const auto weight = [&](double cell) { return exp2(T(base - cell) * per_unit); };
        const T of_up = weight(up), of_left = weight(left);
        const T total = weight(diagonal) + (of_up + of_left);
        const T sum = total < 1 ? T(1) : total;  // It is 0 where there is no path.
        left = lowest + fma(-unit, log2_of(sum), costs[b]);
        if (lefts) {
          const int64 place = pair.place(line, i);
          cells[place] = of_up * inverse_of(sum), lefts[place] = of_left * inverse_of(sum);
        }
        if (i == strip.last_row) relay.edge[j] = left;
      }
    }
    if (i == pair.n - 1) *value = left;
    __syncthreads();
  }
}

// Replaces the weights in `cells` by the alignment, and notes the `extents` outside which it is 0.
template <class T>
__device__ void backward(const Pair& pair, Relay relay, T* cells, const T* lefts, Extent* extents) {
  const auto before = [&](int line) { return (line ? line : pair.band) - 1; };
  for (int top = (pair.n - 1) / blockDim.x * blockDim.x; top >= 0; top -= blockDim.x) {
    const Strip strip(pair, top);
    const int i = strip.i, below = strip.last_row + 1;
    // What this row hands to the row above in the next step and the one after, and to its own cell.
    T upward = 0, diagonally = 0, leftward = i == pair.n - 1;
    Extent extent = {0, 0};
    int line = (strip.stop_diagonal - 1) % pair.band;
    // A last step hands on the diagonal share of the strip's first cell.
    for (int first = strip.stop_diagonal - 1; first >= strip.first_diagonal - 1; first -= BATCH) {
      const int column = first - threadIdx.x - strip.last_row;
      const bool enters = threadIdx.x < BATCH && column >= 0 &&
                          (pair.has(below, column) || pair.has(below, column + 1));
      const double entering = enters ? relay.edge[column] : 0;
      T ups[BATCH], sides[BATCH];
#pragma unroll
      for (int b = 0, ahead = line; b < BATCH; ++b, ahead = before(ahead)) {
        const bool is_real = strip.has(first - b - i);
        ups[b] = is_real ? cells[pair.place(ahead, i)] : T(0);
        sides[b] = is_real ? lefts[pair.place(ahead, i)] : T(0);
      }
#pragma unroll
      for (int b = 0; b < BATCH; ++b, line = before(line)) {
        const int j = first - b - i;
        const T from_below = relay.pass<-1>(b, upward, entering, strip.rows);
        const T share = strip.has(j) ? from_below + leftward : T(0);
        if (strip.has(j)) cells[pair.place(line, i)] = share, leftward = share * sides[b];
        if (share != 0) extent = {j, max(extent.stop, j + 1)};
        upward = fma(share, ups[b], diagonally);
        diagonally = share * (1 - ups[b] - sides[b]);
        if (threadIdx.x == 0 && j >= 0 && (strip.has(j) || strip.has(j + 1)))
          relay.edge[j] = upward;
      }
    }
    if (i < pair.n) extents[i] = extent;
    __syncthreads();
  }
}

// `cells` has the local costs. Unless `lefts` is null, it gets the alignment in their place.
template <class T>
__global__ void __launch_bounds__(MAX_THREADS, sizeof(T) == 4 ? 2 : 1)
    passes(int x_frames, int y_frames, const int64* __restrict__ lengths, int64 pairs,
           Problem problem, T* cells, T* lefts, double* edges, int* extents,
           T* __restrict__ values) {
  __shared__ double passed[2][MAX_THREADS + 2];
  for (int64 number = blockIdx.x; number < pairs; number += gridDim.x) {
    const Pair pair(problem, lengths, number, x_frames, y_frames);
    const Relay relay = {passed, edges + number * y_frames};
    if (pair.n && pair.m) {
      forward(pair, problem.gamma, relay, cells, lefts, values + number);
      if (lefts)
        backward(pair, relay, cells, lefts, reinterpret_cast<Extent*>(extents) + number * x_frames);
    } else if (threadIdx.x == 0) {
      values[number] = __int_as_float(!pair.is_valid    ? 0x7fc00000
                                      : pair.n + pair.m ? 0x7f800000
                                                        : 0);
    }
  }
}
