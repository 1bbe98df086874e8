// The warp-wide tensor-core instruction of sm_80 and later.
#pragma once
#include "types.cuh"

namespace ptx {

// sums (16×8) += a (16×16) · b (16×8). With g = lane / 4 and q = lane % 4:
//   a[r]     row g + 8(r % 2),  k = 8(r / 2) + 2q + {0, 1}
//   b_r      column g,          k = 8r + 2q + {0, 1}
//   sums[i]  row g + 8(i / 2),  column 2q + i % 2
template <Element kHalf>
DEVICE void mma(float (&sums)[4], const u32 (&a)[4], u32 b_0, u32 b_1) {
#define MMA(TYPE)                                                             \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "          \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"       \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])            \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_0), "r"(b_1))
  if constexpr (kHalf == Element::kBf16) {
    MMA("bf16");
  } else {
    MMA("f16");
  }
#undef MMA
}

}  // namespace ptx
