// FP8 operands. The tensor cores keep too few bits to sum far, so each block of 128 k is summed
// there, then scaled and added in fp32. Another warpgroup has the tensor cores meanwhile.
#pragma once

// The scales of one strip and slab, for this thread's part of the fragment.
class BlockScales {
 public:
  DEVICE BlockScales(SharedAddress scales, int tile_strip) {
    const int warp_row = tile_strip * kStripRows + threadIdx.x / kWarpThreads % 4 * 16;
    const int first_token = kTransposed ? lane_index() % 4 * 2 : warp_row + lane_index() / 4;
    const int first_run = kTransposed ? warp_row / kScaleRunRows : 0;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const int token = first_token + (kTransposed ? i / 2 * 8 + i % 2 : i * 8);
      tokens_[i] = ptx::shared<float>(scales + token * sizeof(float));
    }
#pragma unroll
    for (int i = 0; i < kWeights; ++i) {
      const int slot = kTileM + first_run * kScalesPerRun + i;
      // The epilogue applies weight scales that do not change along k.
      weights_[i] = kScaling == Scaling::kBlock ? ptx::shared<float>(scales + slot * 4) : 1.0f;
    }
  }

  // For accumulator `i`.
  DEVICE float operator[](int i) const {
    const int row_half = i / 2 % 2, column_chunk = i / 4;
    if (kTransposed) return tokens_[column_chunk * 2 + i % 2] * weights_[row_half % kScalesPerRun];
    const int run = column_chunk * 8 / kScaleRunRows;
    return tokens_[row_half] * weights_[run * kScalesPerRun + column_chunk % kScalesPerRun];
  }

 private:
  static constexpr int kTokens = kTransposed ? kMmaN / 4 : 2;
  static constexpr int kWeights = kTransposed ? kScalesPerRun : kWeightScales;
  float tokens_[kTokens], weights_[kWeights];
};

template <class Callback>
DEVICE void multiply(Ring& ring, int warpgroup, int steps, Sums& sums, Callback on_issued) {
  clear(sums);
  float block[kMmaN / 2];
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    const StageOperands operands(ring, warpgroup);
    wait_for_operands(ring);
#pragma unroll
    for (int unit = 0; unit < kSlabs * kStrips; ++unit) {
      const int slab = unit / kStrips, strip = unit % kStrips;
      pin_all(block);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kMmasPerSlab; ++i) operands.multiply(block, strip, slab, i, i);
      ptx::wgmma_commit();
      const BlockScales scales(ring.scales() + slab * kScaleSlabBytes, warpgroup * kStrips + strip);
      ptx::wgmma_wait<0>();
      pin_all(block);
      if (unit == kSlabs * kStrips - 1) {
        __syncwarp();  // Every lane has read its scales.
        Ring::release(ring.stage());
      }
#pragma unroll
      for (int i = 0; i < kMmaN / 2; ++i) sums[strip][i] = fmaf(block[i], scales[i], sums[strip][i]);
    }
  }
  on_issued();
}
