// Local costs. `add` folds one channel of two frames into a sum, and `finish` turns the sum into
// the cost. Both must be symmetric, must not go below +0, and must pass NaN on.
// With `is_sum`, a one-channel cost is added straight onto the path: one instruction fewer.

struct Sqeuclidean {
  static constexpr bool is_sum = true;
  template <class T>
  static __device__ T add(T sum, T a, T b) {
    return fma(a - b, a - b, sum);
  }
  template <class T>
  static __device__ T finish(T sum) {
    return sum;
  }
};

struct Cityblock {
  static constexpr bool is_sum = true;
  template <class T>
  static __device__ T add(T sum, T a, T b) {
    return sum + fabs(a - b);
  }
  template <class T>
  static __device__ T finish(T sum) {
    return sum;
  }
};

struct Euclidean : Sqeuclidean {
  static constexpr bool is_sum = false;
  template <class T>
  static __device__ T finish(T sum) {
    return sqrt(sum);
  }
};

struct Hypot : Euclidean {
  template <class T>
  static __device__ T add(T sum, T a, T b) {
    return sum + (a * a + b * b);
  }
};

// Takes the output of `unit_frames`. Half the squared distance of unit vectors is 1 - cos without
// its cancellation. Only a zero frame against another kind gets past 8, by its mark.
struct Cosine : Sqeuclidean {
  static constexpr bool is_sum = false;
  template <class T>
  static __device__ T finish(T sum) {
    return sum > T(8) ? T(1) : sum > T(4) ? T(2) : T(0.5) * sum;
  }
};
