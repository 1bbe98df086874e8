// Small kernels that show what a launch or a compilation did.
#include "ptx/control.cuh"

#ifndef VALUE
#define VALUE 0
#endif

struct Report {
  int value, blocks, threads, shared_word;
  float factor;
  i64 big;
};

// Touches the last word of its dynamic shared memory.
extern "C" __global__ void report(Report* out, int shared_words, i64 big, float factor) {
  extern __shared__ volatile int shared[];
  ptx::wait_for_previous_kernel();
  if (threadIdx.x + blockIdx.x) return;
  shared[shared_words - 1] = shared_words;
  const int blocks = gridDim.x, threads = blockDim.x;
  *out = {VALUE, blocks, threads, shared[shared_words - 1], factor, big};
}

#ifdef SPILL
// 1024 threads have 64 registers each.
extern "C" __global__ void __launch_bounds__(1024) spill(volatile float* data) {
  float held[128];
#pragma unroll
  for (int i = 0; i < 128; ++i) held[i] = data[i];
#pragma unroll
  for (int i = 0; i < 128; ++i) data[i] = held[127 - i];
}
#endif

#ifdef IGNORED_BUDGET
extern "C" __global__ void __launch_bounds__(384) budget() { ptx::shrink_registers<40>(); }
#endif
