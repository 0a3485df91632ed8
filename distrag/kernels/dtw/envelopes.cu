// LB_Keogh of every row against every envelope; see bounds.py. A thread takes one row and N
// envelopes.
// `envelopes` is [group][position][N][low, high], and `values` is [position][row].

#include "costs.cuh"
#include "tapes.cuh"

template <class T, class Cost, int N>
__global__ void envelope_costs(const T* __restrict__ envelopes, int64 count,
                               const T* __restrict__ values, int64 rows, int64 length,
                               T* __restrict__ out) {
  for (int64 job = first_thread(); job < (count + N - 1) / N * rows; job += all_threads()) {
    const int64 group = job / rows, row = job % rows;
    const auto* bounds = reinterpret_cast<const Pack<T, 2 * N>*>(envelopes) + group * length;
    T sums[N] = {};
#pragma unroll 4
    for (int64 at = 0; at < length; ++at) {
      const T value = values[at * rows + row];
      const Pack<T, 2 * N> here = bounds[at];
#pragma unroll
      for (int n = 0; n < N; ++n)
        sums[n] = Cost::add(sums[n], value, fmin(fmax(value, here.at[2 * n]), here.at[2 * n + 1]));
    }
#pragma unroll
    for (int n = 0; n < N; ++n)
      if (group * N + n < count) out[(group * N + n) * rows + row] = sums[n];
  }
}
