// Float arithmetic that rounds after each operation and keeps subnormals, as Kaldi's does. CuPy
// compiles the plain operators to flush them to zero.

#define EXACT(NAME)                                      \
  __device__ float NAME(float a, float b) {              \
    asm(#NAME ".rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); \
    return a;                                            \
  }
EXACT(add)
EXACT(sub)
EXACT(mul)
EXACT(div)

__device__ bool is_less(float a, float b) {
  unsigned result;
  asm("set.lt.u32.f32 %0, %1, %2;" : "=r"(result) : "f"(a), "f"(b));
  return result;
}

__device__ double widen(float a) {
  double result;
  asm("cvt.f64.f32 %0, %1;" : "=d"(result) : "f"(a));
  return result;
}

__device__ float narrow(double a) {
  float result;
  asm("cvt.rn.f32.f64 %0, %1;" : "=f"(result) : "d"(a));
  return result;
}
