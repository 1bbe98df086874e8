// Processes that share a GPU take turns of a millisecond or two. One thread that keeps reading the
// clock sees the others' turns as pauses.

__device__ unsigned long long now_ns() {
  unsigned long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

extern "C" __global__ void longest_pause(unsigned long long* pause_ns, unsigned watch_ns) {
  const unsigned long long start = now_ns();
  unsigned long long last = start, longest = 0;
  // A reading takes more than 1 ns, so the count only ends the loop if the clock stands still.
  for (unsigned readings = 0; readings < watch_ns && last - start < watch_ns; ++readings) {
    const unsigned long long now = now_ns();
    longest = max(longest, now - last);
    last = now;
  }
  *pause_ns = longest;
}
