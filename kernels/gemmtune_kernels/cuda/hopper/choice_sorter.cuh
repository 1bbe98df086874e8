// Finds a block's tile straight from a router's choices, so that no launch need sort them first.
//
// There are no more choices than groups, so the grid has a token tile for each. Every warp holds
// them all, as keys that order them by group and then by place. A choice's row is the number of
// keys below its own, which gives the same rows as `ops/route.cu`.
#pragma once
#include "hopper/ring.cuh"

class ChoiceSorter {
 public:
  explicit DEVICE ChoiceSorter(const GemmArgs& args) : args_(args) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys_[i] = args.choices.id(choice_at(i));
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      keys_[i] = min(u32(args.choices.group_of(keys_[i])), u32(args.groups)) * kMost + choice_at(i);
    }
  }

  // A choice has a tile if it is that tile's first row. The whole block calls this.
  DEVICE bool locate(u32 index, Tile& tile) const {
    const u32 column_tiles = ceil_div(args_.n, kTileN);
    const int key = key_of(index / column_tiles);
    tile.group = group_of(key);
    tile.group_start = keys_below(tile.group * kMost);
    tile.group_rows = keys_below((tile.group + 1) * kMost) - tile.group_start;
    tile.row = keys_below(key) - tile.group_start;
    tile.column = index % column_tiles * kTileN;
    tile.end_row = min(tile.row + kTileM, tile.group_rows);
    if (tile.group == args_.groups || tile.row % kTileM) return false;
    if constexpr (kStridingA == Striding::kIndexed) {
      if (warp_index() == 0) list_tokens(tile);
      __syncthreads();
    }
    return true;
  }

  // The launches that follow may need the offsets and the positions. One warp of each block
  // writes a few of them.
  DEVICE void publish() const {
    const int choice = blockIdx.x;
    if (choice < args_.m) {
      const int key = key_of(choice), row = keys_below(key);
      const bool is_here = group_of(key) < args_.groups;
      if (lane_index() == 0) args_.choices.positions[choice] = is_here ? row : kElsewhere;
    }
#pragma unroll 1
    for (int group = blockIdx.x; group <= args_.groups; group += gridDim.x) {
      const int offset = keys_below(group * kMost);
      if (lane_index() == 0) const_cast<int*>(args_.d.offsets)[group] = offset;
    }
  }

  // The token of each of the tile's rows.
  static DEVICE int* listed_tokens() { return Ring::spare_list<int>(0); }

 private:
  static constexpr int kPerLane = 4, kMost = kPerLane * kWarpThreads;
  static_assert(!CAN_SORT || (kMost == CAN_SORT && kTileM <= kWarpThreads), "see hopper_small.py");

  static DEVICE int choice_at(int i) { return i * kWarpThreads + lane_index(); }
  static DEVICE int group_of(u32 key) { return key / kMost; }

  DEVICE int key_of(u32 choice) const {
    int key = keys_[0];
#pragma unroll
    for (int i = 1; i < kPerLane; ++i) key = choice / kWarpThreads == i ? keys_[i] : key;
    return __shfl_sync(~0u, key, choice % kWarpThreads);
  }

  DEVICE int keys_below(int bound) const {
    int count = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) count += keys_[i] < bound;
    return __reduce_add_sync(~0u, count);
  }

  DEVICE void list_tokens(const Tile& tile) const {
    int rows_before = -tile.row;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const bool in_group = group_of(keys_[i]) == tile.group;
      const u32 peers = __ballot_sync(~0u, in_group);
      const u32 row = rows_before + __popc(peers & ((1u << lane_index()) - 1));
      if (in_group && row < kTileM) listed_tokens()[row] = u32(choice_at(i)) / args_.choices.top_k;
      rows_before += __popc(peers);
    }
  }

  const GemmArgs& args_;
  int keys_[kPerLane];
};

// The tokens of a tile's group, wherever their indices are.
template <Element kElement = kTypeA>
DEVICE MatrixData<kElement> tokens_of(const GemmArgs& args, const Tile& tile) {
  auto tokens = args.tokens<kElement>(tile);
  if (kStridingA == Striding::kIndexed && sorts(args)) {
    tokens.indices = ChoiceSorter::listed_tokens() - tile.row;
  }
  return tokens;
}
