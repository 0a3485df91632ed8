// Levenshtein distances of all pairs. __init__.py explains the method and the terms. A block takes
// one pattern, with its hash table in shared memory, and each thread takes one text.

#include "../warp.cuh"

constexpr int SLOT_BITS = 10, SLOTS = 1 << SLOT_BITS;

// A chunk's tokens are numbered from 1. The *owner* of a token is one of the places that have it,
// or 0 if there is none.
template <int WORDS>
struct Chunk {
  static constexpr int SIZE = 32 * WORDS;
  int64 tokens[SIZE + 1];
  int owners[SLOTS];
  uint32 places[WORDS][SIZE + 1];  // by owner

  static __device__ int first_slot(int64 token) {
    return (uint32(token) + uint32(token >> 32) * 0x85ebca6bu) * 0x9e3779b1u >> (32 - SLOT_BITS);
  }

  // A whole block calls it, with a thread for each token.
  __device__ void load(const int64* pattern, int size) {
    const int own = threadIdx.x + 1;
    __syncthreads();
    for (int slot = threadIdx.x; slot < SLOTS; slot += SIZE) owners[slot] = 0;
    for (int word = 0; word < WORDS; ++word) places[word][own] = places[word][0] = 0;
    if (own <= size) tokens[own] = pattern[threadIdx.x];
    __syncthreads();
    if (own <= size) {
      int owner, slot = first_slot(tokens[own]);
      while ((owner = atomicCAS(owners + slot, 0, own)) && tokens[owner] != tokens[own])
        slot = (slot + 1) % SLOTS;
      atomicOr(&places[threadIdx.x / 32][owner ? owner : own], 1u << threadIdx.x % 32);
    }
    __syncthreads();
  }

  __device__ int owner_of(int64 token) const {
    int owner, slot = first_slot(token);
    while ((owner = owners[slot]) && tokens[owner] != token) slot = (slot + 1) % SLOTS;
    return owner;
  }
};

// `order` has the texts, longest first, and `offsets` their splits in that order. `carries` has
// `carry_size` bytes for each block: the horizontal differences that pass from chunk to chunk.
template <int WORDS>
__global__ void __launch_bounds__(32 * WORDS)
    all_pairs(const int64* __restrict__ patterns, const int64* __restrict__ pattern_splits,
              int64 pattern_count, const int64* __restrict__ texts,
              const int64* __restrict__ text_splits, const int64* __restrict__ order,
              const int64* __restrict__ offsets, int64 text_count, uint8* carries, int64 carry_size,
              double* __restrict__ out, int64 pattern_stride, int64 text_stride) {
  constexpr int SIZE = Chunk<WORDS>::SIZE;
  __shared__ Chunk<WORDS> chunk;
  const int64 items = pattern_count * ((text_count + SIZE - 1) / SIZE);
  for (int64 item = blockIdx.x; item < items; item += gridDim.x) {
    const int64 pattern = item % pattern_count, first_rank = item / pattern_count * SIZE;
    const int64 rank = min(first_rank + threadIdx.x, text_count - 1), row = order[rank];
    const bool is_active = first_rank + threadIdx.x < text_count;
    const int64* const text = texts + text_splits[row];
    const int length = is_active ? text_splits[row + 1] - text_splits[row] : 0;
    uint8* const carry = carries + blockIdx.x * carry_size + (offsets[rank] - offsets[first_rank]);
    const int64 start = pattern_splits[pattern], stop = pattern_splits[pattern + 1];

    int distance = length;
    for (int64 first = start; first < stop; first += SIZE) {
      const int size = min(stop - first, int64(SIZE));
      const bool reads_carry = first > start, writes_carry = first + SIZE < stop;
      chunk.load(patterns + first, size);
      uint32 rises[WORDS], falls[WORDS];
#pragma unroll
      for (int word = 0; word < WORDS; ++word) rises[word] = ~0u, falls[word] = 0;

      for (int at = 0; at < length; ++at) {
        const int owner = chunk.owner_of(text[at]);
        // The horizontal differences in the word before. Only their top bits are used.
        const uint32 entering = reads_carry ? carry[at] : 1;
        uint32 gains_before = entering << 31, drops_before = entering << 30;
#pragma unroll
        for (int word = 0; word < WORDS; ++word) {
          if (32 * word >= size) break;
          const uint32 equal = chunk.places[word][owner] | drops_before >> 31;
          const uint32 rise = rises[word], fall = falls[word];
          const uint32 same = (((equal & rise) + rise) ^ rise) | equal | fall;
          const uint32 gains = fall | ~(same | rise), drops = same & rise;
          const uint32 shifted = __funnelshift_l(gains_before, gains, 1);
          rises[word] = __funnelshift_l(drops_before, drops, 1) | ~(same | shifted);
          falls[word] = shifted & same;
          gains_before = gains, drops_before = drops;
        }
        if (writes_carry) carry[at] = gains_before >> 31 | drops_before >> 31 << 1;
      }

#pragma unroll
      for (int word = 0; word < WORDS; ++word) {
        const uint32 real = (uint64(1) << min(max(size - 32 * word, 0), 32)) - 1;
        distance += __popc(rises[word] & real) - __popc(falls[word] & real);
      }
    }
    if (is_active) out[pattern * pattern_stride + row * text_stride] = distance;
  }
}
