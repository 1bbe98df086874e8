// A prefix sum across the lanes of a warp.
#pragma once
#include "types.cuh"

// Each lane gets its own value plus those of all earlier lanes.
DEVICE int warp_running_sum(int value) {
  const int lane = threadIdx.x % kWarpThreads;
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const int earlier = __shfl_up_sync(~0u, value, distance);
    if (lane >= distance) value += earlier;
  }
  return value;
}
