// Narrow weights and up to eight tokens, multiplied by `mma.sync`. Unpacking sets the pace here, and
// this way no warp builds descriptors, or waits for the rest of its warpgroup.
#pragma once
#include "hopper/thread_weights.cuh"
#include "ptx/mma.cuh"

static_assert(kTransposed && kTileM == 8 && kBits<kTypeA> == 16);
static_assert(!kScalesSums || Blob::kGroupDepth == Blob::kDepth);

// One slab of a stage's tokens, as second operands.
class TokenFragments {
 public:
  DEVICE TokenFragments(const Ring& ring, int slab) {
    const u32 own = lane_index() % 8 * kSlabRowBytes + lane_index() / 8 * 16;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 chunk = swizzled<kSlabRowBytes>(own + i * 2 * kMmaKBytes);
      ptx::load_matrices<false>(registers_[i], ring.tokens() + chunk + slab * kTokenSlabBytes);
    }
  }

  DEVICE void multiply(float (&sums)[4], const Fragments& weights) const {
#pragma unroll
    for (int i = 0; i < kMmasPerSlab; ++i) {
      const u32* pair = registers_[i / 2] + i % 2 * 2;
      ptx::mma<kTypeA>(sums, weights[i], pair[0], pair[1]);
    }
  }

 private:
  u32 registers_[2][4];
};

template <int kWidth, class Callback>
DEVICE void multiply(Ring& ring, int warpgroup, int steps, Sums& sums, Callback on_issued) {
  clear(sums);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    ring.wait_until_full();
#pragma unroll
    for (int block = 0; block < kBlobsPerStrip; ++block) {
      ThreadWeights weights[kStrips];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        weights[strip].load(ring, warpgroup * kStrips + strip, block);
      }
      Sums group_sums = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const TokenFragments tokens(ring, 2 * block + half);
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          Fragments fragments;
          weights[strip].unpack(half, fragments);
          tokens.multiply((kScalesSums ? group_sums : sums)[strip], fragments);
        }
      }
#if SCALES_SUMS || BLOCK_SCALED
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        add_scaled(sums[strip], group_sums[strip], weights[strip].scales());
      }
#endif
    }
    __syncwarp();
    Ring::release(ring.stage());
  }
  on_issued();
}
