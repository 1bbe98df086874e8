// When each block of a launch reached each of its stages, for `benchmarks/timeline.py`.
// Without TIMELINE_BLOCKS, all of this compiles to nothing.
#pragma once
#include "hopper/ring.cuh"
#ifdef TIMELINE_BLOCKS
#include "ptx/clock.cuh"
#endif

namespace timeline {

enum Event { kEntry, kFirstByte, kLastByte, kSummed, kExit, kEvents };

#ifdef TIMELINE_BLOCKS
constexpr int kMostWarps = 32;

// For each block: the time in ns at which each warp reached each event, and then its SM.
extern "C" __device__ u64 timeline_marks[TIMELINE_BLOCKS][kEvents + 1][kMostWarps] = {};

DEVICE void mark(Event event) {
  const u64 time_ns = ptx::now_ns();
  if (lane_index() == 0) timeline_marks[blockIdx.x][event][threadIdx.x / kWarpThreads] = time_ns;
  if (event == kEntry && threadIdx.x == 0) timeline_marks[blockIdx.x][kEvents][0] = ptx::sm_index();
}

DEVICE void mark_first_byte(const Ring& ring) {
  ring.wait_until_full();
  mark(kFirstByte);
}

// `ring` stands at its first stage.
DEVICE void mark_last_byte(Ring ring, int steps) {
  ring.skip(steps - 1);
  ring.wait_until_full();
  mark(kLastByte);
}
#else
DEVICE void mark(Event) {}
DEVICE void mark_first_byte(const Ring&) {}
DEVICE void mark_last_byte(const Ring&, int) {}
#endif

}  // namespace timeline
