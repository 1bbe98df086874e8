// Adds up the parts of a tile that was split along k, within a cluster and within a block.
//
// The tile is cut into patches of 16 weight rows by 8 tokens, dealt out to the blocks in turn.
// Every part sends each patch to its owner's inbox, and the owner adds them in order. That is one
// trip across the cluster, and it needs no workspace.
#pragma once
#include "fragment.cuh"
#include "hopper/ring.cuh"
#include "scheduler.cuh"

template <int kLocalParts>
class Inbox {
 public:
  static constexpr int kPatchRows = 16;
  static constexpr int kPatchesAlongN = kTileN / kPatchRows;
  static constexpr int kPatches = kPatchesAlongN * (kTileM / 8);
  static constexpr int kPatchBytes = kPatchRows * 8 * sizeof(float);

  DEVICE Inbox(int blocks, int rank)
      : blocks_(blocks), rank_(rank), reciprocal_(0xFFFFu / blocks + 1) {}

  DEVICE int parts() const { return blocks_ * kLocalParts; }
  DEVICE int bytes() const { return slot_of(kPatches + blocks_ - 1) * parts() * kPatchBytes; }

  // One thread calls this, before `Ring::init_barriers` publishes it.
  DEVICE void init_barrier() const {
    ptx::init_barrier(Ring::spare_barrier(), 1);
    const int remote_bytes = owned_patches() * (parts() - kLocalParts) * kPatchBytes;
    ptx::arrive_expecting(Ring::spare_barrier(), remote_bytes);
  }

  // Sends one warp's 16 rows, which start at weight row `column` of the tile.
  DEVICE void send(const float (&sums)[kMmaN / 2], int column, int local_part) const {
#pragma unroll
    for (int j = 0; j < kMmaN / 8; ++j) {
      const int patch = j * kPatchesAlongN + column / kPatchRows;
      const int slot = slot_of(patch), owner = patch - slot * blocks_;
      const SharedAddress target = address(slot, rank_ * kLocalParts + local_part);
      const float* values = sums + 4 * j;
      if (owner == rank_) {
        ptx::shared<Vector<float, 4>>(target) = {values[0], values[1], values[2], values[3]};
      } else {
        ptx::send(ptx::in_block(target, owner), values, ptx::in_block(Ring::spare_barrier(), owner));
      }
    }
  }

  // Local parts must already be visible, through a barrier.
  DEVICE void add_and_store(const Epilogue& epilogue, const Tile& tile, int warp, int warps) const {
    ptx::wait(Ring::spare_barrier(), 0);
    for (int slot = warp; slot < owned_patches(); slot += warps) {
      float sums[4] = {};
#pragma unroll 4
      for (int part = 0; part < parts(); ++part) {
        const auto values = ptx::shared<Vector<float, 4>>(address(slot, part));
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i] += values[i];
      }
      const u32 patch = slot * blocks_ + rank_;
      const int row = tile.row + patch / kPatchesAlongN * 8;
      const int column = tile.column + patch % kPatchesAlongN * kPatchRows;
      Fragment<true, 8>(epilogue, sums, row, column).store();
    }
  }

 private:
  // Division by `blocks_`, exact for numbers this small.
  DEVICE int slot_of(int patch) const { return patch * reciprocal_ >> 16; }
  DEVICE int owned_patches() const { return slot_of(kPatches - rank_ + blocks_ - 1); }
  DEVICE SharedAddress address(int slot, int part) const {
    return Ring::reserved_area() + (slot * parts() + part) * kPatchBytes + lane_index() * 16;
  }

  int blocks_, rank_, reciprocal_;
};
