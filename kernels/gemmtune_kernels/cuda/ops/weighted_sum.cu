// Each token's experts' outputs, weighted and summed in fp32 in the order of its choices.
// A thread sums RUN neighbouring columns.
#include "ops/halves.cuh"
#include "ptx/control.cuh"

struct SumArgs {
  const u16* rows;
  const int* positions;
  const void* weights;
  u16* out;
  i64 row_stride, out_stride;
  Element weight_type;
  int top_k, n, blocks_per_token;

  DEVICE float weight(int choice) const {
    if (weight_type == Element::kFp32) return static_cast<const float*>(weights)[choice];
    const u16 bits = static_cast<const u16*>(weights)[choice];
    return weight_type == Element::kBf16 ? ptx::low_to_float<Element::kBf16>(bits)
                                         : ptx::low_to_float<Element::kFp16>(bits);
  }
};

extern "C" __global__ void weighted_sum(const __grid_constant__ SumArgs args) {
  constexpr int kLoadsInFlight = 8;
  const int token = blockIdx.x / args.blocks_per_token;
  const int column = (blockIdx.x % args.blocks_per_token * blockDim.x + threadIdx.x) * RUN;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if (column >= args.n) return;

  float sums[RUN] = {};
  const int end = (token + 1) * args.top_k;
  for (int first = token * args.top_k; first < end; first += kLoadsInFlight) {
    int rows[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) rows[i] = first + i < end ? args.positions[first + i] : -1;

    // An expert that lives elsewhere adds zero, whatever its weight.
    Vector<u16, RUN> runs[kLoadsInFlight] = {};
    float weights[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (rows[i] >= 0) runs[i] = load_run<RUN>(args.rows + rows[i] * args.row_stride + column);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (rows[i] >= 0) weights[i] = args.weight(first + i);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const auto values = widened(runs[i]);
#pragma unroll
      for (int j = 0; j < RUN; ++j) sums[j] = fmaf(weights[i], values[j], sums[j]);
    }
  }

  Vector<u16, RUN> rounded;
#pragma unroll
  for (int j = 0; j < RUN; ++j) rounded[j] = u16(ptx::pack<kHalf>(sums[j], 0.0f));
  *reinterpret_cast<decltype(rounded)*>(args.out + token * args.out_stride + column) = rounded;
}
