// A model of cuda/ptx/wgmma.cuh.
#pragma once
#include "machine.h"

namespace ptx {

using machine::wgmma_commit;
using machine::wgmma_fence;

template <int kGroupsLeftPending>
void wgmma_wait() {
  machine::wgmma_wait(kGroupsLeftPending);
}

inline void pin(float&) {}
inline void pin(int&) {}
inline void pin(u32&) {}

template <Element kElement, class Sum, int kCount>
void wgmma(Sum (&sums)[kCount], u64 a, u64 b, u32 accumulate) {
  constexpr int kWidth = 2 * kCount;
  static_assert(kWidth % 8 == 0 && kWidth <= 256);
  static_assert((kElement == Element::kI8) == (Sum(0.5) == 0));
  static_assert(kElement != Element::kI8 || kWidth <= 32 || kWidth % 16 == 0);
  float* words = reinterpret_cast<float*>(sums);
  machine::wgmma_issue({kElement, kWidth, words, accumulate != 0, b, false, a});
}

template <Element kElement, int kCount>
void wgmma(float (&sums)[kCount], u32 (&a)[4], u64 b, u32 accumulate) {
  constexpr int kWidth = 2 * kCount;
  static_assert(kWidth % 8 == 0 && kWidth <= 256);
  machine::wgmma_issue(
      {kElement, kWidth, sums, accumulate != 0, b, true, 0, {a[0], a[1], a[2], a[3]}});
}

}  // namespace ptx
