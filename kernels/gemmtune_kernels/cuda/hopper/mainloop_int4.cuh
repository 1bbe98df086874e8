// 4-bit weights, unpacked in registers into wgmma's first operand, 64 k at a time. One set of
// fragments is unpacked while the tensor cores read the other.
#pragma once

static_assert(kTransposed, "only wgmma's first operand can come from registers");

// With few tokens it is cheaper to scale a group's sums than each of its weights.
constexpr bool kScalesSums = SCALES_SUMS;
static_assert(!kScalesSums || (kStrips == 1 && Blob::kGroups == 1));

using Fragments = u32[kMmasPerSlab][4];

// This thread's part of one blob.
class ThreadBlob {
 public:
  DEVICE void load(SharedAddress blob) {
    const int thread = threadIdx.x % kWarpgroupThreads;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      codes_[half] = ptx::shared<Vector<u32, 4>>(blob + Blob::codes_offset(half, thread));
    }
#pragma unroll
    for (int group = 0; group < Blob::kGroups; ++group) {
      scales_[group] = ptx::shared<u32>(blob + Blob::scales_offset(group, thread));
      zeros_[group] = ptx::shared<u16>(blob + Blob::zeros_offset(group, thread));
    }
  }

  DEVICE void unpack(int half, Fragments& fragments) const {
#pragma unroll
    for (int i = 0; i < kMmasPerSlab; ++i) {
      const int group = (half * kMmasPerSlab + i) * 16 / kInt4GroupSize;
      Blob::unpack<!kScalesSums>(codes_[half][i], {scales_[group], zeros_[group]}, fragments[i]);
    }
    pin_all(fragments);
  }

  DEVICE float scale(int row_half) const {
    return ptx::low_to_float<kTypeA>(scales_[0] >> 16 * row_half);
  }

 private:
  Vector<u32, 4> codes_[2];
  u32 scales_[Blob::kGroups];
  u16 zeros_[Blob::kGroups];
};

DEVICE SharedAddress blob_address(const Ring& ring, int tile_strip, int blob) {
  return ring.weights() + (tile_strip * kBlobsPerStrip + blob) * Blob::kBytes;
}

DEVICE void issue(float (&sums)[kMmaN / 2], Fragments& weights, Operand tokens, int slab,
                  bool add) {
  ptx::wgmma_fence();
#pragma unroll
  for (int i = 0; i < kMmasPerSlab; ++i) {
    const u64 descriptor = tokens.at(slab * kTokenSlabBytes + i * kMmaKBytes);
    ptx::wgmma<kTypeA>(sums, weights[i], descriptor, add || i);
  }
  ptx::wgmma_commit();
}

template <class Callback>
DEVICE void multiply_scaling_weights(Ring& ring, int warpgroup, int steps, Sums& sums,
                                     Callback on_issued) {
  Fragments fragments[2];
  int previous_stage = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    const auto tokens = Operand::tokens(ring);
    wait_for_operands(ring);
    ThreadBlob blobs[kStrips];
#pragma unroll
    for (int unit = 0; unit < kSlabs * kStrips; ++unit) {
      const int slab = unit / kStrips, strip = unit % kStrips;
      const SharedAddress blob = blob_address(ring, warpgroup * kStrips + strip, slab / 2);
      if (slab % 2 == 0) blobs[strip].load(blob);
      blobs[strip].unpack(slab % 2, fragments[unit % 2]);
      issue(sums[strip], fragments[unit % 2], tokens, slab, step || slab);
      ptx::wgmma_wait<1>();
      if (unit == 0 && step) Ring::release(previous_stage);
    }
    __syncwarp();
    previous_stage = ring.stage();
  }
  on_issued();
  ptx::wgmma_wait<0>();
  pin_all(sums);
  Ring::release(previous_stage);
}

template <class Callback>
DEVICE void multiply_scaling_sums(Ring& ring, int warpgroup, int steps, Sums& sums,
                                  Callback on_issued) {
  clear(sums);
  Fragments fragments[2];
  float group_sums[kMmaN / 2];
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    const auto tokens = Operand::tokens(ring);
    wait_for_operands(ring);
    ThreadBlob blobs[kBlobsPerStrip];
#pragma unroll
    for (int b = 0; b < kBlobsPerStrip; ++b) blobs[b].load(blob_address(ring, warpgroup, b));
    __syncwarp();
    blobs[0].unpack(0, fragments[0]);
#pragma unroll
    for (int b = 0; b < kBlobsPerStrip; ++b) {
      const bool last = b == kBlobsPerStrip - 1;
      pin_all(group_sums);
      issue(group_sums, fragments[0], tokens, 2 * b, false);
      blobs[b].unpack(1, fragments[1]);
      issue(group_sums, fragments[1], tokens, 2 * b + 1, true);
      if (!last) {
        ptx::wgmma_wait<1>();
        blobs[b + 1].unpack(0, fragments[0]);
      }
      ptx::wgmma_wait<0>();
      pin_all(group_sums);
      if (last) Ring::release(ring.stage());
#pragma unroll
      for (int i = 0; i < kMmaN / 2; ++i) {
        sums[0][i] = fmaf(group_sums[i], blobs[b].scale(i / 2 % 2), sums[0][i]);
      }
    }
  }
  on_issued();
}

template <class Callback>
DEVICE void multiply(Ring& ring, int warpgroup, int steps, Sums& sums, Callback on_issued) {
  if constexpr (kScalesSums) {
    multiply_scaling_sums(ring, warpgroup, steps, sums, on_issued);
  } else {
    multiply_scaling_weights(ring, warpgroup, steps, sums, on_issued);
  }
}
