// The local cost of two frames. `add` adds the term for one channel to a sum, and `finish` turns
// the sum into the cost. A cost must be symmetric, must be +0 or more, and must propagate NaN.
// `is_sum` says that `finish` does nothing. A one-channel cost is then added straight to the path's
// cost, which saves an instruction.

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

// The "hypot" metric: the length of the two frames joined end to end. It takes no difference.
struct Hypot : Euclidean {
  template <class T>
  static __device__ T add(T sum, T a, T b) {
    return sum + (a * a + b * b);
  }
};

// Takes unit vectors. Half the squared distance of two unit vectors equals 1 - cos,
// and avoids that formula's cancellation. The sum exceeds 8 only if exactly one of the frames is
// zero, since `unit_frames` marks a zero frame with a large value in an extra channel.
struct Cosine : Sqeuclidean {
  static constexpr bool is_sum = false;
  static constexpr float ONE_IS_ZERO = 16;  // what that mark adds to the sum
  template <class T>
  static __device__ T finish(T sum) {
    return sum > T(8) ? T(1) : sum > T(4) ? T(2) : T(0.5) * sum;
  }
};
