// When each block of a launch reached each of its stages, for `benchmarks/timeline.py`.
// Without TIMELINE_BLOCKS, all of this compiles to nothing.
#pragma once
#include "hopper/ring.cuh"

namespace timeline {

enum Event { kEntry, kFirstByte, kLastByte, kSummed, kExit, kEvents };

#ifdef TIMELINE_BLOCKS
// For each block: the time in ns at which each warp reached each event, and then its SM.
extern "C" __device__ u64 timeline_marks[TIMELINE_BLOCKS][kEvents + 1][32] = {};

DEVICE void mark(Event event) {
  u64 now_ns;
  u32 sm;
  asm volatile("mov.u64 %0, %globaltimer; mov.u32 %1, %smid;" : "=l"(now_ns), "=r"(sm) :: "memory");
  if (lane_index() == 0) timeline_marks[blockIdx.x][event][threadIdx.x / kWarpThreads] = now_ns;
  if (event == kEntry && threadIdx.x == 0) timeline_marks[blockIdx.x][kEvents][0] = sm;
}

DEVICE void mark_first_byte(const Ring& ring) {
  ring.wait_until_full();
  mark(kFirstByte);
}

// `ring` is the loader's, which stands just past the last stage that it filled.
DEVICE void mark_last_byte(Ring ring) {
  ring.retreat();
  ring.wait_until_full();
  mark(kLastByte);
}
#else
DEVICE void mark(Event) {}
DEVICE void mark_first_byte(const Ring&) {}
DEVICE void mark_last_byte(const Ring&) {}
#endif

}  // namespace timeline
