// 4-bit weights for FP8 tokens. Each blob is unpacked to e4m3, exactly, while the tensor cores sum
// the one before it. Its sums are then scaled and added in fp32.
#pragma once
#include "hopper/thread_weights.cuh"

static_assert(kTransposed && Blob::kGroupDepth == kSlabK);

// A warpgroup's share of a stage, which it takes strips fastest.
constexpr int kStageBlobs = kSlabs * kStrips;

struct UnpackedBlob {
  Fragments fragments;
  GroupScales scales;

  DEVICE void unpack(const Ring& ring, int warpgroup, int blob) {
    if (blob == 0) wait_for_operands(ring);
    ThreadWeights weights;
    weights.load(ring, warpgroup * kStrips + blob % kStrips, blob / kStrips);
    __syncwarp();
    weights.unpack(fragments);
    scales = weights.scales();
  }
};

// Starts with its first blob in `blobs[0]`. Unless it `ends` the tile, it unpacks one past its own.
template <int kWidth, int kSteps>
DEVICE void multiply_run(Ring& ring, int warpgroup, bool ends, UnpackedBlob (&blobs)[2],
                         Sums& sums) {
  float blob_sums[kWidth / 2];
#pragma unroll
  for (int i = 0; i < kSteps * kStageBlobs; ++i) {
    const int blob = i % kStageBlobs, stage = ring.stage();
    const bool ends_stage = blob == kStageBlobs - 1;
    pin_all(blob_sums);
    issue(blob_sums, blobs[i % 2].fragments, Operand::tokens(ring), blob / kStrips, false);
    if (ends_stage) ring.advance();
    if (!ends || i < kSteps * kStageBlobs - 1) {
      blobs[(i + 1) % 2].unpack(ring, warpgroup, (i + 1) % kStageBlobs);
    }
    ptx::wgmma_wait<0>();
    pin_all(blob_sums);
    if (ends_stage) Ring::release(stage);
    add_scaled(sums[blob % kStrips], blob_sums, blobs[i % 2].scales);
  }
}

template <int kWidth, class Callback>
DEVICE void multiply(Ring& ring, int warpgroup, int steps, Sums& sums, Callback on_issued) {
  constexpr int kRun = 1 + kStageBlobs % 2;  // An even number of blobs, so that none must move.
  clear(sums);
  UnpackedBlob blobs[2];
  blobs[0].unpack(ring, warpgroup, 0);
#pragma unroll 1
  for (; steps >= kRun; steps -= kRun) {
    multiply_run<kWidth, kRun>(ring, warpgroup, steps == kRun, blobs, sums);
  }
  if (kRun > 1 && steps) multiply_run<kWidth, 1>(ring, warpgroup, true, blobs, sums);
  on_issued();
}
