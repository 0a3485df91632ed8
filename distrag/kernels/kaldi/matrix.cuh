// Kaldi's formulas, to the bit. layout.py describes the bytes, which have no alignment.

#include "exact.cuh"

enum Form { EMPTY, CM, CM2, CM3, INVALID };

struct Header {
  float min, range;
  int rows, columns;

  __device__ int quantize(float value, int most) const {
    return double(fminf(fmaxf(div(sub(value, min), range), 0), 1) * most) + 0.499;
  }
  __device__ float increment(int most) const { return narrow(widen(range) * (1.0 / most)); }
  __device__ float anchor(int code) const {
    return add(min, mul(mul(range, 1.52590218966964e-05f), code));
  }
};

__device__ int load_two(const uint8* bytes) { return bytes[0] | bytes[1] << 8; }
__device__ void store_two(uint8* bytes, int code) { bytes[0] = code, bytes[1] = code >> 8; }
__device__ int header_end(int form) { return form == CM ? 19 : 20; }

// The codes 0, 64, 192 and 255 stand for a column's anchors.
struct Column {
  float p0, p1, p2, p3;

  __device__ Column(const Header& header, const uint8* anchors)
      : p0(header.anchor(load_two(anchors))),
        p1(header.anchor(load_two(anchors + 2))),
        p2(header.anchor(load_two(anchors + 4))),
        p3(header.anchor(load_two(anchors + 6))) {}

  __device__ int encode(float value) const {
    const bool is_low = is_less(value, p1), is_middle = is_less(value, p2);
    const float low = is_low ? p0 : is_middle ? p1 : p2, high = is_low ? p1 : is_middle ? p2 : p3;
    const int base = is_low ? 0 : is_middle ? 64 : 192, steps = is_low ? 64 : is_middle ? 128 : 63;
    const double step = double(div(sub(value, low), sub(high, low)) * steps) + 0.5;
    // An x86 turns NaN, and what no int holds, into the lowest int.
    return base + (step >= 0 && step < 0x1p31 ? min(int(step), steps) : 0);
  }

  __device__ float decode(int code) const {
    const bool is_low = code <= 64, is_middle = code <= 192;
    const float low = is_low ? p0 : is_middle ? p1 : p2, high = is_low ? p1 : is_middle ? p2 : p3;
    const int base = is_low ? 0 : is_middle ? 64 : 192;
    const double step = is_low ? 1 / 64.0 : is_middle ? 1 / 128.0 : 1 / 63.0;
    return narrow(widen(low) + widen(mul(sub(high, low), code - base)) * step);
  }
};
