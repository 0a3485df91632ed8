// Distances between sparse vectors. __init__.py explains the method and the terms.

#include "../top_k/lists.cuh"

[[maybe_unused]] constexpr int SLAB = 1024, WARPS = 4;

struct Side {
  const double* values;
  const int64 *columns, *splits;
  const double* squares;
};

struct Form {
  double min_share, margin, factor;
  int64 root;

  template <class T>
  __device__ T finish(double squared) const {
    return root ? sqrt(squared) : factor * squared;
  }
};

// Sums `term(a, b)` over the columns in which either row has an entry.
template <class Term>
__device__ double merged_sum(const Side& x, int64 i, const Side& y, int64 j, Term term) {
  constexpr int64 NONE = ~uint64(0) >> 1;
  const int64 x_stop = x.splits[i + 1], y_stop = y.splits[j + 1];
  double sum = 0;
  for (int64 a = x.splits[i], b = y.splits[j]; a < x_stop || b < y_stop;) {
    const int64 left = a < x_stop ? x.columns[a] : NONE, right = b < y_stop ? y.columns[b] : NONE;
    const double x_value = left <= right ? x.values[a++] : 0;
    sum += term(x_value, right <= left ? y.values[b++] : 0);
  }
  return sum;
}

__device__ double from_differences(const Side& x, int64 i, const Side& y, int64 j) {
  return merged_sum(x, i, y, j, [](double a, double b) { return (a - b) * (a - b); });
}

// Up to N of the next `count` postings, `stride` apart, whose loads are in flight together.
template <int N>
struct Postings {
  int places[N];
  double values[N];

  __device__ void load(const int* rows, const double* all_values, int count, int stride) {
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (i * stride < count) places[i] = rows[i * stride], values[i] = all_values[i * stride];
  }
  __device__ void add_to(double* dots, double weight, int count, int stride) const {
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (i * stride < count) dots[uint32(places[i]) % SLAB] += weight * values[i];
  }
};

// A warp takes one query and one piece. It adds a term's postings at a time to a slab's dot
// products, and those are in distinct rows, so it needs no atomic operations. With NEAREST, the
// distances are offered to `lists`. Otherwise they go to the matrix `out`.
template <class T, bool NEAREST>
__global__ void __launch_bounds__(WARPS* WARP)
    compare(Side x, int64 queries, Side y, int64 rows, const int64* __restrict__ terms,
            const double* __restrict__ posting_values, const int* __restrict__ posting_rows,
            const int64* __restrict__ posting_splits, int64 term_count, int slabs, Form form,
            T* __restrict__ out, Lists lists) {
  constexpr int BATCH = 4;
  __shared__ double all_dots[WARPS][SLAB];
  double* const dots = all_dots[threadIdx.x / WARP];
  const int lane = this_lane();
  for (int at = lane; at < SLAB; at += WARP) dots[at] = 0;

  for (int64 item = first_warp(); item < queries * lists.pieces; item += all_warps()) {
    const int64 query = item % queries, start = x.splits[query], stop = x.splits[query + 1];
    const int piece = item / queries;
    const double own_square = x.squares[query];
    List<T> list(lists, query, piece);
    const auto bound_now = [&] { return list.template bound<double>(form.root) / form.factor; };
    double bound = NEAREST ? bound_now() : 0;

    Tiles order(piece, lists.pieces, slabs);
    for (int slab; (slab = order.next()) >= 0;) {
      __syncwarp();
      for (int64 entry = start + lane; entry - lane < stop; entry += WARP) {
        const int64* const ends =
            posting_splits + slab * term_count + (entry < stop ? terms[entry] : 0);
        const int64 first = entry < stop ? ends[0] : 0;
        const int count = entry < stop ? ends[1] - first : 0;
        const double weight = entry < stop ? x.values[entry] : 0;
        // Most terms have few postings in a slab. Each lane loads its own term's first few now,
        // so that the warp does not wait for them term by term.
        Postings<2> head;
        head.load(posting_rows + first, posting_values + first, count, 1);
        for (uint32 lanes = __ballot_sync(ALL_LANES, count); lanes; lanes &= lanes - 1) {
          const int source = __ffs(lanes) - 1, all = __shfl_sync(ALL_LANES, count, source);
          if (lane == source) head.add_to(dots, weight, count, 1);
          if (all > 2) {
            const int64 from = __shfl_sync(ALL_LANES, first, source);
            const double factor = __shfl_sync(ALL_LANES, weight, source);
            for (int at = 2 + lane; at < all; at += BATCH * WARP) {
              Postings<BATCH> batch;
              batch.load(posting_rows + from + at, posting_values + from + at, all - at, WARP);
              batch.add_to(dots, factor, all - at, WARP);
            }
          }
          __syncwarp();
        }
      }

      const int64 first_row = int64(slab) * SLAB;
      const int count = min(rows - first_row, int64(SLAB));
      for (int first = lane; first - lane < count; first += BATCH * WARP) {
        // Most rows are plainly too far, which a quick look at a batch of them shows.
        bool is_far = NEAREST;
#pragma unroll
        for (int at = first; at < first + BATCH * WARP; at += WARP) {
          const double total = own_square + y.squares[first_row + min(at, count - 1)];
          is_far &= total - 2 * dots[at] > bound + form.margin * total;
        }
        if (!__all_sync(ALL_LANES, is_far)) {
#pragma unroll 1
          for (int at = first; at < first + BATCH * WARP; at += WARP) {
            const int64 row = first_row + min(at, count - 1);
            const double total = own_square + y.squares[row];
            double squared = total - 2 * dots[at];
            const bool is_out = NEAREST && squared > bound + form.margin * total;
            if (!is_out && squared < form.min_share * total)
              squared = from_differences(x, query, y, row);
            if (!NEAREST && at < count) out[query * rows + row] = form.finish<T>(squared);
            const bool may_enter = NEAREST && at < count && !(squared > bound);
            if (!NEAREST || !__any_sync(ALL_LANES, may_enter)) continue;
            list.offer(form.finish<T>(squared), may_enter ? row : -1);
            bound = bound_now();
          }
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i) dots[first + i * WARP] = 0;
      }
    }
  }
}

template <class T>
__global__ void row_pairs(Side x, Side y, int64 rows, Form form, T* __restrict__ out) {
  for (int64 row = first_thread(); row < rows; row += all_threads()) {
    const double dot = merged_sum(x, row, y, row, [](double a, double b) { return a * b; });
    const double total = x.squares[row] + y.squares[row], squared = total - 2 * dot;
    const bool cancels = squared < form.min_share * total;
    out[row] = form.finish<T>(cancels ? from_differences(x, row, y, row) : squared);
  }
}

template <class T>
__global__ void squared_lengths(const T* __restrict__ values, const int64* __restrict__ splits,
                                int64 rows, T* __restrict__ out) {
  for (int64 row = first_thread(); row < rows; row += all_threads()) {
    T sum = 0;
    for (int64 at = splits[row]; at < splits[row + 1]; ++at) sum += values[at] * values[at];
    out[row] = sum;
  }
}
