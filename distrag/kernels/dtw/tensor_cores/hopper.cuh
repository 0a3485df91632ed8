// Hopper's asynchronous copies and matrix products, and other instructions that only PTX offers
// without headers.

// What was written before a `release` is seen by a thread that `acquire`s its value.
__device__ void release(int* target, int value) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(target), "r"(value) : "memory");
}
__device__ int acquire(const int* source) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(source) : "memory");
  return value;
}

// Its relative error is at most 2^-23.
__device__ float approximate_root(float value) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ uint32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Orders this thread's use of shared memory before any copy that starts after the next barrier.
__device__ void fence_before_copies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Counts the copies into a buffer. A *phase* ends when all senders have arrived, and their bytes.
struct Arrival {
  uint64 state;

  __device__ void reset(int senders) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(senders));
  }

  // Starts a copy to shared memory. The addresses and the size are multiples of 16.
  template <class T>
  __device__ void start_copy(T* target, const T* source, int count) {
    asm volatile(
        "mbarrier.expect_tx.shared::cta.b64 [%3], %2;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(shared_address(target)),
        "l"(source), "r"(count * int(sizeof(T))), "r"(shared_address(this)));
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)));
  }

  __device__ void wait(uint32 phase) const {
    asm volatile(
        "{ .reg .pred ended;"
        "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
        "@!ended bra again; }" ::"r"(shared_address(this)),
        "r"(phase % 2)
        : "memory");
  }
};

// A *warpgroup* of four warps multiplies 64 by 16 halves with 128 by 16. This is a thread's share
// of the result.
constexpr int WARPGROUP = 128;
using Sums = float[64];

// An operand in shared memory is made of blocks with eight halves for each of eight rows. The next
// eight halves are `across` from there, and the next eight rows `down`. All three count 16 bytes.
__device__ uint64 operand(uint32 start, int across, int down) {
  return (start + (across << 16)) | uint64(down) << 32;
}

#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define ALL_SUMS SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48)

__device__ void begin_products(Sums& sums) { asm volatile("wgmma.fence.sync.aligned;" : ALL_SUMS); }

// The products replace `sums`, or add to them.
__device__ void start_products(Sums& sums, uint64 x, uint64 y, bool adds) {
  asm volatile(
      "{ .reg .pred adds; setp.ne.b32 adds, %66, 0;"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, "
      "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, "
      "%38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, "
      "%56, %57, %58, %59, %60, %61, %62, %63}, %64, %65, adds, 1, 1, 0, 0; }"
      : ALL_SUMS
      : "l"(x), "l"(y), "r"(int(adds)));
}
__device__ void end_products() { asm volatile("wgmma.commit_group.sync.aligned;"); }
__device__ void wait_for_products(Sums& sums) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : ALL_SUMS::"memory");
}
