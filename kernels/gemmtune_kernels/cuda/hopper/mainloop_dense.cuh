// 16-bit or int8 operands, which the tensor cores sum to the end. One stage's wgmmas run while the
// next stage's are issued.
#pragma once

template <int kWidth, class Sum, class Callback>
DEVICE void accumulate(Ring& ring, int warpgroup, int steps, Sum (&sums)[kStrips][kMmaN / 2],
                       Callback on_issued) {
  int previous_stage = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    const StageOperands operands(ring, warpgroup);
    wait_for_operands(ring);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSlabs * kMmasPerSlab; ++i) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        operands.multiply(narrowed<kWidth>(sums[strip]), strip, i / kMmasPerSlab, i % kMmasPerSlab,
                          step || i);
      }
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
    if (step) Ring::release(previous_stage);
    previous_stage = ring.stage();
  }
  on_issued();
  ptx::wgmma_wait<0>();
  pin_all(sums);
  Ring::release(previous_stage);
}

template <int kWidth, class Callback>
DEVICE void multiply(Ring& ring, int warpgroup, int steps, Sums& sums, Callback on_issued) {
#if INTEGER_SUMS
  // Left undefined, integers would hold their registers through the last tile's epilogue.
  int integers[kStrips][kMmaN / 2] = {};
  accumulate<kWidth>(ring, warpgroup, steps, integers, on_issued);
#pragma unroll
  for (int i = 0; i < kStrips * kMmaN / 2; ++i) {
    sums[i / (kMmaN / 2)][i % (kMmaN / 2)] = float(integers[i / (kMmaN / 2)][i % (kMmaN / 2)]);
  }
#else
  accumulate<kWidth>(ring, warpgroup, steps, sums, on_issued);
#endif
}
