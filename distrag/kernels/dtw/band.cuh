// The part of a pair's table that its window allows, in the steps of the streamed tape.

#include "tapes.cuh"

template <int R>
struct Band {
  int held, streamed;  // the two lengths
  int below, above;    // how far a held frame's number may lie below a streamed one's, and above
  int gap;             // the frames before the streamed row in its first step

  __device__ Band(int held, int streamed, int radius)
      : held(held),
        streamed(streamed),
        below(min(radius + max(0, streamed - held), streamed)),
        above(min(radius + max(0, held - streamed), held)),
        gap(R - streamed % R) {}

  __device__ int steps() const { return streamed / R + 1; }

  // Where the held frames from `first` on begin: one frame early, for its diagonal.
  __device__ int first_step(int first) const { return (gap + max(first - above, 0) - 1) / R; }

  // Where the held frames before `stop` end.
  __device__ int stop_step(int stop) const {
    return (gap + min(min(stop, held) + below, streamed) + R - 1) / R;
  }

  // The steps whose cells are all allowed, for held frames before `stop` and from `first` on.
  __device__ int first_full_step(int stop) const { return max(gap + stop - above + R - 2, 0) / R; }
  __device__ int stop_full_step(int first) const { return (gap + first + below + 1) / R; }

  // The cell of held frame `first + k` and frame r of a step is allowed if
  // `place(first, step) + k - r <= span()`. Unsigned, that is a test of both sides.
  __device__ uint32 place(int first, int step) const {
    return uint32(first) + below + gap - uint32(step) * R;
  }
  __device__ uint32 span() const { return below + above; }
};

// A pair's moves are a word for each slot of K held frames and each step in its band, with two bits
// for each cell: whether the diagonal loses, and whether the held frame before loses.
template <int K, int R>
struct Moves {
  static_assert(K * R <= 32);
  int64 first, steps_per_slot;

  __device__ Moves(const int64* offsets, int pair, int held)
      : first(offsets[pair]),
        steps_per_slot((offsets[pair + 1] - first) / max((held + K - 1) / K, 1)) {}

  __device__ int64 word(const Band<R>& band, int frame, int step) const {
    return first + frame / K * steps_per_slot + step - band.first_step(frame / K * K);
  }
  static __device__ int shift(int r, int k) { return 2 * (r * K + k); }
};
