// How FP8 block scales reach a stage. Copying them word by word takes any strides, gathered rows
// and unpadded groups; where the tokens' scales lie in a line, TMA takes those instead.
#pragma once
#include "hopper/sources.cuh"

class BlockScales {
 public:
  static DEVICE bool in_line(const GemmArgs& args) {
    const bool aligned = (u64(args.u.ptr) | args.u.k_stride * sizeof(float)) % 16 == 0;
    return kScalesTokens && !kGrouped && args.u.row_stride == 1 && aligned;
  }

  static DEVICE u32 copying_threads(const GemmArgs& args) {
    return in_line(args) ? kWeightScales : kCopyThreads;
  }

  DEVICE BlockScales(const OperandMaps&, const GemmArgs& args, const Tile& tile)
      : args_(args),
        first_token_(tile.group_start + tile.row),
        tokens_(max(min(kTileM, tile.end_row - tile.row), 0)) {
    const int thread = loader_thread();
    if constexpr (kGathered) {
      const auto tokens = tokens_of(args, tile);
#pragma unroll
      for (int pass = 0; pass < kPasses && in_copying_warp(); ++pass) {
        const int row = min(tile.row + pass * kTokenThreads + thread, tile.end_row - 1);
        gathered_tokens_[pass] = tokens.indices ? tokens.physical_row(row) : tile.group_start + row;
      }
    }
    const int run_start = tile.column + thread / kScalesPerRun * kScaleRunRows;
    const int row = run_start + thread % kScalesPerRun * kGateInterleave;
    weight_scales_ = args.v.at(tile.group, weight_scale_row(min(row, args.n - 1), args.n), 0);
  }

  DEVICE int requested_bytes() const { return in_line(args_) ? kWeightSlabs * line_bytes() : 0; }

  DEVICE void request(SharedAddress target, int step, SharedAddress barrier) const {
    if (requested_bytes() == 0) return;
#pragma unroll
    for (int slab = 0; slab < kWeightSlabs; ++slab) {
      const float* line = args_.u.at(0, 0, k_block(step, slab)) + first_token_;
      ptx::load_bytes(target + slab * kScaleSlabBytes, line, line_bytes(), barrier,
                      ptx::L2Policy::kNormal);
    }
  }

  DEVICE void copy(SharedAddress target, int step) const {
    const int thread = loader_thread();
#pragma unroll
    for (int slab = 0; slab < kWeightSlabs; ++slab) {
      const int block = k_block(step, slab);
      const auto copy_scale = [&](int slot, const float* scale) {
        ptx::copy_async<4>(target + slab * kScaleSlabBytes + slot * sizeof(float), scale);
      };
      if (thread < kWeightScales) {
        copy_scale(kTileM + thread, weight_scales_ + block * args_.v.k_stride);
      }
      if constexpr (kGathered) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          const int row = pass * kTokenThreads + thread;
          if (row < tokens_) copy_scale(row, args_.u.at(0, gathered_tokens_[pass], block));
        }
      } else if (kScalesTokens && !in_line(args_)) {
#pragma unroll 1
        for (int row = thread; row < tokens_; row += kTokenThreads) {
          copy_scale(row, args_.u.at(0, first_token_ + row, block));
        }
      }
    }
  }

 private:
  static constexpr bool kGathered = kScalesTokens && kStridingA == Striding::kIndexed;
  static constexpr int kPasses = (kTileM + kTokenThreads - 1) / kTokenThreads;

  DEVICE int line_bytes() const { return round_up(tokens_ * sizeof(float), 16); }
  DEVICE int k_block(int step, int slab) const {
    return kWeightSlabs > 1 ? min(step * kWeightSlabs + slab, (args_.k - 1) / kFp8Block) : step;
  }

  const GemmArgs& args_;
  int first_token_, tokens_;
  int gathered_tokens_[kGathered ? kPasses : 1];
  const float* weight_scales_;
};
