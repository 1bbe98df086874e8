// A thread's share of 64 weight rows by 128 k, on their way from a stage to wgmma's registers.
//
//   load(ring, tile_strip, block)   the stage must be full
//   unpack(half, fragments)         64 k, scaled unless `kScalesSums`
//   scales()                        what the sums then need
#pragma once
#include "hopper/ring.cuh"
#include "widen.cuh"

// With few tokens it is cheaper to scale a group's sums than each of its weights. FP8's block
// scales always multiply sums, so that no weight is rounded.
constexpr bool kScalesSums = SCALES_SUMS || kBlockScaled;

using Fragments = u32[kMmasPerSlab][4];

template <int kCount>
DEVICE void issue(float (&sums)[kCount], Fragments& weights, Operand tokens, int slab, bool add) {
  ptx::wgmma_fence();
#pragma unroll
  for (int i = 0; i < kMmasPerSlab; ++i) {
    const u64 descriptor = tokens.at(slab * kTokenSlabBytes + i * kMmaKBytes);
    ptx::wgmma<kTypeA>(sums, weights[i], descriptor, add || i);
  }
  ptx::wgmma_commit();
}

// For a thread's two rows, g and g + 8.
using GroupScales = Vector<float, 2>;

template <int kCount>
DEVICE void add_scaled(float (&sums)[kMmaN / 2], const float (&group_sums)[kCount],
                       GroupScales scales) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] = fmaf(group_sums[i], scales[i / 2 % 2], sums[i]);
}

#if PACKING
class ThreadWeights {
 public:
  DEVICE void load(const Ring& ring, int tile_strip, int block) {
    const SharedAddress blob =
        ring.weights() + (tile_strip * kBlobsPerStrip + block) * Blob::kBytes;
    const int thread = threadIdx.x % kWarpgroupThreads;
#pragma unroll
    for (int half = 0; half < 2; ++half) codes_[half].load(blob, half, thread);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      parameters_[group] = Blob::load_parameters(blob, group, thread);
    }
  }

#if TOKEN_BITS == 16
  DEVICE void unpack(int half, Fragments& fragments) const {
#pragma unroll
    for (int i = 0; i < kMmasPerSlab; ++i) {
      const int step = half * kMmasPerSlab + i, group = step * 16 / Blob::kGroupDepth;
      Blob::unpack<!kScalesSums>(codes_[half], step, parameters_[group], fragments[i]);
    }
    pin_all(fragments);
  }
#else
  // All 128 k at once.
  DEVICE void unpack(Fragments& fragments) const {
#pragma unroll
    for (int i = 0; i < 4 * kMmasPerSlab; ++i) {
      const u32 word = codes_[i / 8].word(i / 2);
      fragments[i / 4][i % 4] = Blob::unpack_row(word, parameters_[0].zeros, i % 2);
    }
    pin_all(fragments);
  }
#endif

#if SCALES_SUMS || TOKEN_BITS == 8
  DEVICE GroupScales scales() const {
    return {Blob::sum_scale(parameters_[0], 0), Blob::sum_scale(parameters_[0], 1)};
  }
#endif

 private:
  static constexpr int kGroups = Blob::kDepth / Blob::kGroupDepth;

  Blob::Codes codes_[2];
  Blob::Parameters parameters_[kGroups];
};
#else
// Rows of bytes, as TMA leaves them. A pair at a time is all that lies as wgmma wants it.
class ThreadWeights {
 public:
  DEVICE void load(const Ring& ring, int tile_strip, int block) {
    const u32 warp_row = tile_strip * kStripRows + threadIdx.x / kWarpThreads % 4 * 16;
    const u32 own = (warp_row + lane_index() / 4) * kSlabRowBytes + lane_index() % 4 * 2;
    first_pair_ = ring.weights() + block * kWeightSlabBytes + swizzled<kSlabRowBytes>(own);
#pragma unroll
    for (int i = 0; kBlockScaled && i < kScalesPerRun; ++i) {
      const u32 slot = kTileM + warp_row / kScaleRunRows * kScalesPerRun + i;
      scales_[i] = ptx::shared<float>(ring.scales() + block * kScaleSlabBytes + slot * 4);
    }
  }

  DEVICE void unpack(int half, Fragments& fragments) const {
#pragma unroll
    for (int i = 0; i < 4 * kMmasPerSlab; ++i) {
      const int step = half * kMmasPerSlab + i / 4, r = i % 4;
      const SharedAddress pair = (first_pair_ ^ step * 16) + r % 2 * 8 * kSlabRowBytes + r / 2 * 8;
      fragments[i / 4][r] = widen<kTypeA, kTypeB>(ptx::shared<u16>(pair));
    }
    pin_all(fragments);
  }

  DEVICE GroupScales scales() const { return {scales_[0], scales_[kScalesPerRun - 1]}; }

 private:
  SharedAddress first_pair_;
  float scales_[kScalesPerRun];
};
#endif
