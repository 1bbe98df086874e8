// The part of CUDA C++ that the kernels use.
#pragma once
#include "machine.h"

#define __global__
#define __host__
#define __grid_constant__
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)

extern "C" float erff(float), expf(float), fabsf(float), fmaf(float, float, float),
    fmaxf(float, float), fminf(float, float), rintf(float), sqrtf(float), tanhf(float);

template <class A, class B>
constexpr auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B>
constexpr auto max(A a, B b) { return a > b ? a : b; }

inline float __expf(float x) { return expf(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fdiv_rn(float x, float y) { return x / y; }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }

inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __popc(u32 bits) { return __builtin_popcount(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }

inline u32 __byte_perm(u32 low, u32 high, u32 selector) {
  const u64 bytes = u64(high) << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= u32(u8(bytes >> 8 * (selector >> 4 * i & 7))) << 8 * i;
  return result;
}

template <class T>
T __ldg(const T* address) { return *address; }

// Fibers switch only inside the machine, so every plain update is atomic and ordered.
template <class T>
T atomicAdd(T* address, T value) { return (*address += value) - value; }
inline void __threadfence() {}
inline void __trap() { machine::fail("trap"); }

inline void __syncthreads() { machine::block_sync(); }
inline void __syncwarp(u32 mask = ~0u) { machine::warp_sync(mask); }

template <class T>
T __shfl_sync(u32 mask, T value, int lane, int width = kWarpThreads) {
  const int first_lane = threadIdx.x % kWarpThreads & -width;
  u64 bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = machine::shuffle(mask, bits, first_lane + (lane & (width - 1)));
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
T __shfl_up_sync(u32 mask, T value, int distance, int width = kWarpThreads) {
  const int lane = threadIdx.x % width;
  return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane, width);
}

template <class T>
T __shfl_down_sync(u32 mask, T value, int distance, int width = kWarpThreads) {
  const int lane = threadIdx.x % width;
  return __shfl_sync(mask, value, lane + distance < width ? lane + distance : lane, width);
}

template <class T>
T __shfl_xor_sync(u32 mask, T value, int lane_bits) {
  return __shfl_sync(mask, value, threadIdx.x ^ lane_bits);
}

inline u32 __match_any_sync(u32 mask, u32 value) {
  const auto values = machine::warp_gather(mask, value);
  u32 same = 0;
  for (int lane = 0; lane < kWarpThreads; ++lane) same |= u32(values[lane] == value) << lane;
  return same & mask;
}

inline u32 __ballot_sync(u32 mask, bool vote) {
  const auto votes = machine::warp_gather(mask, vote);
  u32 ballot = 0;
  for (int lane = 0; lane < kWarpThreads; ++lane) ballot |= votes[lane] << lane;
  return ballot;
}

inline bool __any_sync(u32 mask, bool vote) { return __ballot_sync(mask, vote); }
inline bool __all_sync(u32 mask, bool vote) { return !__ballot_sync(mask, !vote); }
