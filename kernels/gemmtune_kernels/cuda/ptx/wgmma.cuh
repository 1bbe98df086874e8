// Hopper's warpgroup-wide tensor-core instruction: sums (64×N) += A (64×K) · B (N×K)ᵀ, where
// K is 32 bytes. The macros WGMMA_N0 to WGMMA_N3 are the widths that a compilation may use.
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
DEVICE void pin(int& value) { asm volatile("" : "+r"(value) :: "memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value) :: "memory"); }

#define SUMS_OF_WIDTH(N) SUMS_##N
#define SUMS(N) SUMS_OF_WIDTH(N)
#define TEXT_OF(TOKEN) #TOKEN
#define TEXT(MACRO) TEXT_OF(MACRO)
#define FIRST_NAMES(A, B, C, D) "%" #A ", %" #B ", %" #C ", %" #D
#define NEXT_NAMES(A, B, C, D) ", " FIRST_NAMES(A, B, C, D)
#define BIND(KIND, A, B, C, D) \
  , KIND(sums[A - 6]), KIND(sums[B - 6]), KIND(sums[C - 6]), KIND(sums[D - 6])
#define FLOATS(...) BIND("+f", __VA_ARGS__)
#define INTEGERS(...) BIND("+r", __VA_ARGS__)

// Inputs are bound as outputs, since only that numbers them before the accumulators.
#define WGMMA_OF_WIDTH(N, K_AND_TYPES, KIND, A_OPERAND, MODIFIERS, ...)                    \
  if constexpr (2 * kCount == N)                                                           \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0;\n"                                   \
               "wgmma.mma_async.sync.aligned.m64n" TEXT(N) K_AND_TYPES                     \
               " {" SUMS(N)(FIRST_NAMES, NEXT_NAMES) "}, " A_OPERAND ", %1, p" MODIFIERS   \
               "; }"                                                                       \
               : "+r"(accumulate), "+l"(b), __VA_ARGS__ SUMS(N)(KIND, KIND))
#define WGMMA(...)                            \
  WGMMA_OF_WIDTH(WGMMA_N0, __VA_ARGS__);      \
  else WGMMA_OF_WIDTH(WGMMA_N1, __VA_ARGS__); \
  else WGMMA_OF_WIDTH(WGMMA_N2, __VA_ARGS__); \
  else WGMMA_OF_WIDTH(WGMMA_N3, __VA_ARGS__); \
  else static_assert(kCount == 0, "no macro names this width")

// Both operands in shared memory, as descriptors. Unless `accumulate`, the sums start at zero.
// They are floats, except that int8 operands have integer sums.
template <Element kElement, class Sum, int kCount>
DEVICE void wgmma(Sum (&sums)[kCount], u64 a, u64 b, u32 accumulate) {
  u32 unused[3] = {};
#define A_IN_SHARED "+l"(a), "+r"(unused[0]), "+r"(unused[1]), "+r"(unused[2])
  if constexpr (kElement == Element::kBf16) {
    WGMMA("k16.f32.bf16.bf16", FLOATS, "%2", ", 1, 1, 0, 0", A_IN_SHARED);
  } else if constexpr (kElement == Element::kFp16) {
    WGMMA("k16.f32.f16.f16", FLOATS, "%2", ", 1, 1, 0, 0", A_IN_SHARED);
  } else if constexpr (kElement == Element::kE4m3) {
    WGMMA("k32.f32.e4m3.e4m3", FLOATS, "%2", ", 1, 1", A_IN_SHARED);
  } else {
    WGMMA("k32.s32.s8.s8", INTEGERS, "%2", "", A_IN_SHARED);
  }
}

// A in registers, laid out as for `mma`; in FP8, a[r] holds k = 16(r / 2) + 4q + {0, 1, 2, 3}.
// They must not change until the wgmma has been waited for.
template <Element kElement, int kCount>
DEVICE void wgmma(float (&sums)[kCount], u32 (&a)[4], u64 b, u32 accumulate) {
#define A_IN_REGISTERS "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])
  if constexpr (kElement == Element::kBf16) {
    WGMMA("k16.f32.bf16.bf16", FLOATS, "{%2, %3, %4, %5}", ", 1, 1, 0", A_IN_REGISTERS);
  } else if constexpr (kElement == Element::kFp16) {
    WGMMA("k16.f32.f16.f16", FLOATS, "{%2, %3, %4, %5}", ", 1, 1, 0", A_IN_REGISTERS);
  } else {
    WGMMA("k32.f32.e4m3.e4m3", FLOATS, "{%2, %3, %4, %5}", ", 1, 1", A_IN_REGISTERS);
  }
}

}  // namespace ptx
