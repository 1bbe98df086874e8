// A model of cuda/ptx/mma.cuh.
#pragma once
#include "machine.h"

namespace ptx {

template <Element kHalf>
void mma(float (&sums)[4], const u32 (&a)[4], u32 b_0, u32 b_1) {
  machine::mma(kHalf, sums, a, b_0, b_1);
}

}  // namespace ptx
