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

  // `entering` counts only in the thread that has no sender in the strip.
  template <int DIRECTION>
  __device__ double pass(int step, double own, double entering, bool has_sender) const {
    double* const mine = values[step & 1] + threadIdx.x + 1;
    *mine = own;
    __syncthreads();
    return has_sender ? mine[-DIRECTION] : entering;
  }
};

// The rows and the anti-diagonals of a strip, and this thread's part in it.
struct Strip {
  int i, last_row, first_diagonal, stop_diagonal, first_column, stop_column;

  __device__ Strip(const Pair& pair, int top)
      : i(top + threadIdx.x),
        last_row(min(top + int(blockDim.x), pair.n) - 1),
        first_diagonal(top + pair.first_column(top)),
        stop_diagonal(last_row + pair.stop_column(last_row)),
        first_column(pair.first_column(i)),
        stop_column(i < pair.n ? pair.stop_column(i) : 0) {}
  __device__ bool has(int j) const { return first_column <= j && j < stop_column; }
};

// Replaces each cost in `cells` by the weight of the cell above, and writes the weight of the cell
// to the left to `lefts`, unless that is null.
template <class T>
__device__ void forward(const Pair& pair, double gamma, Relay relay, T* cells, T* lefts, T* value) {
  constexpr double LARGEST = sizeof(T) == 8 ? 1e308 : 3e38, LN_2 = 0.6931471805599453;
  const double NONE = __longlong_as_double(0x7ff0000000000000);
  const T unit = gamma * LN_2, per_unit = fmin(1 / (gamma * LN_2), LARGEST);
  for (int top = 0; top < pair.n; top += blockDim.x) {
    const Strip strip(pair, top);
    const int i = strip.i;
    const auto from_edge = [&](int j) {
      return threadIdx.x == 0 && top && pair.has(top - 1, j) ? relay.edge[j] : NONE;
    };
    double left = NONE, up = i ? from_edge(strip.first_column - 1) : 0;
    for (int first = strip.first_diagonal; first < strip.stop_diagonal; first += BATCH) {
      T costs[BATCH];
      double edges[BATCH];
#pragma unroll
      for (int b = 0; b < BATCH; ++b) {
        const int j = first + b - i;
        costs[b] = strip.has(j) ? cells[pair.place(i, j)] : T(0), edges[b] = from_edge(j);
      }
#pragma unroll
      for (int b = 0; b < BATCH; ++b) {
        const int j = first + b - i;
        const double diagonal = up;
        up = relay.pass<1>(b, left, edges[b], threadIdx.x);
        if (!strip.has(j)) {
          left = NONE;
          continue;
        }
        const double lowest = fmin(fmin(up, left), diagonal), base = fmin(lowest, 1e308);
        const auto weight = [&](double cell) { return exp2(T(base - cell) * per_unit); };
        const T of_up = weight(up), of_left = weight(left);
        const T total = weight(diagonal) + (of_up + of_left);
        const T sum = total < 1 ? T(1) : total;  // It is 0 where there is no path.
        left = lowest + fma(-unit, log2(sum), costs[b]);
        if (lefts) cells[pair.place(i, j)] = of_up / sum, lefts[pair.place(i, j)] = of_left / sum;
        if (i == strip.last_row) relay.edge[j] = left;
        if (i == pair.n - 1 && j == pair.m - 1) *value = left;
      }
    }
    __syncthreads();
  }
}

// Replaces the weights in `cells` by the alignment.
template <class T>
__device__ void backward(const Pair& pair, Relay relay, T* cells, const T* lefts) {
  for (int top = (pair.n - 1) / blockDim.x * blockDim.x; top >= 0; top -= blockDim.x) {
    const Strip strip(pair, top);
    const int i = strip.i;
    // What this row has just handed to the cell above it, and has for the next two of its own.
    double upward = 0, leftward = i == pair.n - 1, diagonally = 0;
    // A last step hands on the diagonal share of the strip's first cell.
    for (int first = strip.stop_diagonal - 1; first >= strip.first_diagonal - 1; first -= BATCH) {
      T ups[BATCH], sides[BATCH];
      double edges[BATCH];
#pragma unroll
      for (int b = 0; b < BATCH; ++b) {
        const int j = first - b - i;
        ups[b] = strip.has(j) ? cells[pair.place(i, j)] : T(0);
        sides[b] = strip.has(j) ? lefts[pair.place(i, j)] : T(0);
        const bool enters = i == strip.last_row && strip.has(j);
        edges[b] = enters && (pair.has(i + 1, j) || pair.has(i + 1, j + 1)) ? relay.edge[j] : 0;
      }
#pragma unroll
      for (int b = 0; b < BATCH; ++b) {
        const int j = first - b - i;
        const double from_below = relay.pass<-1>(b, upward, edges[b], i < strip.last_row);
        const double share = strip.has(j) ? from_below + leftward : 0;
        if (strip.has(j)) cells[pair.place(i, j)] = share;
        upward = share * ups[b] + diagonally;
        diagonally = share * (1 - double(ups[b]) - sides[b]);
        if (strip.has(j)) leftward = share * sides[b];
        if (threadIdx.x == 0 && j >= 0 && (strip.has(j) || strip.has(j + 1)))
          relay.edge[j] = upward;
      }
    }
    __syncthreads();
  }
}

// `cells` has the local costs. Unless `lefts` is null, it gets the alignment in their place.
template <class T>
__global__ void __launch_bounds__(MAX_THREADS, sizeof(T) == 4 ? 2 : 1)
    passes(int x_frames, int y_frames, const int64* __restrict__ lengths, int64 pairs,
           Problem problem, T* cells, T* lefts, double* edges, T* __restrict__ values) {
  __shared__ double passed[2][MAX_THREADS + 2];
  for (int64 number = blockIdx.x; number < pairs; number += gridDim.x) {
    const Pair pair(problem, lengths, number, x_frames, y_frames);
    const Relay relay = {passed, edges + number * y_frames};
    if (pair.n && pair.m) {
      forward(pair, problem.gamma, relay, cells, lefts, values + number);
      if (lefts) backward(pair, relay, cells, lefts);
    } else if (threadIdx.x == 0) {
      values[number] = __int_as_float(!pair.is_valid    ? 0x7fc00000
                                      : pair.n + pair.m ? 0x7f800000
                                                        : 0);
    }
  }
}
