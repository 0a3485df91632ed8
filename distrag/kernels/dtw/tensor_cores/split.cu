// Fills a Side's `frames` and `halves` from its `values`, a warp to a frame. See sides.cuh.

#include "sides.cuh"

__device__ TwoFloats two_floats(double value) {
  return {float(value), float(value - float(value))};
}

// The power of two that brings a length to between 1/2 and 1.
__device__ double inverse_magnitude(double length) {
  int exponent;
  frexp(length, &exponent);
  return ldexp(1.0, -exponent);
}

// These two are in PTX, since cuda_fp16.h takes longer to compile than the kernel.
__device__ uint32 to_halves(float first, float second) {
  uint32 halves;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(halves) : "f"(first), "f"(second));
  return halves;
}
__device__ float from_half(uint16 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

template <bool SPLIT>
__global__ void split(Side side, bool is_low_first, bool is_cosine,
                      const int64* __restrict__ row_splits, int rows,
                      const int* __restrict__ radii) {
  constexpr double HALF_RANGE = 1 << 15, LEAST_UNIT = 0x1p-100;
  const int lane = this_lane(), channels = side.channels;
  for (int64 at = first_warp(); at < side.count; at += all_warps()) {
    const float* const values = side.values + at * side.pitch;
    double total = 0, squares = 0;
#pragma unroll 4
    for (int c = lane; c < channels; c += WARP) {
      const double value = values[c];
      total += value, squares = fma(value, value, squares);
    }
    const double length = sqrt(warp_sum(squares));
    const bool has_no_direction = is_cosine && length == 0;
    const double unit = is_cosine && length > 0 ? 1 / length : 1;
    const double mean = SPLIT ? warp_sum(total) / channels : 0;

    squares = 0;
#pragma unroll 4
    for (int c = lane; c < channels; c += WARP)
      squares = fma(values[c] - mean, values[c] - mean, squares);
    squares = warp_sum(squares);

    // A length just under a power of two makes the rounding errors of the products smallest. But
    // frames of float16 must be scaled exactly.
    const double residual = sqrt(squares);
    const double factor = SPLIT && residual > 0 ? 0.995 * HALF_RANGE / residual
                                                : HALF_RANGE * inverse_magnitude(residual);
    const auto scaled = [&](int c) {
      return c < channels ? float((values[c] - mean) * factor) : 0;
    };
#pragma unroll 2
    for (int c = 2 * lane; c < side.groups() * GROUP_CHANNELS; c += 2 * WARP) {
      const float a = scaled(c), b = scaled(c + 1);
      Halves* const own = side.bundle<SPLIT>(c / GROUP_CHANNELS, at) + at % BUNDLE;
      const auto word = [&](int plane) -> uint32& { return own[plane * BUNDLE].at[c % 8 / 2]; };
      const int plane = c % GROUP_CHANNELS / 8 + (is_low_first ? HIGH_PLANES : 0);
      const uint32 high = word(plane) = to_halves(a, b);
      if (SPLIT)
        word(plane ^ HIGH_PLANES) = to_halves(a - from_half(high), b - from_half(high >> 16));
    }

    const int row = last_at_or_before(row_splits, rows, at), first = row_splits[row];
    const int frames = row_splits[row + 1] - first;
    const double coarse_unit = fmin(fmax(inverse_magnitude(length), LEAST_UNIT), 1 / LEAST_UNIT);
    Frame frame;
    frame.place = Place{row, int(at - first), frames, radii ? radii[row] : frames};
    frame.summary.scale = unit / factor;
    // With NaN for its squares, all costs of a frame come from the differences.
    frame.summary.squares = has_no_direction ? not_a_number<double>() : squares * unit * unit;
    frame.summary.offset = two_floats(mean * unit * sqrt(double(channels)));
    frame.unit = Unit{float(coarse_unit), two_floats(unit / coarse_unit)};
    frame.is_zero = length == 0, frame.is_spoiled = !(length < infinity<double>());
    if (lane == 0) side.frames[at] = frame;
  }
}
