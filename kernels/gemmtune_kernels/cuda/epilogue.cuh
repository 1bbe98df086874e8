// D = activation((α·A·B + β·C)·channel_scale + bias), for every family.
// Rows count from the start of the group. Columns are those of B, unless named `out_column`.
#pragma once
#include "blobs/blob.cuh"
#include "gemm_args.cuh"
#include "ptx/convert.cuh"

constexpr int kBytesD = kBits<kTypeD> / 8;

// Unless the kernel has seen to them.
constexpr bool kAppliesRowScales = kRowScaled && !PRELOADS_ROW_SCALES;

template <Element kElement>
DEVICE float load_element(const char* base, i64 index) {
  if constexpr (kElement == Element::kFp32) {
    return reinterpret_cast<const float*>(base)[index];
  } else {
    return ptx::low_to_float<kElement>(reinterpret_cast<const u16*>(base)[index]);
  }
}

class Epilogue {
 public:
  // All that depends on the column alone, so that a thread can load it once for many rows.
  struct Channel {
    int column;
    float product_scale, c_scale, bias;
  };

  DEVICE Epilogue(const GemmArgs& args, const Group& own, int rows)
      : args_(args), group_(own.group), rows_(rows), d_(resolve<kTypeD, kStridingD>(args.d, own)) {
    if constexpr (kReadsC) c_ = resolve<kTypeD, kStridingD>(args.c, own);
  }

  // Columns past n are allowed, as are rows past the end below: they are never stored.
  DEVICE Channel channel(int column) const {
    const int inside = stored_row(min(column, args_.n - 1), args_.n);
    const i64 index = i64(group_) * args_.n + inside;
    const float scale = kHasChannelScale ? args_.channel_scale[index] : 1.0f;
    float product_scale = args_.alpha * scale * Blob::kProductScale;
    if constexpr (kAppliesRowScales) product_scale *= *args_.v.at(group_, inside, 0);
    const float bias = kHasBias ? load_element<kTypeD>(args_.bias, index) : 0.0f;
    return {column, product_scale, args_.beta * scale, bias};
  }

  // An output of a layer without a gate.
  DEVICE float apply(float product, const Channel& channel, int row) const {
    const float x = affine(product, channel, row);
    return kActivation == Activation::kGelu ? 0.5f * x * (1.0f + erff(x * 0.70710678f)) : x;
  }

  // An output of a gated layer. The up column lies `kGateInterleave` after the gate's.
  DEVICE float apply(float gate_product, const Channel& gate, float up_product, const Channel& up,
                     int row) const {
    const float x = affine(gate_product, gate, row);
    const auto times_sigmoid = [](float x, float z) { return __fdividef(x, 1.0f + __expf(-z)); };
    if constexpr (kActivation == Activation::kGatedSilu) {
      return times_sigmoid(x, x) * affine(up_product, up, row);
    } else if constexpr (kActivation == Activation::kGatedGelu) {  // 1 + tanh z = 2·sigmoid(2z).
      return times_sigmoid(x, x * fmaf(x * x, 0.071354816f, 1.5957691f)) *
             affine(up_product, up, row);
    } else {  // Unlike fminf, these comparisons pass a NaN on.
      const float y = affine(up_product, up, row), limit = 7.0f, capped = x > limit ? limit : x;
      const float clamped = y > limit ? limit : y < -limit ? -limit : y;
      return times_sigmoid(capped, 1.702f * capped) * (clamped + 1.0f);
    }
  }

  static DEVICE int out_column(int column) {
    return kGated ? column - column / (2 * kGateInterleave) * kGateInterleave : column;
  }

  // Stores outputs that are neighbours in D's memory; the first index is a multiple of kCount.
  template <int kCount>
  DEVICE void store(int row, int out_column, const float (&outputs)[kCount]) const {
    const int out_n = kGated ? args_.n / 2 : args_.n;
    if (row >= rows_ || out_column >= out_n) return;
    char* target = d_.row(kRowMajorD ? row : out_column);
    target += i64(kRowMajorD ? out_column : row) * kBytesD;
    const int room = kRowMajorD ? out_n - out_column : rows_ - row;

    if constexpr (kCount > 1 && kAlignmentBytesD >= alignof(Vector<u8, kCount * kBytesD>)) {
      if (room >= kCount) {
        Vector<u32, kCount * kBytesD / 4> words;
#pragma unroll
        for (int i = 0; i < kCount * kBytesD / 4; ++i) words[i] = word(outputs, i);
        *reinterpret_cast<decltype(words)*>(target) = words;
        return;
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i >= room) break;
      if constexpr (kTypeD == Element::kFp32) {
        reinterpret_cast<float*>(target)[i] = outputs[i];
      } else {
        reinterpret_cast<u16*>(target)[i] = u16(ptx::pack<kTypeD>(outputs[i], 0.0f));
      }
    }
  }

 private:
  // Explicit FMAs round the same way in every kernel, which batch invariance relies on.
  DEVICE float affine(float product, const Channel& channel, int row) const {
    float x = fmaf(product, channel.product_scale, channel.bias);
    if constexpr (kReadsC) {
      if (row < rows_ && channel.column < args_.n) {
        const char* line = c_.row(kRowMajorD ? row : channel.column);
        x = fmaf(load_element<kTypeD>(line, kRowMajorD ? channel.column : row), channel.c_scale, x);
      }
    }
    return x;
  }

  static DEVICE u32 word(const float* outputs, int i) {
    if constexpr (kTypeD == Element::kFp32) {
      return __float_as_uint(outputs[i]);
    } else {
      return ptx::pack<kTypeD>(outputs[2 * i], outputs[2 * i + 1]);
    }
  }

  const GemmArgs& args_;
  int group_, rows_;
  MatrixData<kTypeD> d_, c_ = {};
};
