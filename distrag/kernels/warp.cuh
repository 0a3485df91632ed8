// What all kernel families share.

[[maybe_unused]] constexpr int WARP = 32;
[[maybe_unused]] constexpr unsigned ALL_LANES = 0xffffffff;

// N values that move in loads and stores of up to 16 bytes.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

// Stores a pack at an aligned address, or as much of it as there is `room` for.
template <class T, int N>
__device__ void store(T* target, const Pack<T, N>& pack, int room) {
  if (room >= N) {
    *reinterpret_cast<Pack<T, N>*>(target) = pack;
    return;
  }
#pragma unroll
  for (int i = 0; i < N - 1; ++i)
    if (i < room) target[i] = pack.at[i];
}

// Loads a pack in the same way.
template <class T, int N>
__device__ void load(Pack<T, N>& pack, const T* source, int room) {
  if (room >= N) {
    pack = *reinterpret_cast<const Pack<T, N>*>(source);
    return;
  }
#pragma unroll
  for (int i = 0; i < N - 1; ++i)
    if (i < room) pack.at[i] = source[i];
}
