// Blobs of 4-bit or 8-bit integers, layout version 1. After the codes come
//
//   scales  u16[G][32][2]   group, thread / 4, row g or g + 8; in the activations' type
//   zeros   u8 [G][32][2]   likewise; G = 128 / group size, and at least 1
//
// In 4 bits a step is one word, whose nibbles r and r + 4 are register r. In 8 bits it is two, and
// register r is bytes r % 2 and r % 2 + 2 of word r / 2. Bytes are stored less 128, as signed ones.
#pragma once
#include "blobs/frame.cuh"
#include "widen.cuh"

template <Element kHalf, int kCodeBits, int kGroupSize>
struct IntegerBlob : BlobFrame<kCodeBits, 128 / kGroupSize * 64 * 3> {
  using Frame = BlobFrame<kCodeBits, 128 / kGroupSize * 64 * 3>;
  static constexpr int kGroupDepth = kGroupSize;
  static constexpr float kProductScale = 1.0f;

  struct Parameters {
    u32 scales;
    u16 zeros;

    DEVICE float scale(int row_half) const {
      return ptx::low_to_float<kHalf>(scales >> 16 * row_half);
    }
  };

  static DEVICE Parameters load_parameters(SharedAddress blob, int group, int thread) {
    constexpr int kZerosStart = Frame::kCodeBytes + Frame::kDepth / kGroupSize * Frame::kRows * 2;
    const int slot = group * 32 + thread / 4;
    return {ptx::shared<u32>(blob + (Frame::kCodeBytes + slot * 4)),
            ptx::shared<u16>(blob + (kZerosStart + slot * 2))};
  }

  // For each of a thread's two rows, doubled into a pair.
  struct Group {
    u32 scale[2], zero[2];

    DEVICE Group() {}
    DEVICE Group(const Parameters& own)
        : scale{__byte_perm(own.scales, 0, 0x1010), __byte_perm(own.scales, 0, 0x3232)},
          zero{__byte_perm(own.zeros, kBase, 0x5050), __byte_perm(own.zeros, kBase, 0x5151)} {
      if constexpr (kCodeBits == 8) {
        zero[0] = signed_bytes(zero[0]), zero[1] = signed_bytes(zero[1]);
      } else {
        const u32 high_zero = __byte_perm(own.zeros, 0, 0x4141) * 16 + kHighBase;
        zero[1] = ptx::multiply_pairs<kHalf>(high_zero, kHighFactor | kSigns);  // To be added.
        if (kQuartered) scale[1] = ptx::multiply_pairs<kHalf>(scale[1], kBf16Fours);
      }
    }
  };

  // Code minus zero point, which is exact; with `kScaled`, times the scale, which rounds once.
  template <bool kScaled = true>
  static DEVICE void unpack(const typename Frame::Codes& codes, int step, const Group& group,
                            u32 (&fragment)[4]) {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const u32 zero = group.zero[r % 2];
      fragment[r] = kCodeBits == 8 ? byte_less(zero, codes.word(step, r / 2) >> r % 2 * 8)
                                   : nibble_less(zero, codes.word(step) >> r / 2 * 8, r % 2);
      if (kScaled) fragment[r] = ptx::multiply_pairs<kHalf>(fragment[r], group.scale[r % 2]);
    }
  }

  // What the sums of weights that were unpacked without `kScaled` then need.
  static DEVICE float sum_scale(const Parameters& own, int row_half) {
    return own.scale(row_half) * (kQuartered && row_half ? 4.0f : 1.0f);
  }

 private:
  // In 4 bits both code and zero point keep this addend, and it cancels.
  static constexpr u32 kBase = kIntegerBase<kHalf>;

  // A high nibble is read where it lies, which saves a shift, and the subtraction multiplies it too.
  // fp16 takes 1024 + 16 × code, times 1 / 16. bf16 has only seven bits of mantissa, but from zero
  // its numbers are evenly spaced for eight. The largest factor, 2^127, brings them to code / 4.
  static constexpr bool kQuartered = kCodeBits == 4 && kHalf == Element::kBf16;
  static constexpr u32 kHighBase = kQuartered ? 0 : kBase;
  static constexpr u32 kHighFactor = kQuartered ? 0x7F007F00 : 0x2C002C00;
  static constexpr u32 kBf16Fours = 0x40804080, kSigns = 0x80008000;

  static DEVICE u32 nibble_less(u32 zero, u32 word, bool high) {
    if (!high) return ptx::subtract_pairs<kHalf>(ptx::and_or(word, 0x000F000F, kBase), zero);
    const u32 code = ptx::and_or(word, 0x00F000F0, kHighBase);
    return ptx::fma_pairs<kHalf>(code, kHighFactor, zero);
  }

  static DEVICE u32 byte_less(u32 zero, u32 word) {
    return ptx::subtract_pairs<kHalf>(signed_bytes(word), zero);
  }

  static DEVICE u32 signed_bytes(u32 word) { return widen_signed_bytes<kHalf>(word); }
};
