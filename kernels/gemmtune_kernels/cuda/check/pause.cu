// Processes that share a GPU take turns of a millisecond or two. One thread that keeps reading the
// clock sees the others' turns as pauses.
#include "ptx/clock.cuh"

extern "C" __global__ void longest_pause(u64* pause_ns, u32 watch_ns) {
  const u64 start = ptx::now_ns();
  u64 last = start, longest = 0;
  // A reading takes more than 1 ns, so the count only ends the loop if the clock stands still.
  for (u32 readings = 0; readings < watch_ns && last - start < watch_ns; ++readings) {
    const u64 now = ptx::now_ns();
    longest = max(longest, now - last);
    last = now;
  }
  *pause_ns = longest;
}
