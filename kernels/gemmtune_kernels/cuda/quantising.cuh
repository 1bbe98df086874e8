// How 16-bit tokens become e4m3 or int8. A dynamic scale turns the largest magnitude under it into
// 448 or 127, and a static one is given. No scale depends on more than one token.
#pragma once
#include "halves.cuh"

namespace quantising {

// A thread converts runs of this many values, and eight neighbouring lanes share a block scale.
constexpr int kRun = 16, kRunsPerBlock = 128 / kRun;
constexpr float kLeastMagnitude = 1e-30f;  // Keeps the scale of zeros, and its inverse, finite.

using Run = Vector<float, kRun>;
using Codes = Vector<u16, kRun / 2>;

DEVICE float largest_magnitude(const Run& run, float so_far = kLeastMagnitude) {
#pragma unroll
  for (int i = 0; i < kRun; ++i) so_far = fmaxf(so_far, fabsf(run[i]));
  return so_far;
}

template <int kLanes>
DEVICE float largest_among_lanes(float value) {
#pragma unroll
  for (int bit = 1; bit < kLanes; bit *= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, bit));
  return value;
}

template <Element kCode>
struct Scale {
  static constexpr bool kToIntegers = kCode == Element::kI8;
  static constexpr float kLargestCode = kToIntegers ? 127.0f : 448.0f;

  float value, inverse;

  // `static_scale` may be null.
  static DEVICE Scale of(float magnitude, const float* static_scale, bool power_of_two) {
    Scale scale = {magnitude / kLargestCode, kLargestCode / magnitude};
    if (!static_scale && !power_of_two) return scale;
    constexpr u32 kMantissa = (1u << 23) - 1;
    const u32 rounded_up = (__float_as_uint(scale.value) + kMantissa) & ~kMantissa;
    scale.value = static_scale ? *static_scale : __uint_as_float(rounded_up);
    return {scale.value, 1.0f / scale.value};
  }

  DEVICE Codes codes(const Run& run) const {
    Codes pairs;
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) {
      const float low = run[2 * i] * inverse, high = run[2 * i + 1] * inverse;
      pairs[i] = kToIntegers ? ptx::pack_i8(low, high) : ptx::pack_e4m3(low, high);
    }
    return pairs;
  }
};

}  // namespace quantising
