// Conversions and arithmetic on pairs of 16-bit floats, which live in 32-bit words.
#pragma once
#include "types.cuh"

namespace ptx {

template <Element kHalf>
DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (kHalf == Element::kBf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <Element kHalf>
DEVICE float low_to_float(u32 pair) {
  if constexpr (kHalf == Element::kBf16) {
    return __uint_as_float(pair << 16);
  } else {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(pair)));
    return value;
  }
}

// sm_80 has no bf16 subtraction or multiplication, only an FMA, which is as fast.
template <Element kHalf>
DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  u32 result;
  if constexpr (kHalf == Element::kBf16) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

template <Element kHalf>
DEVICE u32 subtract_pairs(u32 a, u32 b) {
  constexpr u32 kMinusOnes = kHalf == Element::kBf16 ? 0xBF80BF80 : 0xBC00BC00;
  return fma_pairs<kHalf>(b, kMinusOnes, a);
}

template <Element kHalf>
DEVICE u32 multiply_pairs(u32 a, u32 b) {
  constexpr u32 kMinusZeros = 0x80008000;
  return fma_pairs<kHalf>(a, b, kMinusZeros);
}

// One half of a pair, twice. Written so, it is a free modifier of the instruction that reads it.
DEVICE u32 doubled(u32 pair, int half) {
  u16 halves[2];
  u32 result;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(result) : "h"(halves[half]));
  return result;
}

// (value & mask) | bits in one instruction; the compiler would use two for two constants.
DEVICE u32 and_or(u32 value, u32 mask, u32 bits) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

// Rounds to nearest and saturates at ±448. Needs sm_89.
DEVICE u16 pack_e4m3(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

// Rounds to nearest and saturates at -128 and 127.
DEVICE u16 pack_i8(float low, float high) {
  int bytes[2];
  asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(bytes[0]) : "f"(low));
  asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(bytes[1]) : "f"(high));
  return u16(__byte_perm(bytes[0], bytes[1], 0x40));
}

// The two low bytes, each extended by its sign to 16 bits.
DEVICE u32 extend_signs(u32 bytes) {
  u32 pair;
  asm("prmt.b32 %0, %1, 0, 0x9180;" : "=r"(pair) : "r"(bytes));
  return pair;
}

// |a - b| in each unsigned byte.
DEVICE u32 byte_distances(u32 a, u32 b) {
  u32 distances;
  asm("vabsdiff4.u32.u32.u32 %0, %1, %2, %3;" : "=r"(distances) : "r"(a), "r"(b), "r"(0));
  return distances;
}

}  // namespace ptx
