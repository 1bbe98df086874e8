// Narrow weights, unpacked in registers into wgmma's first operand, 64 k at a time. One set of
// fragments is unpacked while the tensor cores read the other.
#pragma once
#include "hopper/thread_weights.cuh"

static_assert(kTransposed, "only wgmma's first operand can come from registers");
static_assert(!kScalesSums || (kStrips == 1 && Blob::kGroupDepth == Blob::kDepth));

#if !SCALES_SUMS && !BLOCK_SCALED
template <int kWidth, class Callback>
DEVICE void multiply(Ring& ring, int warpgroup, int steps, Sums& sums, Callback on_issued) {
  Fragments fragments[2];
  int previous_stage = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    const auto tokens = Operand::tokens(ring);
    wait_for_operands(ring);
    ThreadWeights weights[kStrips];
#pragma unroll
    for (int unit = 0; unit < kSlabs * kStrips; ++unit) {
      const int slab = unit / kStrips, strip = unit % kStrips;
      if (slab % 2 == 0) weights[strip].load(ring, warpgroup * kStrips + strip, slab / 2);
      weights[strip].unpack(slab % 2, fragments[unit % 2]);
      issue(narrowed<kWidth>(sums[strip]), fragments[unit % 2], tokens, slab, step || slab);
      ptx::wgmma_wait<1>();
      if (unit == 0 && step) Ring::release(previous_stage);
    }
    // Each loop that ends with wgmmas in flight keeps registers of its own for their fragments.
    if (kWidth < kMmaN) ptx::wgmma_wait<0>();
    __syncwarp();
    previous_stage = ring.stage();
  }
  on_issued();
  ptx::wgmma_wait<0>();
  pin_all(sums);
  Ring::release(previous_stage);
}
#else
template <int kWidth, class Callback>
DEVICE void multiply(Ring& ring, int warpgroup, int steps, Sums& sums, Callback on_issued) {
  clear(sums);
  Fragments fragments[2];
  float group_sums[kWidth / 2];
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    const auto tokens = Operand::tokens(ring);
    wait_for_operands(ring);
    ThreadWeights weights[kBlobsPerStrip];
#pragma unroll
    for (int b = 0; b < kBlobsPerStrip; ++b) weights[b].load(ring, warpgroup, b);
    __syncwarp();
    weights[0].unpack(0, fragments[0]);
#pragma unroll
    for (int b = 0; b < kBlobsPerStrip; ++b) {
      const bool last = b == kBlobsPerStrip - 1;
      pin_all(group_sums);
      issue(group_sums, fragments[0], tokens, 2 * b, false);
      weights[b].unpack(1, fragments[1]);
      issue(group_sums, fragments[1], tokens, 2 * b + 1, true);
      if (!last) {
        ptx::wgmma_wait<1>();
        weights[b + 1].unpack(0, fragments[0]);
      }
      ptx::wgmma_wait<0>();
      pin_all(group_sums);
      if (last && !kInBlobs) __syncwarp();  // Rows stay in the stage until they are unpacked.
      if (last) Ring::release(ring.stage());
      add_scaled(sums[0], group_sums, weights[b].scales());
    }
  }
  on_issued();
}
#endif
