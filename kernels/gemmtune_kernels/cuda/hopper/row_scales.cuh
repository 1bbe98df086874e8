// Scales that do not change along k: one for each weight row, for each quantised token, or both.
//
// A warp asks for its own before it multiplies a tile, and applies them to the finished sums. So
// the loader never sees them, and the tensor cores never wait for them.
#pragma once
#include "hopper/choice_sorter.cuh"

class LoadedRowScales {
 public:
  DEVICE LoadedRowScales(const GemmArgs& args, const Tile& tile, u32 warpgroup) {
    const auto tokens = tokens_of(args, tile);
    const auto token_scale = [&](int offset) {
      if (!kScalesTokens) return 1.0f;
      const int row = max(min(tile.row + offset, tile.end_row - 1), 0);
      return *args.u.at(0, tokens.indices ? tokens.physical_row(row) : tile.group_start + row, 0);
    };
    const auto weight_scale = [&](int offset) {
      if (!kRowScaled) return 1.0f;
      return *args.v.at(tile.group, stored_row(min(tile.column + offset, args.n - 1), args.n), 0);
    };
    const u32 warp_row = warpgroup * kStrips * kStripRows + threadIdx.x / kWarpThreads % 4 * 16;
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      const int offset = warp_row + i / 2 * kStripRows + i % 2 * 8 + lane_index() / 4;
      first_[i] = kTransposed ? weight_scale(offset) : token_scale(offset);
    }
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int offset = i * kWarpThreads + lane_index();
      second_[i] = kTransposed ? token_scale(offset) : weight_scale(offset);
    }
  }

  DEVICE void apply(Sums& sums) const {
#pragma unroll
    for (int own = 0; own < kMmaN / 4; ++own) {
      const int chunk = own / 2, lane = chunk % 4 * 8 + lane_index() % 4 * 2 + own % 2;
      const float second = kScalesTokens ? __shfl_sync(~0u, second_[chunk / 4], lane) : 1.0f;
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        // The same order whichever operand comes first, which batch invariance relies on.
        float& sum = sums[i / 2][4 * chunk + i % 2 * 2 + own % 2];
        sum = kTransposed ? sum * second * first_[i] : sum * first_[i] * second;
      }
    }
  }

 private:
  static_assert(kScalesTokens || kTransposed || !kRowScaled);
  static constexpr int kPerLane = ceil_div(kMmaN, kWarpThreads);

  // Of wgmma's first operand, a thread holds its own. The second's are dealt out over the lanes.
  float first_[2 * kStrips], second_[kPerLane];
};

struct NoRowScales {
  DEVICE NoRowScales(const GemmArgs&, const Tile&, u32) {}
  DEVICE void apply(Sums&) const {}
};

using RowScales =
    Either<kRowScaled || (kScalesTokens && !kBlockScaled), LoadedRowScales, NoRowScales>;
