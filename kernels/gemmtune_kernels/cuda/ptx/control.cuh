// Named barriers, dependent launch and register budgets.
#pragma once
#include "types.cuh"

namespace ptx {

// Barrier 0 belongs to __syncthreads. `threads` counts those that sync and those that arrive.
DEVICE void named_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" :: "r"(barrier), "r"(threads) : "memory");
}
DEVICE void named_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" :: "r"(barrier), "r"(threads) : "memory");
}

// Under programmatic dependent launch a kernel starts early. Until this returns it may write
// nothing global, and read only constant weights or what `see_earlier_kernels` allows. Otherwise it
// returns at once.
//
// It then lets the next kernel start. Any sooner, that one could overlap our predecessor too, and
// other libraries assume that only the kernel just before theirs is still running.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Before that wait, this lets a thread read what was written before the previous kernel began, if
// that kernel keeps the rule above. It drops whatever older values L1 may hold.
DEVICE void see_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.acquire.gpu;" ::: "memory");
#endif
}

// True in one lane of a converged warp. Unlike `lane == 0`, it tells the compiler so.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// The same value, but unknown to the compiler, which then cannot tie up registers by working out
// ahead of time what follows from it.
DEVICE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Whole warpgroups call these. They need __launch_bounds__ with its second argument.
template <int kRegisters>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(kRegisters));
}
template <int kRegisters>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(kRegisters));
}

}  // namespace ptx
