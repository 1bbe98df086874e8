// 16-bit activations to e4m3, scaled so that the largest magnitude under each scale becomes 448.
// A thread converts runs of 16 values. k is a multiple of that, and rows are 16-byte aligned.
#include "ops/halves.cuh"
#include "ptx/control.cuh"
#include "ptx/memory.cuh"

constexpr int kRun = 16;
constexpr int kRunsPerBlockScale = 128 / kRun;
constexpr float kLargestE4m3 = 448.0f;
constexpr float kLeastMagnitude = 1e-30f;  // Keeps the scale of zeros, and its inverse, finite.

using Run = Vector<float, kRun>;

struct QuantiseArgs {
  const u16* x;
  i64 x_stride;
  u8* codes;
  float* scales;
  float* maxima;  // From `find_maxima`, where one scale serves all rows.
  int maxima_count, m, k, scale_pitch;

  // Zeros past the end of the row.
  DEVICE Run load(int row, int column) const {
    return column < k ? widened(load_run<kRun>(x + row * x_stride + column)) : Run{};
  }

  DEVICE void store(int row, int column, const Run& run, float magnitude) const {
    if (column >= k) return;
    const float inverse_scale = kLargestE4m3 / magnitude;
    Vector<u16, kRun / 2> pairs;
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) {
      pairs[i] = ptx::pack_e4m3(run[2 * i] * inverse_scale, run[2 * i + 1] * inverse_scale);
    }
    *reinterpret_cast<decltype(pairs)*>(codes + i64(row) * k + column) = pairs;
  }
};

DEVICE float largest_magnitude(const Run& run, float so_far = kLeastMagnitude) {
#pragma unroll
  for (int i = 0; i < kRun; ++i) so_far = fmaxf(so_far, fabsf(run[i]));
  return so_far;
}

template <int kLanes>
DEVICE float largest_among_lanes(float value) {
#pragma unroll
  for (int bit = 1; bit < kLanes; bit *= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, bit));
  return value;
}

// May be called once: it needs a float of shared memory for each warp, and does not free them.
DEVICE float largest_in_block(float value) {
  const auto slot = [](int warp) -> float& {
    return ptx::shared<float>(ptx::shared_base() + 4 * warp);
  };
  const int lane = threadIdx.x % kWarpThreads;
  value = largest_among_lanes<kWarpThreads>(value);
  if (lane == 0) slot(threadIdx.x / kWarpThreads) = value;
  __syncthreads();
  return largest_among_lanes<kWarpThreads>(lane * kWarpThreads < blockDim.x ? slot(lane) : 0.0f);
}

// A scale for each 128 values of a row, which eight lanes share.
extern "C" __global__ void quantise_blocks(const __grid_constant__ QuantiseArgs args) {
  const u32 k_blocks = ceil_div(args.k, kRunsPerBlockScale * kRun);
  const u32 index =
      blockIdx.x * (blockDim.x / kRunsPerBlockScale) + threadIdx.x / kRunsPerBlockScale;
  const int row = index / k_blocks, k_block = index % k_blocks;
  const int part = threadIdx.x % kRunsPerBlockScale;
  // Lanes past the last row stay for the shuffles.
  const int column = row < args.m ? (k_block * kRunsPerBlockScale + part) * kRun : args.k;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();

  const Run run = args.load(row, column);
  const float magnitude = largest_among_lanes<kRunsPerBlockScale>(largest_magnitude(run));
  args.store(row, column, run, magnitude);
  if (part == 0 && row < args.m) {
    args.scales[i64(k_block) * args.scale_pitch + row] = magnitude / kLargestE4m3;
  }
}

// A block for each row, with the row's own scale or else that of `maxima`. A row that the block
// covers in one step is read only once.
extern "C" __global__ __launch_bounds__(1024) void quantise_rows(
    const __grid_constant__ QuantiseArgs args) {
  const int row = blockIdx.x, first_column = threadIdx.x * kRun, step = blockDim.x * kRun;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();

  const Run first_run = args.load(row, first_column);
  float magnitude = largest_magnitude(first_run);
  if (args.maxima) {
    for (int i = threadIdx.x; i < args.maxima_count; i += blockDim.x) {
      magnitude = fmaxf(magnitude, args.maxima[i]);
    }
  } else {
    for (int column = first_column + step; column < args.k; column += step) {
      magnitude = largest_magnitude(args.load(row, column), magnitude);
    }
  }
  magnitude = largest_in_block(magnitude);

  args.store(row, first_column, first_run, magnitude);
  for (int column = first_column + step; column < args.k; column += step) {
    args.store(row, column, args.load(row, column), magnitude);
  }
  if (threadIdx.x == 0 && (row == 0 || !args.maxima)) args.scales[row] = magnitude / kLargestE4m3;
}

// Each block finds the largest magnitude in its share of the rows.
extern "C" __global__ __launch_bounds__(1024) void find_maxima(
    const __grid_constant__ QuantiseArgs args) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();

  float magnitude = 0.0f;
  for (int row = blockIdx.x; row < args.m; row += gridDim.x) {
    for (int column = threadIdx.x * kRun; column < args.k; column += blockDim.x * kRun) {
      magnitude = largest_magnitude(args.load(row, column), magnitude);
    }
  }
  magnitude = largest_in_block(magnitude);
  if (threadIdx.x == 0) args.maxima[blockIdx.x] = magnitude;
}
