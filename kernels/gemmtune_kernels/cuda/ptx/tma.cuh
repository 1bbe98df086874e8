// The tensor memory accelerator. One thread issues a copy; a barrier counts its bytes.
#pragma once
#include "types.cuh"

namespace ptx {

enum class L2Policy : u64 { kNormal = 0x1000000000000000, kEvictFirst = 0x12F0000000000000 };

DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory");
}

DEVICE void load_box(SharedAddress target, const TensorMap& map, int column, int row,
                     SharedAddress barrier, L2Policy policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;"
      :: "r"(target), "l"(&map), "r"(column), "r"(row), "r"(barrier), "l"(u64(policy)) : "memory");
}

// The box lands, and is counted, at the same addresses in every block of `rank_mask`.
DEVICE void multicast_box(SharedAddress target, const TensorMap& map, int column, int row,
                          SharedAddress barrier, L2Policy policy, u16 rank_mask) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;"
      :: "r"(target), "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"(rank_mask),
         "l"(u64(policy)) : "memory");
}

// Addresses and size are multiples of 16 bytes.
DEVICE void load_bytes(SharedAddress target, const void* source, int bytes, SharedAddress barrier,
                       L2Policy policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;"
      :: "r"(target), "l"(source), "r"(bytes), "r"(barrier), "l"(u64(policy)) : "memory");
}

// Between ordinary writes to shared memory and TMA or wgmma reading them.
DEVICE void fence_for_async_reads() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Clips at the tensor's bounds.
DEVICE void store_box(const TensorMap& map, int column, int row, SharedAddress source) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
               :: "l"(&map), "r"(column), "r"(row), "r"(source) : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once this thread's older stores have read their source, which may then be reused.
template <int kGroupsLeftPending>
DEVICE void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(kGroupsLeftPending) : "memory");
}

}  // namespace ptx
