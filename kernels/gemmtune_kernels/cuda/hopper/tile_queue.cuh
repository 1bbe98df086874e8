// The work of one persistent cluster: every P-th tile, where P clusters run.
//
// Tiles that would leave most of the last wave idle are split along k. Each part leaves its sums
// in the workspace, and the last to finish adds them all in order, so no block waits for another.
#pragma once
#include "hopper/geometry.cuh"
#include "ptx/cluster.cuh"
#include "ptx/memory.cuh"
#include "scheduler.cuh"

struct WorkItem {
  Tile tile;
  KRange steps;
  int part, parts;
};

class TileQueue {
 public:
  explicit DEVICE TileQueue(const GemmArgs& args)
      : scheduler_(args), steps_(ceil_div(args.k, kTileK)), next_(blockIdx.x / kMulticastBlocks) {
    if (kGrouped || args.split_k == 1) return;
    const u32 tiles = ceil_div(args.m, kTileM * kClusterM) * ceil_div(args.n, kTileN * kClusterN);
    const u32 ragged_tiles = tiles % clusters();
    whole_tiles_ = tiles - ragged_tiles;
    parts_ = min(u32(args.split_k), clusters() / max(ragged_tiles, 1u));
  }

  DEVICE bool pop(WorkItem& item) {
    int index = next_;
    next_ += clusters();
    item = {{}, {0, steps_}, 0, 1};
    if (!kGrouped && index >= whole_tiles_) {
      const u32 piece = index - whole_tiles_;
      index = whole_tiles_ + piece / parts_;
      item = {{}, split_range(steps_, parts_, piece % parts_), int(piece % parts_), int(parts_)};
    }
    if (!scheduler_.locate(index, item.tile)) return false;
    const int rank = blockIdx.x % kMulticastBlocks;
    item.tile.row += rank % kClusterM * kTileM;
    item.tile.column += rank / kClusterM * kTileN;
    return true;
  }

 private:
  static DEVICE u32 clusters() { return gridDim.x / kMulticastBlocks; }

  TileScheduler<kTileM * kClusterM, kTileN * kClusterN> scheduler_;
  int steps_, next_;
  int whole_tiles_ = 0x7FFFFFFF;
  u32 parts_ = 1;
};

// True in the warp that finishes its rows of a split tile last, which then holds their whole sums.
DEVICE bool gather_parts(const GemmArgs& args, const WorkItem& item, int tile_warp, Sums& sums) {
  constexpr int kQuadsPerStrip = kMmaN / 8, kQuads = kStrips * kQuadsPerStrip;
  using Quad = Vector<float, 4>;
  const auto slot = [&](int part) {
    return (blockIdx.x + (part - item.part) * kMulticastBlocks) * kTileWarps + tile_warp;
  };
  const auto quads = [&](int part) {
    return reinterpret_cast<Quad*>(args.partial_sums()) + slot(part) * kQuads * 32 + lane_index();
  };
  // A quad's order decides which registers hold the sums, in the mainloop too. FP8 adds each of
  // wgmma's results to one there: swapping neighbours puts the two in different register banks.
  const auto own = [&](int q, int i) -> float& {
    return sums[q / kQuadsPerStrip][q % kQuadsPerStrip * 4 + (kFp8 ? i ^ 1 : i)];
  };

#pragma unroll
  for (int q = 0; q < kQuads; ++q) {
    quads(item.part)[q * 32] = {own(q, 0), own(q, 1), own(q, 2), own(q, 3)};
  }
  __syncwarp();
  int* counter = args.counters() + slot(0);
  const int earlier = lane_index() == 0 ? ptx::count_arrival(counter) : 0;
  if (__shfl_sync(~0u, earlier, 0) != item.parts - 1) return false;
  __syncwarp();
  if (lane_index() == 0) *counter = 0;

#pragma unroll
  for (int q = 0; q < kQuads; ++q) {
    const Quad first = ptx::load_from_l2(quads(0)[q * 32].values);
#pragma unroll
    for (int i = 0; i < 4; ++i) own(q, i) = first[i];
  }
#pragma unroll 1
  for (int part = 1; part < item.parts; ++part) {
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      const Quad next = ptx::load_from_l2(quads(part)[q * 32].values);
#pragma unroll
      for (int i = 0; i < 4; ++i) own(q, i) += next[i];
    }
  }
  return true;
}
