// The ways in which one tile's operands reach a stage. Each source has two halves: `request`,
// which one thread calls to start `requested_bytes` of TMA, and `copy`, which many call.
#pragma once
#include "hopper/choice_sorter.cuh"
#include "ptx/cluster.cuh"
#include "ptx/control.cuh"
#include "ptx/memory.cuh"
#include "ptx/tma.cuh"
#include "scheduler.cuh"

// The loading warps follow whole warpgroups that multiply.
DEVICE u32 loader_thread() { return threadIdx.x % kWarpgroupThreads; }

// Never zero, so that the sources that a problem does not use still compile.
constexpr int kTokenThreads = kCopyThreads ? kCopyThreads : kWarpThreads;

// A warp that only drives TMA should not wait for indices before it asks for the first weights.
DEVICE bool in_copying_warp() { return int(loader_thread()) < kCopyThreads; }

// Weights that only one tile reads should not push anything else out of L2.
DEVICE ptx::L2Policy weight_policy(const Tile& tile) {
  const bool read_once = tile.group_rows <= kTileM * kClusterM;
  return read_once ? ptx::L2Policy::kEvictFirst : ptx::L2Policy::kNormal;
}

// TMA takes far longer over a row that is out of bounds than over one that it reads. So without
// groups the last box of tokens has a map of its own, whose box ends where they do.
struct OperandMaps {
  const TensorMap &tokens, &last_tokens, &weights;
};

struct Source {
  DEVICE Source() {}
  DEVICE Source(const OperandMaps&, const GemmArgs&, const Tile&) {}
  DEVICE int requested_bytes() const { return 0; }
  DEVICE void request(SharedAddress target, int step, SharedAddress barrier) const {}
  DEVICE void copy(SharedAddress target, int step) const {}
};

// Rows of a tensor map. Each of `kSharers` blocks fetches its share of them for all.
//
// The map's axes are k, the rows and, if `kStacked`, the groups. With `kInterleaves` the rows take
// three axes, so that a box of a [gate; up] matrix lands interleaved: the rows of a run, gate or
// up, and the runs.
template <Element kElement, int kRows, int kSharers, bool kInterleaves = false,
          bool kStacked = false>
struct BoxSource : Source {
  static constexpr int kSlabK = kSlabRowBytes * 8 / kBits<kElement>, kSlabs = kTileK / kSlabK;
  static constexpr int kShareRows = kRows / kSharers;
  static_assert(kShareRows % 8 == 0, "a share must be whole swizzle patterns");
  static constexpr int kRowsPerIndex = kInterleaves ? 2 * kGateInterleave : 1;
  static_assert(kShareRows % kRowsPerIndex == 0, "a share must be whole runs of gate and up");
  static constexpr int kRowAxis = kInterleaves ? 3 : 1, kRank = kRowAxis + 1 + kStacked;

  const TensorMap* map;
  int share_start, row, group;
  ptx::L2Policy policy;

  DEVICE BoxSource(const TensorMap& map, int first_row, int group, ptx::L2Policy policy)
      : map(&map),
        share_start(kSharers > 1 ? ptx::cluster_rank() * kShareRows : 0),
        row(first_row + share_start),
        group(group),
        policy(policy) {}

  DEVICE int requested_bytes() const { return kSlabs * kRows * kSlabRowBytes; }

  DEVICE void request(SharedAddress target, int step, SharedAddress barrier) const {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const SharedAddress share = target + (slab * kRows + share_start) * kSlabRowBytes;
      ptx::Corner<kRank> corner = {step * kTileK + slab * kSlabK};
      corner[kRowAxis] = u32(row) / kRowsPerIndex;
      if constexpr (kStacked) corner[kRank - 1] = group;
      if constexpr (kSharers > 1) {
        ptx::multicast_box(share, *map, corner, barrier, policy, (1 << kSharers) - 1);
      } else {
        ptx::load_box(share, *map, corner, barrier, policy);
      }
    }
  }
};

struct TokenBoxes : BoxSource<kTypeA, kTileM, kClusterN> {
  int tile_rows = kTileM;

  DEVICE TokenBoxes(const OperandMaps& maps, const GemmArgs& args, const Tile& tile)
      : BoxSource(maps.tokens, tile.group_start + tile.row, 0, ptx::L2Policy::kNormal) {
    if (kGrouped) return;
    tile_rows = max(min(args.m - tile.row, kTileM), 0);
    if (args.m - row <= kShareRows) map = &maps.last_tokens;
  }

  DEVICE int requested_bytes() const { return kSlabs * tile_rows * kSlabRowBytes; }

  DEVICE void request(SharedAddress target, int step, SharedAddress barrier) const {
    if (kMulticastBlocks == 1 || share_start < tile_rows) BoxSource::request(target, step, barrier);
  }
};

struct WeightBoxes : BoxSource<kTypeB, kTileN, kClusterM, kConcatenated, kGrouped> {
  DEVICE WeightBoxes(const OperandMaps& maps, const GemmArgs&, const Tile& tile)
      : BoxSource(maps.weights, tile.column, tile.group, weight_policy(tile)) {}
};

// Rows found through `resolve`, copied into the layout that TMA would give. Rows past the end
// keep what the stage held before, which reaches only outputs that are never stored.
template <Element kElement, int kRows, int kThreads, bool kGathered, bool kInterleaves = false>
struct CopiedSource : Source {
  static constexpr int kChunkBytes = 16;
  static constexpr int kRowThreads = kSlabRowBytes / kChunkBytes;
  static constexpr int kRowsPerPass = kThreads / kRowThreads;
  static constexpr int kPasses = (kRows + kRowsPerPass - 1) / kRowsPerPass;
  // A pass covers one run of gate rows and one of up rows.
  static_assert(!kInterleaves || kRowsPerPass == 2 * kGateInterleave);
  static constexpr int kStoredRowsPerPass = kInterleaves ? kGateInterleave : kRowsPerPass;
  static constexpr int kElementBytes = kBits<kElement> / 8;
  static constexpr int kSlabs = kTileK * kElementBytes / kSlabRowBytes;

  StridedPtr base;
  int k_bytes, own_row, rows_left;
  int gathered_rows[kGathered ? kPasses : 1];

  DEVICE CopiedSource(const MatrixData<kElement>& matrix, int first_row, int end_row, int k)
      : base(matrix.base),
        k_bytes(k * kElementBytes),
        own_row(first_row + loader_thread() / kRowThreads),
        rows_left(min(end_row, first_row + kRows) - own_row) {
#pragma unroll
    for (int pass = 0; kGathered && pass < kPasses && in_copying_warp(); ++pass) {
      gathered_rows[pass] = matrix.physical_row(min(own_row + pass * kRowsPerPass, end_row - 1));
    }
    if (kInterleaves) own_row = stored_row(own_row, end_row);
  }

  DEVICE void copy(SharedAddress target, int step) const {
    const u32 own_chunk = swizzled<kSlabRowBytes>(loader_thread() * kChunkBytes);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int offset =
          (step * kSlabs + slab) * kSlabRowBytes + loader_thread() % kRowThreads * kChunkBytes;
      const int valid_bytes = max(min(k_bytes - offset, kChunkBytes), 0);
      const char* column = base.ptr + (valid_bytes ? offset : 0);
      const u32 row_bytes = ptx::opaque(base.stride) * u32(kElementBytes);
      const int row = ptx::opaque(own_row), left = ptx::opaque(rows_left);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (pass * kRowsPerPass >= left) continue;
        const u32 source_row = kGathered ? gathered_rows[pass] : row + pass * kStoredRowsPerPass;
        // The swizzle repeats every eight rows, and distributes over an exclusive or.
        const int first = slab * kRows + pass * kRowsPerPass;
        const u32 in_pattern = own_chunk ^ swizzled<kSlabRowBytes>(first % 8 * kSlabRowBytes);
        ptx::copy_async<kChunkBytes>(target + in_pattern + first / 8 * 8 * kSlabRowBytes,
                                     column + u64(source_row) * row_bytes, valid_bytes);
      }
    }
  }
};

struct CopiedTokens
    : CopiedSource<kTypeA, kTileM, kTokenThreads, kStridingA == Striding::kIndexed> {
  DEVICE CopiedTokens(const OperandMaps&, const GemmArgs& args, const Tile& tile)
      : CopiedSource(tokens_of(args, tile), tile.row, tile.end_row, args.k) {}
};

struct CopiedWeights : CopiedSource<kTypeB, kTileN, kWarpgroupThreads, false, kConcatenated> {
  DEVICE CopiedWeights(const OperandMaps&, const GemmArgs& args, const Tile& tile)
      : CopiedSource({args.weights(tile.group).base}, tile.column, args.n, args.k) {}
};

// Packed weights, which are contiguous along k and need no tensor map.
struct WeightBlobs : Source {
  static constexpr int kTileStrips = kTileN / kStripRows;
  static constexpr int kStripBytes = kBlobsPerStrip * Blob::kBytes;

  const char* strips[kTileStrips > 0 ? kTileStrips : 1];
  ptx::L2Policy policy;

  DEVICE WeightBlobs(const OperandMaps&, const GemmArgs& args, const Tile& tile)
      : policy(weight_policy(tile)) {
    const char* base = args.weights(tile.group, Blob::matrix_bytes(args.n, args.k)).base.ptr;
#pragma unroll
    for (int i = 0; i < kTileStrips; ++i) {
      const u32 strip = u32(min(tile.column + i * kStripRows, args.n - 1)) / kStripRows;
      strips[i] = base + Blob::offset(strip, 0, args.k);
    }
  }

  DEVICE int requested_bytes() const { return kTileStrips * kStripBytes; }

  DEVICE void request(SharedAddress target, int step, SharedAddress barrier) const {
#pragma unroll
    for (int i = 0; i < kTileStrips; ++i) {
      ptx::load_bytes(target + i * kStripBytes, strips[i] + step * kStripBytes, kStripBytes,
                      barrier, policy);
    }
  }
};
