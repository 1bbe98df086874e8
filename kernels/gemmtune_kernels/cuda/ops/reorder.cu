// Gathers each token's 16-bit values in the order of a weight's columns. With groups, each row
// takes its own expert's order, and rows may be gathered too. No index can lead out of bounds.
#include "ptx/control.cuh"
#include "types.cuh"

constexpr int kRun = 8;

struct ReorderArgs {
  const u16* x;
  i64 x_stride;
  u16* out;  // Its rows are padded to whole runs.
  const int* order;
  const int* offsets;  // Or null, as `indices` may be.
  const int* indices;
  int m, k, groups, source_rows;
};

// The last group that starts at or before the row.
DEVICE int group_of(const ReorderArgs& args, int row) {
  int first = 0, count = args.offsets ? args.groups : 1;
  for (; count > 1; count -= count / 2) {
    if (args.offsets[first + count / 2] <= row) first += count / 2;
  }
  return first;
}

extern "C" __global__ void reorder(const __grid_constant__ ReorderArgs args) {
  const u32 runs = ceil_div(args.k, kRun), blocks_per_row = ceil_div(runs, blockDim.x);
  const u32 row = blockIdx.x / blocks_per_row;
  const u32 run = blockIdx.x % blocks_per_row * blockDim.x + threadIdx.x, last = args.k - 1;

  // The order is part of the weight, so it may be read early. The offsets may not.
  if (args.offsets) ptx::wait_for_previous_kernel();
  const int* order = args.order + i64(group_of(args, row)) * args.k;
  u32 columns[kRun];
#pragma unroll
  for (int i = 0; i < kRun; ++i) columns[i] = order[min(run * kRun + i, last)];
  ptx::wait_for_previous_kernel();
  if (run >= runs) return;

  const u32 source_row = args.indices ? min(u32(args.indices[row]), args.source_rows - 1u) : row;
  const u16* source = args.x + source_row * args.x_stride;
  Vector<u16, kRun> values;
#pragma unroll
  for (int i = 0; i < kRun; ++i) values[i] = source[min(columns[i], last)];
  reinterpret_cast<decltype(values)*>(args.out)[i64(row) * runs + run] = values;
}
