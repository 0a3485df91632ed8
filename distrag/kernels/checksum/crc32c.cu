// The CRC32C of each row of bytes, a block to a row.
//
// A checksum is the remainder of a polynomial over GF(2), so it is the sum of each word's own
// remainder times x to the number of bits that follow. Each thread takes every THREADS-th word,
// which makes the loads contiguous, and folds them by Horner's rule. Bit 31 stands for x^0.

#include "../warp.cuh"

__device__ uint32 times_x(uint32 a) { return (a >> 1) ^ (a & 1 ? 0x82f63b78 : 0); }

__device__ uint32 multiply(uint32 a, uint32 b) {
  uint32 product = 0;
  for (; a; a <<= 1, b = times_x(b)) product ^= a >> 31 ? b : 0;
  return product;
}

// What multiplies a remainder when so many words follow it.
__device__ uint32 shift_by(int words) {
  uint32 power = 1u << 31;
  for (uint32 square = times_x(1); words; words /= 2, square = multiply(square, square))
    if (words % 2) power = multiply(power, square);
  return power;
}

__device__ uint32 append(uint32 crc, const uint8* bytes, const uint8* end) {
  for (; bytes < end; ++bytes) {
    crc ^= *bytes;
    for (int bit = 0; bit < 8; ++bit) crc = times_x(crc);
  }
  return crc;
}

template <int THREADS>
__global__ void crc32c(const uint8* __restrict__ bytes, int64 rows, int64 size, uint32* out) {
  __shared__ uint32 table[4][256];  // each byte of a remainder, shifted by THREADS words
  __shared__ uint32 total;
  const uint32 stride = shift_by(THREADS), own_shift = shift_by(THREADS - threadIdx.x);
  for (uint32 i = threadIdx.x; i < 4 * 256; i += THREADS)
    table[i / 256][i % 256] = multiply(i % 256 << i / 256 * 8, stride);

  for (int64 row = blockIdx.x; row < rows; row += gridDim.x) {
    // The aligned words lie between a few odd bytes at each end.
    const uint8* const begin = bytes + row * size;
    const int head = min(int64(-uint64(begin) % 4), size);
    const uint32* const words = reinterpret_cast<const uint32*>(begin + head);
    const int64 count = (size - head) / 4;
    const uint32 start = append(0xffffffff, begin, begin + head);
    if (threadIdx.x == 0) total = count ? 0 : start;
    __syncthreads();

    // The last thread takes the last word. Zeros before the first change nothing.
    uint32 sum = 0;
    int64 at = count % THREADS - THREADS + threadIdx.x;
    if (at >= 0) sum = words[at] ^ (at ? 0 : start);
#pragma unroll 8
    for (at += THREADS; at < count; at += THREADS)
      sum = table[0][sum & 255] ^ table[1][sum >> 8 & 255] ^ table[2][sum >> 16 & 255] ^
            table[3][sum >> 24] ^ words[at] ^ (at ? 0 : start);
    atomicXor(&total, multiply(sum, own_shift));
    __syncthreads();
    if (threadIdx.x == 0) out[row] = ~append(total, begin + head + 4 * count, begin + size);
  }
}
