// Where and when a thread is running.
#pragma once
#include "types.cuh"

namespace ptx {

// One clock for the whole GPU.
DEVICE u64 now_ns() {
  u64 time_ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time_ns) :: "memory");
  return time_ns;
}

DEVICE u32 sm_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(index));
  return index;
}

}  // namespace ptx
