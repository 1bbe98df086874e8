// The shape of a Hopper block's work. `HopperKernel` in Python sets the macros and sizes shared
// memory to match.
#pragma once
#include "blobs/blob.cuh"
#include "scheduler.cuh"

constexpr int kTileM = TILE_M;  // Tokens.
constexpr int kTileN = TILE_N;  // Weight rows.
constexpr int kTileK = TILE_K;

// wgmma's first operand comes in strips of 64 rows, and its second in any multiple of 8. A
// transposed kernel makes the weights the first, so that a few tokens waste little.
constexpr bool kTransposed = TRANSPOSED;
constexpr int kStripRows = 64;
constexpr int kMmaN = WGMMA_N0;
constexpr int kTileWarpgroups = WARPGROUPS;  // Those that share one tile's strips.
constexpr int kTileWarps = kTileWarpgroups * kWarpgroupThreads / kWarpThreads;
constexpr int kStrips = (kTransposed ? kTileN : kTileM) / kStripRows / kTileWarpgroups;
static_assert(kMmaN == (kTransposed ? kTileM : kTileN));

// A transposed tile that lacks tokens may be multiplied by a narrower wgmma.
constexpr int kLeastWidth = WGMMA_N3, kWidthStep = WGMMA_N0 - WGMMA_N1;
constexpr bool kNarrows = kLeastWidth < kMmaN;
static_assert(kTransposed || !kNarrows);
constexpr int kMostNarrowedRows = MOST_NARROWED_ROWS;  // Of a group. Zero is no limit.

// One warpgroup's share of a tile.
using Sums = float[kStrips][kMmaN / 2];

// Blocks that work on neighbouring tiles and multicast the operand that they have in common.
constexpr int kClusterM = CLUSTER_M, kClusterN = CLUSTER_N;
constexpr int kMulticastBlocks = kClusterM * kClusterN;
static_assert(kClusterM == 1 || kClusterN == 1);
static_assert(kClusterM == 1 || !kNarrows, "a cluster's blocks lie whole tiles apart");

using Scheduler = TileScheduler<kTileM * kClusterM, kTileN * kClusterN,
                                kNarrows ? kWidthStep : kTileM * kClusterM>;

// Operands lie in shared memory as slabs, whose rows are one 128-byte swizzle span of k.
constexpr int kSlabRowBytes = 128;
constexpr int kSlabK = kSlabRowBytes * 8 / kBits<kTypeA>;
constexpr int kSlabs = kTileK / kSlabK;
constexpr int kWeightSlabs = kTileK * kBits<kTypeB> / 8 / kSlabRowBytes;
constexpr int kTokenSlabBytes = kTileM * kSlabRowBytes;
constexpr int kWeightSlabBytes = kTileN * kSlabRowBytes;

constexpr int kBlobsPerStrip = kTileK / Blob::kDepth;

// Block scales of one slab of weights: one for each token, then one for each run of weight rows
// that cannot straddle a block (two if gate and up rows alternate within it).
constexpr bool kScalesTokens = kBits<kTypeA> == 8;
constexpr int kScaleRunRows = kTileN % kFp8Block == 0 ? kFp8Block : kTileN & -kTileN;
constexpr int kScalesPerRun = kGated ? 2 : 1;
constexpr int kWeightScales = kTileN / kScaleRunRows * kScalesPerRun;
constexpr int kScaleSlabBytes = (kTileM + 32) * sizeof(float);

constexpr int kStageTokenBytes = kSlabs * kTokenSlabBytes;
constexpr int kStageWeightBytes =
    kInBlobs ? kTileN / kStripRows * kBlobsPerStrip * Blob::kBytes
             : kWeightSlabs * kWeightSlabBytes;
constexpr int kStageScaleBytes = kBlockScaled ? kWeightSlabs * kScaleSlabBytes : 0;
constexpr int kStageBytes = kStageTokenBytes + kStageWeightBytes + kStageScaleBytes;
static_assert(kStageBytes == STAGE_BYTES, "must match hopper.py");

// TMA cannot gather rows or follow a pointer table, so threads copy such operands themselves.
constexpr bool kCopiesTokens = kStridingA == Striding::kIndexed || kTokenTable;
constexpr bool kCopiesWeights = kWeightTable && !kInBlobs;
constexpr bool kCopiesRows = kCopiesTokens || kCopiesWeights;
constexpr int kCopyThreads = COPY_THREADS;
static_assert((kCopyThreads > 0) == (kCopiesRows || kBlockScaled), "must match hopper.py");
static_assert(!kCopiesWeights || kCopyThreads == kWarpgroupThreads);

// The last loading warp drives TMA. Beside a single warp that copies, it does nothing else.
constexpr int kLoaderThreads =
    kCopyThreads == kWarpgroupThreads ? kCopyThreads : kCopyThreads + kWarpThreads;

// The shuffle tells the compiler that a warp agrees on this, which keeps it in uniform registers.
DEVICE u32 warp_index() { return __shfl_sync(~0u, threadIdx.x / kWarpThreads, 0); }
DEVICE u32 lane_index() { return threadIdx.x % kWarpThreads; }

// Where byte `offset` of an aligned tile lies under TMA's swizzle with rows of `kSpanBytes`.
template <int kSpanBytes>
DEVICE u32 swizzled(u32 offset) {
  return offset ^ (offset >> 3 & (kSpanBytes - 16));
}
