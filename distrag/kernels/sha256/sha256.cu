// The SHA-256 of each list of bytes, a thread to a list. FIPS 180-4 defines it.

#include "../warp.cuh"

constexpr int BLOCK_BYTES = 64;

// The first 32 bits of the fractions of the cube roots of the first 64 primes.
__constant__ uint32 ROUND_CONSTANTS[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

__device__ uint32 rotate(uint32 word, int bits) { return word >> bits | word << (32 - bits); }

// Mixes one block into the state. `words` is a ring of the last 16 words of the message schedule.
__device__ void compress(uint32 (&state)[8], uint32 (&words)[16]) {
  uint32 a = state[0], b = state[1], c = state[2], d = state[3];
  uint32 e = state[4], f = state[5], g = state[6], h = state[7];
#pragma unroll
  for (int round = 0; round < 64; ++round) {
    uint32& word = words[round % 16];
    if (round >= 16) {
      const uint32 early = words[(round - 15) % 16], late = words[(round - 2) % 16];
      word += (rotate(early, 7) ^ rotate(early, 18) ^ early >> 3) + words[(round - 7) % 16] +
              (rotate(late, 17) ^ rotate(late, 19) ^ late >> 10);
    }
    const uint32 choice = (e & f) ^ (~e & g), majority = (a & b) ^ (a & c) ^ (b & c);
    const uint32 sum =
        h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + choice + ROUND_CONSTANTS[round] + word;
    h = g, g = f, f = e, e = d + sum, d = c, c = b, b = a;
    a = sum + (rotate(b, 2) ^ rotate(b, 13) ^ rotate(b, 22)) + majority;
  }
  state[0] += a, state[1] += b, state[2] += c, state[3] += d;
  state[4] += e, state[5] += f, state[6] += g, state[7] += h;
}

__device__ void digest(const uint8* message, int64 size, uint8* out) {
  // The message is followed by a one bit, zeros, and its number of bits in the last 8 bytes.
  const int64 last_block = (size + 8) / BLOCK_BYTES * BLOCK_BYTES;
  uint32 state[8] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                     0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
  for (int64 block = 0; block <= last_block; block += BLOCK_BYTES) {
    uint32 words[16] = {};
#pragma unroll
    for (int i = 0; i < BLOCK_BYTES; ++i) {
      const int64 at = block + i;
      words[i / 4] = words[i / 4] << 8 | (at < size ? message[at] : at == size ? 0x80 : 0);
    }
    if (block == last_block) words[14] = size >> 29, words[15] = size << 3;
    compress(state, words);
  }
#pragma unroll
  for (int i = 0; i < 32; ++i) out[i] = state[i / 4] >> (24 - i % 4 * 8);
}

template <int THREADS>
__global__ void sha256(const uint8* __restrict__ bytes, const int64* __restrict__ splits,
                       int64 lists, uint8* __restrict__ out) {
  const int64 stride = int64(gridDim.x) * THREADS;
  for (int64 list = int64(blockIdx.x) * THREADS + threadIdx.x; list < lists; list += stride)
    digest(bytes + splits[list], splits[list + 1] - splits[list], out + 32 * list);
}
