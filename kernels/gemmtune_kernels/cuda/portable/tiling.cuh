// How a block's tile is cut into the 16×16 fragments that its warps multiply.
#pragma once
#include "gemm_args.cuh"

constexpr int kTileM = TILE_M, kTileN = TILE_N, kTileK = TILE_K;
constexpr int kWarpsM = WARPS_M, kWarpsN = WARPS_N;
constexpr int kStages = STAGES;
constexpr bool kWholeSteps = WHOLE_STEPS;  // Whether kTileK divides k.

constexpr int kWarps = kWarpsM * kWarpsN;
constexpr int kThreads = kWarps * kWarpThreads;

// A step of the pipeline covers kTileK, in slices one fragment deep.
constexpr int kFragment = 16;
constexpr int kSlices = kTileK / kFragment;

// Warps take fragments in turn, so the i-th fragments of all warps make one band of the tile.
constexpr int kBandRows = kWarpsM * kFragment, kBandColumns = kWarpsN * kFragment;
constexpr int kFragmentsM = kTileM / kBandRows, kFragmentsN = kTileN / kBandColumns;

DEVICE u32 lane_index() { return threadIdx.x % kWarpThreads; }
DEVICE u32 warp_row() { return threadIdx.x / kWarpThreads / kWarpsN * kFragment; }
DEVICE u32 warp_column() { return threadIdx.x / kWarpThreads % kWarpsN * kFragment; }

// One slice of each operand. Weight registers 2h and 2h + 1 hold half h of a fragment's columns.
using TokenFragments = u32[kFragmentsM][4];
using WeightFragments = u32[kFragmentsN][4];

// A thread's share of the tile's sums, by fragment row, fragment column and half of its columns.
using Sums = float[kFragmentsM][kFragmentsN][2][4];
