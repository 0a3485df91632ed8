// A shape of fixed rank that kernels take by value. constant_shape.py is its counterpart.

constexpr int RANK = 4;

struct Dims {
  int64 at[RANK];
};

struct ConstantShape {
  int64 shape[RANK], stride[RANK], bstride[RANK], offset;

  // The coordinates of an element, given its number in C order.
  __device__ Dims dims(int64 position) const {
    Dims result = {};
#pragma unroll
    for (int axis = RANK - 1; axis > 0; --axis) {
      if (shape[axis] == 1) continue;  // division is slow
      const int64 outer = uint64(position) / uint64(shape[axis]);
      result.at[axis] = position - outer * shape[axis];
      position = outer;
    }
    result.at[0] = position;
    return result;
  }

  // The address of the element that is broadcast to these coordinates.
  __device__ int64 bindex(const Dims& dims) const {
    int64 address = offset;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) address += dims.at[axis] * bstride[axis];
    return address;
  }
};
