// The ring of stages through which a loader feeds the warpgroups that multiply.
//
// Shared memory holds, in order: barriers, bytes that the kernel reserves, then every stage's
// tokens, every stage's weights and every stage's scales.
#pragma once
#include "hopper/geometry.cuh"
#include "ptx/cluster.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/memory.cuh"

// Each party to the ring keeps a copy, which is its own position.
class Ring {
 public:
  static constexpr int kMaxStages = 24;
  static constexpr int kBarrierAreaBytes = 1024;  // What follows must suit the 128-byte swizzle.
  static_assert(kMaxStages == MAX_STAGES && kBarrierAreaBytes == BARRIER_AREA_BYTES,
                "must match hopper.py");

  static DEVICE SharedAddress spare_barrier() { return ptx::shared_base() + 16 * kMaxStages; }
  // Its first phase ends with the previous kernel. Unlike the wait for that, it can be polled.
  static DEVICE SharedAddress start_barrier() { return spare_barrier() + 8; }
  // The barriers leave room for a word for each lane of a warp.
  static DEVICE SharedAddress spare_words() { return start_barrier() + 8; }
  static DEVICE SharedAddress reserved_area() { return ptx::shared_base() + kBarrierAreaBytes; }

  // A party may start at a later stage and skip stages, if `stride` divides their number.
  DEVICE Ring(int stages, int reserved_bytes, int first_stage = 0, int stride = 1)
      : tokens_(reserved_area() + reserved_bytes),
        weights_(tokens_ + stages * kStageTokenBytes),
        scales_(weights_ + stages * kStageWeightBytes),
        stages_(stages),
        stride_(stride),
        stage_(first_stage) {}

  // A warp sets up barriers one at a time, so one thread from each of several shares the work.
  static DEVICE void init_barriers(u32 stages, u32 copying_threads, u32 warp, u32 warps) {
#pragma unroll 1
    for (u32 stage = warp; stage < stages; stage += warps) {
      ptx::init_barrier(full_barrier(stage), 1 + copying_threads);
      ptx::init_barrier(empty_barrier(stage), kTileWarps * kMulticastBlocks);
    }
    if (warp == warps - 1) ptx::init_barrier(start_barrier(), 1);
    ptx::publish_barriers();
  }

  DEVICE int stage() const { return stage_; }
  DEVICE bool on_first_lap() const { return lap_ == 0; }
  DEVICE SharedAddress first_tokens() const { return tokens_; }
  DEVICE SharedAddress first_weights() const { return weights_; }
  DEVICE SharedAddress tokens() const { return tokens_ + stage_ * kStageTokenBytes; }
  DEVICE SharedAddress weights() const { return weights_ + stage_ * kStageWeightBytes; }
  DEVICE SharedAddress scales() const { return scales_ + stage_ * kStageScaleBytes; }
  DEVICE SharedAddress full_barrier() const { return full_barrier(stage_); }

  DEVICE void wait_until_full() const { ptx::wait(full_barrier(), lap_ & 1); }
  // On the first lap this names the phase before the first, and so passes at once.
  DEVICE void wait_until_empty() const { ptx::wait(empty_barrier(stage_), ~lap_ & 1); }

  // Each warp that read the stage tells every block that writes to it. One lane speaks for all,
  // so any that read the stage themselves must have met at a __syncwarp since.
  static DEVICE void release(int stage) {
    if constexpr (kMulticastBlocks == 1) {
      if (lane_index() == 0) ptx::arrive(empty_barrier(stage));
    } else if (lane_index() < kMulticastBlocks) {
      ptx::arrive_remote(ptx::in_block(empty_barrier(stage), lane_index()));
    }
  }

  DEVICE void advance() {
    stage_ += stride_;
    if (stage_ >= stages_) stage_ -= stages_, ++lap_;
  }

  DEVICE void skip(u32 steps) {
    lap_ += (stage_ + steps) / stages_;
    stage_ = (stage_ + steps) % stages_;
  }

  // Keeps a loader's block alive until other blocks have made their last `release` in it.
  DEVICE void drain() {
    for (int i = 0; i < stages_; ++i, advance()) wait_until_empty();
  }

 private:
  static DEVICE SharedAddress full_barrier(int stage) { return ptx::shared_base() + 8 * stage; }
  static DEVICE SharedAddress empty_barrier(int stage) { return full_barrier(kMaxStages + stage); }

  SharedAddress tokens_, weights_, scales_;
  int stages_, stride_, stage_;
  u32 lap_ = 0;
};
