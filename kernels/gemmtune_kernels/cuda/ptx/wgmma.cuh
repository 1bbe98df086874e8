// Hopper's warpgroup-wide tensor-core instruction: sums (64×N) += A (64×K) · B (N×K)ᵀ, where
// K is 32 bytes. A compilation uses one width, WGMMA_N.
//
// Thread 32w + 4g + q holds sums[i] at row 16w + g + 8(i / 2 % 2), column 8(i / 4) + 2q + i % 2.
#pragma once
#include "ptx/wgmma_operands.cuh"
#include "types.cuh"

namespace ptx {

// Before the first wgmma, and after ordinary code has touched its registers.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kGroupsLeftPending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(kGroupsLeftPending) : "memory");
}

// Stops the compiler from moving a register's uses across a fence or a wait.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value) :: "memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value) :: "memory"); }

#define SUMS_OF_WIDTH(N) SUMS_##N
#define SUMS(N) SUMS_OF_WIDTH(N)
#define TEXT_OF(TOKEN) #TOKEN
#define TEXT(MACRO) TEXT_OF(MACRO)
#define FIRST_NAMES(A, B, C, D) "%" #A ", %" #B ", %" #C ", %" #D
#define NEXT_NAMES(A, B, C, D) ", " FIRST_NAMES(A, B, C, D)
#define BIND(A, B, C, D) \
  , "+f"(sums[A - 6]), "+f"(sums[B - 6]), "+f"(sums[C - 6]), "+f"(sums[D - 6])

// Inputs are bound as outputs, since only that numbers them before the accumulators.
#define WGMMA(K_AND_TYPES, A_OPERAND, MODIFIERS, ...)                                        \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0;\n"                                     \
               "wgmma.mma_async.sync.aligned.m64n" TEXT(WGMMA_N) K_AND_TYPES                 \
               " {" SUMS(WGMMA_N)(FIRST_NAMES, NEXT_NAMES) "}, " A_OPERAND ", %1, p, 1, 1"   \
               MODIFIERS "; }"                                                               \
               : "+r"(accumulate), "+l"(b), __VA_ARGS__ SUMS(WGMMA_N)(BIND, BIND))

// Both operands in shared memory, as descriptors. Unless `accumulate`, the sums start at zero.
template <Element kElement>
DEVICE void wgmma(float (&sums)[WGMMA_N / 2], u64 a, u64 b, u32 accumulate) {
  u32 unused[3] = {};
#define A_IN_SHARED "+l"(a), "+r"(unused[0]), "+r"(unused[1]), "+r"(unused[2])
  if constexpr (kElement == Element::kBf16) {
    WGMMA("k16.f32.bf16.bf16", "%2", ", 0, 0", A_IN_SHARED);
  } else if constexpr (kElement == Element::kFp16) {
    WGMMA("k16.f32.f16.f16", "%2", ", 0, 0", A_IN_SHARED);
  } else {
    WGMMA("k32.f32.e4m3.e4m3", "%2", "", A_IN_SHARED);
  }
}

// A in registers, laid out as for `mma`. They must not change until the wgmma has been waited for.
template <Element kHalf>
DEVICE void wgmma(float (&sums)[WGMMA_N / 2], u32 (&a)[4], u64 b, u32 accumulate) {
#define A_IN_REGISTERS "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])
  if constexpr (kHalf == Element::kBf16) {
    WGMMA("k16.f32.bf16.bf16", "{%2, %3, %4, %5}", ", 0", A_IN_REGISTERS);
  } else {
    WGMMA("k16.f32.f16.f16", "{%2, %3, %4, %5}", ", 0", A_IN_REGISTERS);
  }
}

}  // namespace ptx
