// FP8 operands. The tensor cores keep too few bits to sum far, so each block of 128 k is summed
// there, then added in fp32, with its scales if it has its own.
#pragma once

// Whether a second set of block sums keeps the tensor cores busy while the first is added.
// Without it, that is left to the other warpgroups.
constexpr bool kDoubleBuffered = DOUBLE_BUFFERED;
static_assert(!kDoubleBuffered || kSlabs * kStrips == 1);

// A longer loop pays where the tensor cores set the pace, which is with many tokens.
constexpr int kUnrolledSteps = kTransposed ? 4 : 8;

// One strip's product over one slab, and this thread's scales for it.
class Block {
 public:
  DEVICE void start(const Ring& ring, int warpgroup, int strip, int slab) {
    const StageOperands operands(ring, warpgroup);
    if constexpr (kBlockScaled) {
      load_scales(ring.scales() + slab * kScaleSlabBytes, warpgroup * kStrips + strip);
      __syncwarp();
    }
    pin_all(sums_);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kMmasPerSlab; ++i) operands.multiply(sums_, strip, slab, i, i);
    ptx::wgmma_commit();
  }

  // The block's wgmmas must have been waited for.
  DEVICE void add_to(float (&total)[kMmaN / 2]) {
    pin_all(sums_);
#pragma unroll
    for (int i = 0; i < kMmaN / 2; ++i) total[i] = fmaf(sums_[i], scale(i), total[i]);
  }

 private:
  static constexpr int kTokens = kTransposed ? kMmaN / 4 : 2;
  static constexpr int kWeights = kTransposed ? kScalesPerRun : kWeightScales;

  DEVICE void load_scales(SharedAddress scales, u32 tile_strip) {
    const u32 warp_row = tile_strip * kStripRows + threadIdx.x / kWarpThreads % 4 * 16;
    const u32 first_token = kTransposed ? lane_index() % 4 * 2 : warp_row + lane_index() / 4;
    const u32 first_run = kTransposed ? warp_row / kScaleRunRows : 0;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const u32 token = first_token + (kTransposed ? i / 2 * 8 + i % 2 : i * 8);
      token_scales_[i] = ptx::shared<float>(scales + token * sizeof(float));
    }
#pragma unroll
    for (int i = 0; i < kWeights; ++i) {
      const SharedAddress slot = scales + (kTileM + first_run * kScalesPerRun + i) * sizeof(float);
      weight_scales_[i] = ptx::shared<float>(slot);
    }
  }

  DEVICE float scale(int i) const {
    if (!kBlockScaled) return 1.0f;
    const int row_half = i / 2 % 2, chunk = i / 4;
    if (kTransposed) {
      return token_scales_[chunk * 2 + i % 2] * weight_scales_[row_half % kScalesPerRun];
    }
    const int run = chunk * 8 / kScaleRunRows;
    return token_scales_[row_half] * weight_scales_[run * kScalesPerRun + chunk % kScalesPerRun];
  }

  float sums_[kMmaN / 2], token_scales_[kTokens], weight_scales_[kWeights];
};

DEVICE void multiply_single_buffered(Ring& ring, int warpgroup, int steps, Sums& sums) {
  Block block;
#pragma unroll kUnrolledSteps
  for (int step = 0; step < steps; ++step, ring.advance()) {
    wait_for_operands(ring);
#pragma unroll
    for (int unit = 0; unit < kSlabs * kStrips; ++unit) {
      block.start(ring, warpgroup, unit % kStrips, unit / kStrips);
      ptx::wgmma_wait<0>();
      if (unit == kSlabs * kStrips - 1) Ring::release(ring.stage());
      block.add_to(sums[unit % kStrips]);
    }
  }
}

// Takes as many runs of `kRun` steps as there are. The compiler serialises wgmmas that are in
// flight at a loop's end, so each run ends with none.
template <int kRun>
DEVICE void multiply_double_buffered(Ring& ring, int warpgroup, int& steps, Sums& sums) {
  Block blocks[2];
  int stages[2];
  const auto start = [&](int i) {
    wait_for_operands(ring);
    blocks[i].start(ring, warpgroup, 0, 0);
    stages[i] = ring.stage();
    ring.advance();
  };
  const auto finish = [&](int i) {
    Ring::release(stages[i]);
    blocks[i].add_to(sums[0]);
  };
#pragma unroll 1
  for (; steps >= kRun; steps -= kRun) {
    start(0);
#pragma unroll
    for (int i = 1; i < kRun; ++i) {
      start(i % 2);
      ptx::wgmma_wait<1>();
      finish((i - 1) % 2);
    }
    ptx::wgmma_wait<0>();
    finish((kRun - 1) % 2);
  }
}

template <int kWidth, class Callback>
DEVICE void multiply(Ring& ring, int warpgroup, int steps, Sums& sums, Callback on_issued) {
  static_assert(kWidth == kMmaN);
  clear(sums);
  if constexpr (kDoubleBuffered) {
    if constexpr (kUnrolledSteps > 4) {
      multiply_double_buffered<kUnrolledSteps>(ring, warpgroup, steps, sums);
    }
    multiply_double_buffered<4>(ring, warpgroup, steps, sums);
    multiply_double_buffered<1>(ring, warpgroup, steps, sums);
  } else {
    multiply_single_buffered(ring, warpgroup, steps, sums);
  }
  on_issued();
}
