// A model of cuda/ptx/control.cuh.
#pragma once
#include "machine.h"

namespace ptx {

inline void named_sync(int barrier, int threads) { machine::named_barrier(barrier, threads, true); }
inline void named_arrive(int barrier, int threads) {
  machine::named_barrier(barrier, threads, false);
}

inline void wait_for_previous_kernel() {}
inline void see_earlier_kernels() {}

inline bool elect_one() {
  machine::warp_sync();
  return threadIdx.x % kWarpThreads == 0;
}

template <int kRegisters>
void shrink_registers() {
  static_assert(kRegisters % 8 == 0 && kRegisters >= 24 && kRegisters <= 256);
  machine::warp_sync();
}
template <int kRegisters>
void grow_registers() {
  shrink_registers<kRegisters>();
}

inline int opaque(int value) { return value; }

}  // namespace ptx
