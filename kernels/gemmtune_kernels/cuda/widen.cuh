// Pairs of 8-bit numbers as pairs of 16-bit floats, exactly, and with no need of FP8 units.
#pragma once
#include "ptx/convert.cuh"

// Up to eight bits in the low end of 128.0 (bf16) or 1024.0 (fp16) add themselves to it, exactly,
// provided that in bf16 the eighth comes alone.
template <Element kHalf>
constexpr u32 kIntegerBase = kHalf == Element::kBf16 ? 0x43004300 : 0x64006400;

// Of bytes 0 and 2: their low seven bits, less their sign bit.
template <Element kHalf>
DEVICE u32 widen_signed_bytes(u32 word) {
  return ptx::subtract_pairs<kHalf>(ptx::and_or(word, 0x007F007F, kIntegerBase<kHalf>),
                                    ptx::and_or(word, 0x00800080, kIntegerBase<kHalf>));
}

// For e4m3 it puts each number's bits at the sign and the low end of the wider exponent, and then
// mends the bias with a multiplication. Subnormals come out right; e4m3's NaN reads as 480.
template <Element kHalf, Element kByte>
DEVICE u32 widen(u16 pair) {
  if (kByte == Element::kI8) return widen_signed_bytes<kHalf>(__byte_perm(pair, 0, 0x4140));
  constexpr bool kBf16 = kHalf == Element::kBf16;
  constexpr u32 kBiasRatio = kBf16 ? 0x7B807B80 : 0x5C005C00;  // 2^120 and 2^8.
  constexpr u32 kShift = kBf16 ? 4 : 7, kSignsAndMagnitudes = 0x80008000 | 0x007F007F << kShift;
  const u32 widened = ptx::extend_signs(pair) << kShift & kSignsAndMagnitudes;
  return ptx::multiply_pairs<kHalf>(widened, kBiasRatio);
}
