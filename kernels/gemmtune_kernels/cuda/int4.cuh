// Packed 4-bit weights, layout version 1.
//
// The matrix, padded with zeros, is cut into blobs of 64 rows by 128 k, stored k fastest.
// A blob holds what one warpgroup needs for 128 k, in the order its threads want it:
//
//   codes   u32[2][128][4]  half of k, thread, step of 16 k
//   scales  u16[G][32][2]   group, thread / 4, row g or g + 8; in the activations' type
//   zeros   u8 [G][32][2]   likewise; G = 128 / group size, and at least 1
//
// Thread 32w + 4g + q holds rows 16w + g and 16w + g + 8. In a word, nibbles r and r + 4 are
// register r of the tensor cores' 16×16 A fragment: row g + 8(r % 2), k = 8(r / 2) + 2q + {0, 1}.
#pragma once
#include "ptx/convert.cuh"

template <Element kHalf, int kGroupSize>
struct Int4Blob {
  static constexpr int kRows = 64, kDepth = 128;
  static constexpr int kGroups = kDepth / kGroupSize;
  static constexpr int kScalesStart = kRows * kDepth / 2;
  static constexpr int kZerosStart = kScalesStart + kGroups * kRows * 2;
  static constexpr int kBytes = kZerosStart + kGroups * kRows;

  static DEVICE i64 matrix_bytes(int n, int k) { return offset(ceil_div(n, kRows), 0, k); }
  static DEVICE i64 offset(u32 slab, u32 k_block, int k) {
    return u64(slab) * u32(ceil_div(k, kDepth) * kBytes) + k_block * kBytes;
  }

  // Where a thread of the warpgroup finds its 16 bytes of codes, 4 of scales and 2 of zeros.
  static DEVICE int codes_offset(int half, int thread) { return (half * 128 + thread) * 16; }
  static DEVICE int scales_offset(int group, int thread) {
    return kScalesStart + (group * 32 + thread / 4) * 4;
  }
  static DEVICE int zeros_offset(int group, int thread) {
    return kZerosStart + (group * 32 + thread / 4) * 2;
  }

  // A code in the low bits of 128.0 (bf16) or 1024.0 (fp16) adds itself to it, exactly.
  static constexpr u32 kMagic = kHalf == Element::kBf16 ? 0x43004300 : 0x64006400;

  // One group's parameters for a thread's two rows, each doubled into a pair.
  struct Group {
    u32 scale[2], biased_zero[2];

    DEVICE Group() {}
    DEVICE Group(u32 scales, u16 zeros)
        : scale{__byte_perm(scales, 0, 0x1010), __byte_perm(scales, 0, 0x3232)},
          biased_zero{__byte_perm(zeros, kMagic, 0x5050), __byte_perm(zeros, kMagic, 0x5151)} {}
  };

  // Code minus zero point, which is exact; with `kScaled`, times the scale, which rounds once.
  template <bool kScaled>
  static DEVICE void unpack(u32 word, const Group& group, u32 (&fragment)[4]) {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const u32 biased = ptx::and_or(word >> 4 * r, 0x000F000F, kMagic);
      fragment[r] = ptx::subtract_pairs<kHalf>(biased, group.biased_zero[r % 2]);
      if (kScaled) fragment[r] = ptx::multiply_pairs<kHalf>(fragment[r], group.scale[r % 2]);
    }
  }
};
