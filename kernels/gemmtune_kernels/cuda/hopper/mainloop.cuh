// One warpgroup's product over a run of stages. Each weight format defines
//
//   multiply<kWidth>(ring, warpgroup, steps, sums, on_issued)
//
// which overwrites `sums`, releases every stage that it reads, and calls `on_issued` once its last
// wgmma is under way. `steps` is at least one. Sums past `kWidth` mean nothing afterwards.
#pragma once
#include "hopper/ring.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

constexpr int kMmaKBytes = 32;
constexpr int kMmasPerSlab = kSlabRowBytes / kMmaKBytes;

// A wgmma descriptor of K-major rows under the 128-byte swizzle.
class Operand {
 public:
  static DEVICE Operand tokens(const Ring& ring, int offset_bytes = 0) {
    return {ring.first_tokens() + offset_bytes, ring.stage(), kStageTokenBytes};
  }
  static DEVICE Operand weights(const Ring& ring, int offset_bytes = 0) {
    return {ring.first_weights() + offset_bytes, ring.stage(), kStageWeightBytes};
  }

  DEVICE u64 at(u32 offset_bytes) const {
    constexpr u64 kSwizzle128 = 1ull << 62, kEightRowsApart = u64(8 * kSlabRowBytes >> 4) << 32;
    // As a 64-bit sum it is one uniform instruction. Put together from halves, it would be three.
    return (kSwizzle128 | kEightRowsApart | start_) + (offset_bytes >> 4);
  }

 private:
  // Encoding the first stage's address leaves one multiply-add in the loop.
  DEVICE Operand(SharedAddress first_stage, int stage, int stage_bytes)
      : start_(((first_stage & 0x3FFFF) >> 4) + stage * (stage_bytes >> 4)) {}

  u32 start_;
};

// Both operands of a warpgroup's wgmmas, where both are in shared memory.
class StageOperands {
 public:
  DEVICE StageOperands(const Ring& ring, int warpgroup)
      : first_(kTransposed ? Operand::weights(ring, warpgroup * kStrips * kStripBytes)
                           : Operand::tokens(ring, warpgroup * kStrips * kStripBytes)),
        second_(kTransposed ? Operand::tokens(ring) : Operand::weights(ring)) {}

  template <class Sum, int kCount>
  DEVICE void multiply(Sum (&sums)[kCount], int strip, int slab, int i, bool add) const {
    constexpr int kFirstSlabBytes = kTransposed ? kWeightSlabBytes : kTokenSlabBytes;
    const u64 first = first_.at(slab * kFirstSlabBytes + strip * kStripBytes + i * kMmaKBytes);
    const u64 second = second_.at(slab * kMmaN * kSlabRowBytes + i * kMmaKBytes);
    ptx::wgmma<kTypeA>(sums, first, second, add);
  }

 private:
  static constexpr int kStripBytes = kStripRows * kSlabRowBytes;
  Operand first_, second_;
};

DEVICE void wait_for_operands(const Ring& ring) {
  ring.wait_until_full();
  if constexpr (kCopiesRows) ptx::fence_for_async_reads();
}

template <class T, int kCount>
DEVICE void pin_all(T (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) ptx::pin(registers[i]);
}

template <class T, int kOuter, int kInner>
DEVICE void pin_all(T (&registers)[kOuter][kInner]) {
#pragma unroll
  for (int i = 0; i < kOuter; ++i) pin_all(registers[i]);
}

template <class Sum>
DEVICE void clear(Sum (&sums)[kStrips][kMmaN / 2]) {
#pragma unroll
  for (int i = 0; i < kStrips * kMmaN / 2; ++i) sums[i / (kMmaN / 2)][i % (kMmaN / 2)] = 0;
}

// Those of a strip's sums that a wgmma of this width writes.
template <int kWidth, class Sum>
DEVICE auto& narrowed(Sum (&sums)[kMmaN / 2]) {
  return reinterpret_cast<Sum (&)[kWidth / 2]>(sums);
}

#if TOKEN_BITS == 8 && WEIGHT_BITS == 4
#include "hopper/mainloop_w4a8.cuh"
#elif WARP_MMA
#include "hopper/mainloop_warp_mma.cuh"
#elif TOKEN_BITS > WEIGHT_BITS
#include "hopper/mainloop_unpacking.cuh"
#elif TOKEN_BITS == 8 && !INTEGER_SUMS
#include "hopper/mainloop_fp8.cuh"
#else
#include "hopper/mainloop_dense.cuh"
#endif

template <int kWidth, class Callback>
DEVICE void multiply_rows(Ring& ring, int warpgroup, int steps, int rows, Sums& sums,
                          Callback on_issued) {
  if constexpr (kWidth > kLeastWidth) {
    if (rows <= kWidth - kWidthStep) {
      return multiply_rows<kWidth - kWidthStep>(ring, warpgroup, steps, rows, sums, on_issued);
    }
  }
  multiply<kWidth>(ring, warpgroup, steps, sums, on_issued);
}

// `multiply`, at the narrowest width that covers the tile's tokens, unless its group is too tall.
template <class Callback>
DEVICE void multiply_tile(Ring& ring, int warpgroup, int steps, const Tile& tile, Sums& sums,
                          Callback on_issued) {
  // Unless all widths start from the same registers, the compiler serialises their wgmmas.
  if constexpr (kNarrows) clear(sums), pin_all(sums);
  const bool keeps_in_step = kMostNarrowedRows && tile.group_rows > kMostNarrowedRows;
  const int rows = keeps_in_step ? kTileM : tile.end_row - tile.row;
  multiply_rows<kMmaN>(ring, warpgroup, steps, rows, sums, on_issued);
}
