// 16-bit activations to e4m3 or int8. A dynamic scale turns the largest magnitude under it into 448
// or 127, and a static one is given. No scale depends on more than one token.
// A thread converts runs of 16 values, and zeros fill the last run of a row of codes.
#include "ops/halves.cuh"
#include "ptx/control.cuh"
#include "ptx/memory.cuh"

constexpr int kRun = 16;
constexpr int kRunsPerBlockScale = 128 / kRun;
constexpr bool kToIntegers = Element(CODE) == Element::kI8;
constexpr float kLargestCode = kToIntegers ? 127.0f : 448.0f;
constexpr float kLeastMagnitude = 1e-30f;  // Keeps the scale of zeros, and its inverse, finite.

using Run = Vector<float, kRun>;

struct Scale {
  float value, inverse;
};

struct QuantiseArgs {
  const u16* x;
  i64 x_stride;
  u8* codes;
  float* scales;
  const float* static_scale;  // Or null.
  int power_of_two;
  int m, k;
  int aligned_k;  // k if the rows of x are 16-byte aligned, and otherwise zero.
  int scale_row_stride, scale_k_stride;

  DEVICE Scale scale_for(float magnitude) const {
    Scale scale = {magnitude / kLargestCode, kLargestCode / magnitude};
    if (!static_scale && !power_of_two) return scale;
    constexpr u32 kMantissa = (1u << 23) - 1;
    const u32 rounded_up = (__float_as_uint(scale.value) + kMantissa) & ~kMantissa;
    scale.value = static_scale ? *static_scale : __uint_as_float(rounded_up);
    return {scale.value, 1.0f / scale.value};
  }

  // Zeros past the end of the row.
  DEVICE Run load(int row, int column) const {
    const u16* source = x + row * x_stride + column;
    if (column + kRun <= aligned_k) return widened(load_run<kRun>(source));
    if (column >= k) return {};
    Vector<u16, kRun> halves;
#pragma unroll
    for (int i = 0; i < kRun; ++i) halves[i] = column + i < k ? source[i] : 0;
    return widened(halves);
  }

  DEVICE void store(int row, int column, const Run& run, Scale scale) const {
    if (column >= k) return;
    Vector<u16, kRun / 2> pairs;
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) {
      const float low = run[2 * i] * scale.inverse, high = run[2 * i + 1] * scale.inverse;
      pairs[i] = kToIntegers ? ptx::pack_i8(low, high) : ptx::pack_e4m3(low, high);
    }
    const i64 stride = ceil_div(k, kRun) * kRun;
    *reinterpret_cast<decltype(pairs)*>(codes + row * stride + column) = pairs;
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
  ptx::wait_for_previous_kernel();

  const Run run = args.load(row, column);
  const Scale scale =
      args.scale_for(largest_among_lanes<kRunsPerBlockScale>(largest_magnitude(run)));
  args.store(row, column, run, scale);
  if (part == 0 && row < args.m) {
    args.scales[i64(k_block) * args.scale_k_stride + row] = scale.value;
  }
}

// A block for each row. A row that the block covers in one step is read only once.
extern "C" __global__ __launch_bounds__(1024) void quantise_rows(
    const __grid_constant__ QuantiseArgs args) {
  const int row = blockIdx.x, first_column = threadIdx.x * kRun, step = blockDim.x * kRun;
  ptx::wait_for_previous_kernel();

  const Run first_run = args.load(row, first_column);
  float magnitude = largest_magnitude(first_run);
  if (!args.static_scale) {
    for (int column = first_column + step; column < args.k; column += step) {
      magnitude = largest_magnitude(args.load(row, column), magnitude);
    }
    magnitude = largest_in_block(magnitude);
  }
  const Scale scale = args.scale_for(magnitude);

  args.store(row, first_column, first_run, scale);
  for (int column = first_column + step; column < args.k; column += step) {
    args.store(row, column, args.load(row, column), scale);
  }
  if (threadIdx.x == 0 && (row == 0 || args.scale_row_stride)) args.scales[row] = scale.value;
}
