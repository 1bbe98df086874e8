// The work of one persistent cluster: every P-th tile, where P clusters run.
//
// Tiles that would leave most of the last wave idle are split along k. Their parts fill at most
// that wave, so a block has at most one, as its last item, and no counter is used twice.
#pragma once
#include "hopper/ring.cuh"
#include "ptx/control.cuh"
#include "scheduler.cuh"
#include "split_k.cuh"

struct WorkItem {
  Tile tile;
  KRange steps;
};

class TileQueue {
 public:
  explicit DEVICE TileQueue(const GemmArgs& args)
      : scheduler_(args), steps_(ceil_div(args.k, kTileK)), next_(cluster_index()) {
    if (kGrouped || args.split_k == 1) return;
    const u32 ragged_tiles = tiles(args) % clusters();
    whole_tiles_ = tiles(args) - ragged_tiles;
    parts_ = min(u32(args.split_k), clusters() / max(ragged_tiles, 1u));
  }

  DEVICE bool pop(WorkItem& item) {
    int index = next_;
    next_ += clusters();
    item = {{}, {0, steps_}};
    if (!kGrouped && index >= whole_tiles_) {
      const u32 piece = index - whole_tiles_;
      index = whole_tiles_ + piece / parts_;
      item.steps = split_range(steps_, parts_, piece % parts_);
    }
    if (!scheduler_.locate(index, item.tile)) return false;
    const int rank = blockIdx.x % kMulticastBlocks;
    item.tile.row += rank % kClusterM * kTileM;
    item.tile.column += rank / kClusterM * kTileN;
    return true;
  }

  DEVICE bool is_part(const WorkItem& item) const { return item.steps.size() < steps_; }

  // Whether the block's last item is a part of a tile, and which.
  DEVICE bool has_part(const GemmArgs& args) const {
    return parts_ > 1 && whole_tiles_ + cluster_index() / parts_ < tiles(args);
  }
  DEVICE int part() const { return parts_ > 1 ? cluster_index() % parts_ : 0; }

  // Each warp of a tile adds up its own rows. The parts are in neighbouring clusters.
  DEVICE SplitPart warp_part(int part, int tile_warp) const {
    const u32 first_slot = (blockIdx.x - part * kMulticastBlocks) * kTileWarps + tile_warp;
    return {part, int(parts_), first_slot, first_slot, kMulticastBlocks * kTileWarps};
  }

 private:
  static DEVICE u32 cluster_index() { return blockIdx.x / kMulticastBlocks; }
  static DEVICE u32 clusters() { return gridDim.x / kMulticastBlocks; }
  static DEVICE u32 tiles(const GemmArgs& args) {
    return ceil_div(args.m, kTileM * kClusterM) * ceil_div(args.n, kTileN * kClusterN);
  }

  Scheduler scheduler_;
  int steps_, next_;
  int whole_tiles_ = 0x7FFFFFFF;
  u32 parts_ = 1;
};

// A warp that has no other work claims the counters of all that multiply, so that none of those
// waits for memory. It tells them through the ring's spare barrier. That alone orders a claim
// before the arrival that follows it, since both come from one block.
DEVICE void claim_counters(const GemmArgs& args, const TileQueue& queue) {
  if (!queue.has_part(args)) return;
  ptx::wait_for_previous_kernel();
  if (lane_index() >= kTileWarps) return;
  const ArrivalCounter counter(args, queue.warp_part(queue.part(), lane_index()).counter);
  counter.claim(counter.peek());
  ptx::arrive(Ring::spare_barrier());
}

// True in the warp that finishes its rows of a split tile last, which then holds their whole sums.
DEVICE bool gather_parts(const GemmArgs& args, const SplitPart& part, Sums& sums) {
  constexpr int kQuadsPerStrip = kMmaN / 8, kQuads = kStrips * kQuadsPerStrip;
  // A quad's order decides which registers hold the sums, in the mainloop too. FP8 adds each of
  // wgmma's results to one there: swapping neighbours puts the two in different register banks.
  const auto sum = [&](int q, int i) -> float& {
    constexpr bool kSwaps = kTypeA == Element::kE4m3;
    return sums[q / kQuadsPerStrip][q % kQuadsPerStrip * 4 + (kSwaps ? i ^ 1 : i)];
  };
  ptx::wait(Ring::spare_barrier(), 0);
  return add_parts<WarpCrew, kQuads, kQuads>(args, part, sum);
}
