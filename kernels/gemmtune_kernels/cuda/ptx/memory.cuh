// Shared memory, asynchronous copies into it, and global accesses with special caching or order.
#pragma once
#include "types.cuh"

namespace ptx {

// Kernels declare no static shared memory, so the dynamic part keeps this alignment.
DEVICE SharedAddress shared_base() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return SharedAddress(__cvta_generic_to_shared(dynamic_shared));
}

template <class T>
DEVICE T& shared(SharedAddress address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// Copies `valid_bytes` and fills the rest of `kBytes` with zeros.
template <int kBytes>
DEVICE void copy_async(SharedAddress target, const void* source, int valid_bytes = kBytes) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :: "r"(target), "l"(source), "r"(valid_bytes) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :: "r"(target), "l"(source), "n"(kBytes), "r"(valid_bytes) : "memory");
  }
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Covers this thread's copies alone: other threads' need a barrier as well.
template <int kGroupsLeftPending>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(kGroupsLeftPending) : "memory");
}

// Four 8×8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed>
DEVICE void load_matrices(u32 (&fragment)[4], SharedAddress row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(row) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(row) : "memory");
  }
}

// Two 8×8 matrices, addressed by lanes 0 to 15 as above. Needs sm_90.
template <bool kTransposed>
DEVICE void store_matrices(SharedAddress row, u32 first, u32 second) {
  if constexpr (kTransposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                 :: "r"(row), "r"(first), "r"(second) : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};"
                 :: "r"(row), "r"(first), "r"(second) : "memory");
  }
}

// Sixteen bytes that are read once, and so displace nothing in L1. As a read of constant data, the
// compiler could move it across the wait for the previous kernel.
DEVICE Vector<u32, 4> load_streaming(const void* source) {
  Vector<u32, 4> v;
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3]) : "l"(source));
  return v;
}

// Sixteen bytes that another block of this launch wrote, so that L1 must not answer.
DEVICE Vector<float, 4> load_from_l2(const float* source) {
  Vector<float, 4> v;
  asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3]) : "l"(source) : "memory");
  return v;
}

// A word that other blocks change atomically, so that L1 must not answer.
DEVICE u64 load_relaxed(const u64* word) {
  u64 value;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

// Nothing waits for the outcome. The thread's later accesses to the word still come after it.
DEVICE void compare_and_swap(u64* word, u64 expected, u64 desired) {
  asm volatile("{ .reg .b64 before; atom.relaxed.gpu.global.cas.b64 before, [%0], %1, %2; }"
               :: "l"(word), "l"(expected), "l"(desired) : "memory");
}

// Returns the old count. Writes ordered before it are visible to whoever sees the new one.
DEVICE u64 count_arrival(u64* counter) {
  u64 before;
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;"
               : "=l"(before) : "l"(counter) : "memory");
  return before;
}

}  // namespace ptx
