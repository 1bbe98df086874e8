// Clusters of blocks, which lie along x, and their distributed shared memory.
#pragma once
#include "types.cuh"

namespace ptx {

DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Every thread that has not exited arrives, then waits. Arriving orders no memory accesses.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same shared address in another block, which must have started and must not have exited.
DEVICE SharedAddress in_block(SharedAddress address, int rank) {
  SharedAddress remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

// Stores 16 bytes in another block and counts them on a barrier there. Both come from `in_block`.
DEVICE void send(SharedAddress target, const float* values, SharedAddress barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [%0], {%1, %2, %3, %4}, [%5];"
      :: "r"(target), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(barrier)
      : "memory");
}

}  // namespace ptx
