// Finds a block's tile straight from a router's choices, so that no launch need sort them first.
//
// They are so few that each lane of a warp holds one, and every warp sorts them for itself. The
// rows are those that `ops/route.cu` gives.
#pragma once
#include "hopper/ring.cuh"

DEVICE bool sorts(const GemmArgs& args) { return CAN_SORT && args.choices.ids; }

class ChoiceSorter {
 public:
  explicit DEVICE ChoiceSorter(const GemmArgs& args)
      : args_(args),
        group_(args.choices.group_of(args.choices.id(lane_index()))),
        row_(lanes_before(__match_any_sync(~0u, group_))) {}

  // Tiles come in the order of their first choices. The whole block calls this.
  DEVICE bool locate(u32 index, Tile& tile) const {
    const u32 column_tiles = ceil_div(args_.n, kTileN);
    const bool leads = group_ != kElsewhere && row_ % kTileM == 0;
    const u32 own_tile = lanes_before(__ballot_sync(~0u, leads));
    const int leader = __ffs(__ballot_sync(~0u, leads && own_tile == index / column_tiles)) - 1;
    if (leader < 0) return false;
    tile.group = __shfl_sync(~0u, group_, leader);
    tile.group_start = offset_of(tile.group);
    tile.group_rows = __popc(__ballot_sync(~0u, group_ == tile.group));
    tile.row = __shfl_sync(~0u, row_, leader);
    tile.end_row = min(tile.row + kTileM, tile.group_rows);
    tile.column = index % column_tiles * kTileN;
    if constexpr (kStridingA == Striding::kIndexed) {
      const bool lists = warp_index() == 0 && group_ == tile.group;
      if (lists) listed_tokens()[row_] = lane_index() / args_.choices.top_k;
      __syncthreads();
    }
    return true;
  }

  // The launches that follow may need the offsets and the positions. One warp of each block
  // writes those of a few groups.
  DEVICE void publish() const {
    int* positions = args_.choices.positions;
#pragma unroll 1
    for (int group = blockIdx.x; group <= args_.groups; group += gridDim.x) {
      const int offset = offset_of(group);
      if (lane_index() == 0) const_cast<int*>(args_.d.offsets)[group] = offset;
      if (group_ == group) positions[lane_index()] = offset + row_;
    }
    const bool goes_elsewhere = group_ == kElsewhere && lane_index() < args_.m;
    if (blockIdx.x == 0 && goes_elsewhere) positions[lane_index()] = kElsewhere;
  }

  // The token of each row of the tile's group.
  static DEVICE int* listed_tokens() { return &ptx::shared<int>(Ring::spare_words()); }

 private:
  static DEVICE u32 lanes_before(u32 lanes) { return __popc(lanes & ((1u << lane_index()) - 1)); }
  DEVICE int offset_of(u32 group) const { return __popc(__ballot_sync(~0u, u32(group_) < group)); }

  const GemmArgs& args_;
  int group_;
  u32 row_;  // Within its group.
};

// The tokens of a tile's group, wherever their indices are.
DEVICE MatrixData<kTypeA> tokens_of(const GemmArgs& args, const Tile& tile) {
  auto tokens = args.tokens(tile);
  if (kStridingA == Striding::kIndexed && sorts(args)) {
    tokens.indices = ChoiceSorter::listed_tokens();
  }
  return tokens;
}
