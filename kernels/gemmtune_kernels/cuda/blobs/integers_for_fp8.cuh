// Blobs of 4-bit integers in the order of FP8 tensor cores, layout version 1.
//
// They are as in integers.cuh, with bf16 scales, except that byte j of a step's word holds
// k = 4q + j: row g in its low nibble, and row g + 8 in its high one.
#pragma once
#include "blobs/integers.cuh"
#include "ptx/control.cuh"

template <bool kFp8Tokens, int kGroupSize>
struct BlobForFp8;

template <int kGroupSize>
struct BlobForFp8<true, kGroupSize> : IntegerBlob<Element::kBf16, 4, kGroupSize> {
  // The bytes from 0 to 15, read as e4m3, are those numbers over this.
  static constexpr float kProductScale = 0x1p9f;

  // Code minus zero point for one row and step, as four e4m3. A byte of `signs` starts from 128, so
  // that it never borrows, and keeps its top bit unless the code is the greater.
  static DEVICE u32 unpack_row(u32 word, u16 zeros, int row_half) {
    const u32 codes = word >> 4 * row_half & 0x0F0F0F0F;
    const u32 zero = __byte_perm(zeros, 0, row_half * 0x1111);
    const u32 signs = ptx::opaque(0x80808080 + zero) - codes;
    return ptx::and_or(signs, 0x80808080, ptx::byte_distances(codes, zero));
  }

  static DEVICE float sum_scale(const typename BlobForFp8::Parameters& own, int row_half) {
    return own.scale(row_half);
  }
};

// For 16-bit tokens, a thread makes the words of integers.cuh from those of two others.
template <int kGroupSize>
struct BlobForFp8<false, kGroupSize> : IntegerBlob<Element::kBf16, 4, kGroupSize> {
  struct Codes : IntegerBlob<Element::kBf16, 4, kGroupSize>::Codes {
    DEVICE void load(SharedAddress blob, int half, int thread) {
      const int lower = half * kWarpgroupThreads + (thread & ~3) + thread % 4 / 2;
      const auto low = ptx::shared<Vector<u32, 4>>(blob + lower * 16);
      const auto high = ptx::shared<Vector<u32, 4>>(blob + (lower + 2) * 16);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        this->vectors_[0][i] = __byte_perm(low[i], high[i], thread % 2 ? 0x7362 : 0x5140);
      }
    }
  };
};
