// A model of cuda/ptx/convert.cuh.
#pragma once
#include "machine.h"

namespace ptx {

template <Element kHalf>
u32 pack(double low, double high) {
  return machine::encode(kHalf, low) | machine::encode(kHalf, high) << 16;
}

template <Element kHalf>
float low_to_float(u32 pair) {
  return machine::decode(kHalf, pair);
}

template <Element kHalf>
u32 fma_pairs(u32 a, u32 b, u32 c) {
  const auto exact = [=](int shift) {
    const auto value = [=](u32 pair) -> double { return low_to_float<kHalf>(pair >> shift); };
    return value(a) * value(b) + value(c);
  };
  return pack<kHalf>(exact(0), exact(16));
}

template <Element kHalf>
u32 subtract_pairs(u32 a, u32 b) {
  return fma_pairs<kHalf>(b, pack<kHalf>(-1, -1), a);
}

template <Element kHalf>
u32 multiply_pairs(u32 a, u32 b) {
  return fma_pairs<kHalf>(a, b, 0x80008000);
}

inline u32 doubled(u32 pair, int half) { return u16(pair >> 16 * half) * 0x10001u; }

inline u32 and_or(u32 value, u32 mask, u32 bits) { return (value & mask) | bits; }

inline u16 pack_e4m3(float low, float high) {
  return machine::encode(Element::kE4m3, low) | machine::encode(Element::kE4m3, high) << 8;
}

inline u16 pack_i8(float low, float high) {
  const auto byte = [](float x) { return u8(x == x ? int(rintf(fminf(fmaxf(x, -128), 127))) : 0); };
  return byte(low) | byte(high) << 8;
}

inline u32 extend_signs(u32 bytes) {
  return u16(static_cast<signed char>(bytes)) | u32(static_cast<signed char>(bytes >> 8)) << 16;
}

inline u32 byte_distances(u32 a, u32 b) {
  u32 distances = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    const u32 one = a >> shift & 0xFF, other = b >> shift & 0xFF;
    distances |= (one > other ? one - other : other - one) << shift;
  }
  return distances;
}

}  // namespace ptx
