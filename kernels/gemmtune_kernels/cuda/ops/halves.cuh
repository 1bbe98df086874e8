// Runs of 16-bit floats, which the ops compute on as fp32.
#pragma once
#include "ptx/convert.cuh"

constexpr Element kHalf = Element(ELEMENT);

template <int kCount>
DEVICE Vector<float, kCount> widened(const Vector<u16, kCount>& halves) {
  Vector<float, kCount> values;
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = ptx::low_to_float<kHalf>(halves[i]);
  return values;
}

// The address is aligned to the run's size, up to 16 bytes.
template <int kCount>
DEVICE Vector<u16, kCount> load_run(const u16* source) {
  return *reinterpret_cast<const Vector<u16, kCount>*>(source);
}
