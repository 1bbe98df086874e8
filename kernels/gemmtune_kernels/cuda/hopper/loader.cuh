// Fills the ring with one tile's operands, from whichever sources the problem needs.
#pragma once
#include "hopper/ring.cuh"
#include "hopper/sources.cuh"
#include "ptx/control.cuh"

class Loader {
  const TensorMap& token_map_;
  const TensorMap& weight_map_;
  const GemmArgs& args_;

  static DEVICE bool is_leader() { return loader_thread() < kWarpThreads && ptx::elect_one(); }

  // Templates, so that only the branch taken is instantiated.
  template <bool kCopied = kCopiesWeights, bool kPacked = kInt4>
  DEVICE auto weight_source(const Tile& tile) const {
    // Weights that only this tile reads should not push anything else out of L2.
    const bool read_once = tile.group_rows <= kTileM * kClusterM;
    const auto policy = read_once ? ptx::L2Policy::kEvictFirst : ptx::L2Policy::kNormal;
    if constexpr (kPacked) {
      return BlobSource(args_, tile, policy);
    } else if constexpr (kCopied) {
      return CopiedSource<kTileN>({args_.weights(tile.group).base}, tile.column, args_.n, args_.k);
    } else {
      return BoxSource<kTileN, kClusterM>(weight_map_, tile.group * args_.n + tile.column, policy);
    }
  }

  template <bool kCopied = kCopiesTokens>
  DEVICE auto token_source(const Tile& tile) const {
    if constexpr (kCopied) {
      return CopiedSource<kTileM>(args_.tokens(tile.group), tile.row, tile.group_rows, args_.k);
    } else {
      const int first_row = tile.group_start + tile.row;
      return BoxSource<kTileM, kClusterN>(token_map_, first_row, ptx::L2Policy::kNormal);
    }
  }

  template <bool kScaled = kFp8>
  DEVICE auto scale_source(const Tile& tile) const {
    if constexpr (kScaled) {
      return ScaleSource(args_, tile);
    } else {
      return Source();
    }
  }

 public:
  DEVICE Loader(const TensorMap& token_map, const TensorMap& weight_map, const GemmArgs& args)
      : token_map_(token_map), weight_map_(weight_map), args_(args) {}

  DEVICE void prefetch_maps() const {
    if (!kInt4 && !kCopiesWeights) ptx::prefetch_map(weight_map_);
    if (!kCopiesTokens) ptx::prefetch_map(token_map_);
  }

  // Spends the wait for the previous kernel on bringing the first weights as far as L2.
  DEVICE void prefetch_weights(const Tile& tile, KRange steps) const {
    constexpr int kAheadBytes = 96 << 10;
    const auto weights = weight_source(tile);
    const int end = min(steps.end, steps.begin + kAheadBytes / kStageWeightBytes);
    if (!is_leader()) return;
    for (int step = steps.begin; step < end; ++step) weights.prefetch(step);
  }

  // All `kLoaderThreads` call this.
  DEVICE void load(Ring& ring, const Tile& tile, KRange steps) const {
    const auto weights = weight_source(tile);
    const auto tokens = token_source(tile);
    const auto scales = scale_source(tile);
    const int bytes = weights.kRequestedBytes + tokens.kRequestedBytes;
    for (int step = steps.begin; step < steps.end; ++step, ring.advance()) {
      ring.wait_until_empty();
      if (is_leader()) {
        ptx::arrive_expecting(ring.full_barrier(), bytes);
        weights.request(ring.weights(), step, ring.full_barrier());
        tokens.request(ring.tokens(), step, ring.full_barrier());
      }
      if constexpr (kCopiesRows || kFp8) {
        weights.copy(ring.weights(), step);
        tokens.copy(ring.tokens(), step);
        scales.copy(ring.scales(), step);
        ptx::arrive_after_copies(ring.full_barrier());
      }
    }
  }

  // A thread's copies, and the arrivals that follow them, must not outlive it.
  static DEVICE void finish() {
    if constexpr (kCopiesRows || kFp8) {
      ptx::commit_copies();
      ptx::wait_for_copies<0>();
    }
  }
};
