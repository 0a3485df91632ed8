// A shape of fixed rank that kernels take by value. constant_shape.py is its counterpart.

constexpr int RANK = 4;

struct Dims {
  int64 at[RANK];
};

// Only the first axis and the last AXES - 1 may be longer than 1. The others then cost nothing.
struct ConstantShape {
  int64 shape[RANK], stride[RANK], bstride[RANK], offset;

  // The coordinates of an element, given its number in C order.
  template <int AXES>
  __device__ Dims dims(int64 position) const {
    Dims result = {};
#pragma unroll
    for (int axis = RANK - 1; axis > RANK - AXES; --axis) {
      const int64 outer = uint64(position) / uint64(shape[axis]);
      result.at[axis] = position - outer * shape[axis];
      position = outer;
    }
    result.at[0] = position;
    return result;
  }

  // Moves on to the next element, with no division.
  template <int AXES>
  __device__ void advance(Dims& dims) const {
#pragma unroll
    for (int axis = RANK - 1; axis > RANK - AXES; --axis) {
      if (++dims.at[axis] < shape[axis]) return;
      dims.at[axis] = 0;
    }
    ++dims.at[0];
  }

  // The address of the element that is broadcast to these coordinates.
  template <int AXES>
  __device__ int64 bindex(const Dims& dims) const {
    int64 address = offset + dims.at[0] * bstride[0];
#pragma unroll
    for (int axis = RANK - 1; axis > RANK - AXES; --axis) address += dims.at[axis] * bstride[axis];
    return address;
  }
};
