// Each token's experts' outputs, weighted and summed in fp32 in the order of its choices.
// A thread sums RUN neighbouring columns.
#include "ops/halves.cuh"
#include "ptx/control.cuh"

// A row is 16-bit like the sum, or fp32 and read as twice as many halves.
constexpr int kHalvesPerValue = Element(ROW_ELEMENT) == Element::kFp32 ? 2 : 1;
using Run = Vector<u16, RUN * kHalvesPerValue>;

DEVICE float value_of(const Run& run, int i) {
  const u32 low = run[kHalvesPerValue * i], high = run[kHalvesPerValue * (i + 1) - 1];
  return kHalvesPerValue == 1 ? ptx::low_to_float<kHalf>(low) : __uint_as_float(high << 16 | low);
}

struct SumArgs {
  const u16* rows;
  const int* positions;
  const u16* weights;  // An fp32 weight is read as two halves.
  u16* out;
  i64 row_stride, out_stride;
  Element weight_type;
  int top_k, n, blocks_per_token;

  // Without branches, which would make each load wait for the one before.
  DEVICE float weight(int choice) const {
    const int wide = weight_type == Element::kFp32;
    const u32 low = weights[choice << wide], high = weights[(choice << wide) + wide];
    const float as_fp16 = ptx::low_to_float<Element::kFp16>(low);
    return weight_type == Element::kFp16 ? as_fp16 : __uint_as_float(high << 16 | low * wide);
  }
};

// Asking for few resident blocks leaves the compiler the registers to keep all loads in flight.
extern "C" __global__ __launch_bounds__(128, 4) void weighted_sum(
    const __grid_constant__ SumArgs args) {
  constexpr int kLoadsInFlight = 8 / kHalvesPerValue;
  const int token = blockIdx.x / args.blocks_per_token;
  const int column = (blockIdx.x % args.blocks_per_token * blockDim.x + threadIdx.x) * RUN;
  if (column >= args.n) return;
  if (args.top_k == 0) ptx::wait_for_previous_kernel();  // Otherwise the loop does.
  ptx::see_earlier_kernels();

  float sums[RUN] = {};
  const int end = (token + 1) * args.top_k;
  for (int first = token * args.top_k; first < end; first += kLoadsInFlight) {
    int rows[kLoadsInFlight];
    float weights[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int row = args.positions[min(first + i, end - 1)];
      rows[i] = first + i < end ? row : -1;
    }
    ptx::wait_for_previous_kernel();  // The positions are older than it is.
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) weights[i] = args.weight(min(first + i, end - 1));
    Run runs[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const u16* source = args.rows + (rows[i] * args.row_stride + column) * kHalvesPerValue;
      if (rows[i] >= 0) runs[i] = load_run<RUN * kHalvesPerValue>(source);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      // An expert that lives elsewhere adds zero, even if its weight is not a number.
      const float weight = rows[i] >= 0 ? weights[i] : 0.0f;
#pragma unroll
      for (int j = 0; j < RUN; ++j) sums[j] = fmaf(weight, value_of(runs[i], j), sums[j]);
    }
  }

  Vector<u16, RUN> rounded;
#pragma unroll
  for (int j = 0; j < RUN; ++j) rounded[j] = u16(ptx::pack<kHalf>(sums[j], 0.0f));
  *reinterpret_cast<decltype(rounded)*>(args.out + token * args.out_stride + column) = rounded;
}
