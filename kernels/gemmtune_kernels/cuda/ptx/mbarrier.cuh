// Shared-memory barriers. A phase ends when pending arrivals and pending bytes both reach zero.
#pragma once
#include "types.cuh"

namespace ptx {

DEVICE void init_barrier(SharedAddress barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals) : "memory");
}

// After initialising, and before the block or cluster sync that precedes any use.
DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE void arrive(SharedAddress barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}

// `barrier` comes from `in_block`.
DEVICE void arrive_remote(SharedAddress barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" :: "r"(barrier) : "memory");
}

// Count whole boxes, out-of-bounds parts included: too many bytes hang, too few race.
DEVICE void arrive_expecting(SharedAddress barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :: "r"(barrier), "r"(bytes) : "memory");
}

// Arrives once this thread's earlier `copy_async` calls have landed.
DEVICE void arrive_after_copies(SharedAddress barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(barrier) : "memory");
}

// Whether the phase of this parity has ended.
DEVICE bool has_ended(SharedAddress barrier, u32 parity) {
  u32 ended;
  asm volatile(
      "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\n"
      "selp.u32 %0, 1, 0, p; }"
      : "=r"(ended) : "r"(barrier), "r"(parity) : "memory");
  return ended;
}

// Returns once the phase of this parity has ended. SPIN_LIMIT turns a hang into a trap; it is
// for development, since a dependent launch may rightly wait for any length of time.
DEVICE void wait(SharedAddress barrier, u32 parity) {
#ifdef SPIN_LIMIT
  asm volatile(
      "{ .reg .pred p; .reg .u32 tries; mov.u32 tries, 0;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra done;\n"
      "add.u32 tries, tries, 1; setp.lt.u32 p, tries, %2; @p bra retry; trap;\n"
      "done: }"
      :: "r"(barrier), "r"(parity), "n"(SPIN_LIMIT) : "memory");
#else
  asm volatile(
      "{ .reg .pred p;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra retry; }"
      :: "r"(barrier), "r"(parity) : "memory");
#endif
}

}  // namespace ptx
