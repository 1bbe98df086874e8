// Which output tile a work item stands for, and which part of k.
#pragma once
#include "gemm_args.cuh"
#include "running_sum.cuh"

struct Tile : Group {
  int group_rows;
  int row, column;  // Of the tile's corner, within the group.
  int end_row;      // Rows from here on are not this tile's to read or write.
};

struct KRange {
  int begin, end;
  DEVICE int size() const { return end - begin; }
};

// Part `part` of `steps` cut as evenly as possible. It is empty where there are too few steps.
DEVICE KRange split_range(int steps, int parts, int part) {
  return {int(u32(steps * part) / u32(parts)), int(u32(steps * (part + 1)) / u32(parts))};
}

// Numbers the tiles group by group. Within a group they go in bands of 2^swizzle token tiles,
// tokens fastest, so that blocks that run together share both operands in L2.
//
// A kernel that saves time on a tile with fewer rows names the `kRowStep` by which it does. A
// group's rows are then shared out evenly, where otherwise the last tile would take what is left.
template <int kTileM, int kTileN, int kRowStep = kTileM>
class TileScheduler {
  static_assert(kTileM % kRowStep == 0);

 public:
  explicit DEVICE TileScheduler(const GemmArgs& args)
      : args_(args), column_tiles_(ceil_div(args.n, kTileN)) {}

  // False past the last tile. Whole warps call this, with indices that never decrease.
  DEVICE bool locate(int index, Tile& tile) {
    if constexpr (kGrouped) {
      if (!find_group(index, tile)) return false;
    } else {
      tile = {{0, 0}, args_.m};
    }
    const u32 row_tiles = ceil_div(tile.group_rows, kTileM);
    if (index >= row_tiles * column_tiles_) return false;
    tile.end_row = tile.group_rows;
    if (row_tiles == 1) {  // Decode kernels feel the divisions below.
      tile.row = 0;
      tile.column = index * kTileN;
      return true;
    }
    const u32 band_start = (u32(index) / column_tiles_) >> args_.swizzle << args_.swizzle;
    const u32 band_rows = min(1u << args_.swizzle, row_tiles - band_start);
    const u32 in_band = index - band_start * column_tiles_;
    const u32 height = kRowStep < kTileM
                           ? ceil_div(u32(tile.group_rows), row_tiles * kRowStep) * kRowStep
                           : kTileM;
    tile.row = (band_start + in_band % band_rows) * height;
    if (kRowStep < kTileM) tile.end_row = min(tile.row + height, u32(tile.group_rows));
    tile.column = in_band / band_rows * kTileN;
    return true;
  }

 private:
  static constexpr int kGroupsPerLane = 4;

  // Scans the offsets a window at a time, and makes `index` relative to the group found.
  //
  // The first group whose offsets fall, or lie outside the m rows, ends the work. So the tiles
  // stay within the operands, never overlap, and are no more than the grid allows for.
  DEVICE bool find_group(int& index, Tile& tile) {
    const int lane = threadIdx.x % kWarpThreads;
    for (; window_start_ < args_.groups; window_start_ += kGroupsPerLane * kWarpThreads) {
      const int first_group = window_start_ + lane * kGroupsPerLane;
      int offsets[kGroupsPerLane + 1];
#pragma unroll
      for (int i = 0; i <= kGroupsPerLane; ++i) {
        offsets[i] = args_.d.offsets[min(first_group + i, args_.groups)];
      }
      int rows[kGroupsPerLane], lane_tiles = 0;
      bool sound = true;
#pragma unroll
      for (int i = 0; i < kGroupsPerLane; ++i) {
        sound &= u32(offsets[i]) <= u32(offsets[i + 1]) && u32(offsets[i + 1]) <= u32(args_.m);
        rows[i] = sound ? offsets[i + 1] - offsets[i] : 0;
        lane_tiles += tiles_in(rows[i]);
      }
      const u32 unsound_lanes = __ballot_sync(~0u, !sound);
      const u32 up_to_first_unsound = unsound_lanes ^ (unsound_lanes - 1);
      const int lane_end = warp_running_sum(lane_tiles) + tiles_before_window_;

      const int owner = __ffs(__ballot_sync(~0u, index < lane_end) & up_to_first_unsound) - 1;
      if (owner < 0) {
        if (unsound_lanes) return false;
        tiles_before_window_ = __shfl_sync(~0u, lane_end, kWarpThreads - 1);
        continue;
      }
      int group_first_tile = lane_end - lane_tiles, in_group = 0;
#pragma unroll
      for (int i = 0; i < kGroupsPerLane; ++i) {
        if (index >= group_first_tile) {
          tile = {{first_group + i, offsets[i]}, rows[i]};
          in_group = index - group_first_tile;
        }
        group_first_tile += tiles_in(rows[i]);
      }
      tile.group = __shfl_sync(~0u, tile.group, owner);
      tile.group_start = __shfl_sync(~0u, tile.group_start, owner);
      tile.group_rows = __shfl_sync(~0u, tile.group_rows, owner);
      index = __shfl_sync(~0u, in_group, owner);
      return true;
    }
    return false;
  }

  DEVICE int tiles_in(int rows) const { return ceil_div(rows, kTileM) * column_tiles_; }

  const GemmArgs& args_;
  u32 column_tiles_;
  int window_start_ = 0, tiles_before_window_ = 0;
};
