// The launch that makes 8-bit tokens. Zeros fill the last run of a row of codes.
#include "ptx/control.cuh"
#include "ptx/memory.cuh"
#include "quantising.cuh"

using namespace quantising;

constexpr Element kHalf = Element(ELEMENT);
using TokenScale = Scale<Element(CODE)>;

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

  DEVICE TokenScale scale_for(float magnitude) const {
    return TokenScale::of(magnitude, static_scale, power_of_two);
  }

  // Zeros past the end of the row.
  DEVICE Run load(int row, int column) const {
    const u16* source = x + row * x_stride + column;
    if (column + kRun <= aligned_k) return widened<kHalf>(load_run<kRun>(source));
    if (column >= k) return {};
    Vector<u16, kRun> halves;
#pragma unroll
    for (int i = 0; i < kRun; ++i) halves[i] = column + i < k ? source[i] : 0;
    return widened<kHalf>(halves);
  }

  DEVICE void store(int row, int column, const Run& run, TokenScale scale) const {
    if (column >= k) return;
    const i64 stride = ceil_div(k, kRun) * kRun;
    *reinterpret_cast<Codes*>(codes + row * stride + column) = scale.codes(run);
  }
};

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
  const u32 k_blocks = ceil_div(args.k, kRunsPerBlock * kRun);
  const u32 index = blockIdx.x * (blockDim.x / kRunsPerBlock) + threadIdx.x / kRunsPerBlock;
  const int row = index / k_blocks, k_block = index % k_blocks;
  const int part = threadIdx.x % kRunsPerBlock;
  // Lanes past the last row stay for the shuffles.
  const int column = row < args.m ? (k_block * kRunsPerBlock + part) * kRun : args.k;
  ptx::wait_for_previous_kernel();

  const Run run = args.load(row, column);
  const auto scale = args.scale_for(largest_among_lanes<kRunsPerBlock>(largest_magnitude(run)));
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
  const auto scale = args.scale_for(magnitude);

  args.store(row, first_column, first_run, scale);
  for (int column = first_column + step; column < args.k; column += step) {
    args.store(row, column, args.load(row, column), scale);
  }
  if (threadIdx.x == 0 && (row == 0 || args.scale_row_stride)) args.scales[row] = scale.value;
}
