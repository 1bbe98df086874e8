// The last parameter of every GEMM kernel. `arguments.py` packs it.
#pragma once
#include "choices.cuh"
#include "problem.cuh"

struct ScaleParam {
  const float* ptr;
  int row_stride, k_stride, group_stride;

  DEVICE const float* at(int group, int row, int k_block) const {
    return ptr + i64(group) * group_stride + i64(row) * row_stride + i64(k_block) * k_stride;
  }
};

constexpr int kCounterBytes = 1 << 16;

// What a launch may read while the previous kernel is still running: nothing, its weights, or its
// routing as well.
enum class Start { kAfterPrevious, kEarly, kEarlyWithRouting };

struct GemmArgs {
  MatrixParam a, b, c, d;
  ScaleParam u, v;
  const char* bias;
  const float* channel_scale;
  char* workspace;
  float alpha, beta;
  int m, n, k, groups;
  int split_k, swizzle, stages;
  Start start;
  Choices choices;  // With ids, the kernel sorts them in place of reading offsets and indices.

  // Whether a block knows its weights, and has time to fetch them, before the previous kernel ends.
  DEVICE bool runs_ahead() const {
    return start >= (kGrouped ? Start::kEarlyWithRouting : Start::kEarly);
  }

  // The workspace may hold anything when a launch begins.
  DEVICE u64* counters() const { return reinterpret_cast<u64*>(workspace); }
  DEVICE float* partial_sums() const { return reinterpret_cast<float*>(workspace + kCounterBytes); }

  DEVICE MatrixData<kTypeA> tokens(const Group& group) const {
    return resolve<kTypeA, kStridingA>(a, group);
  }

  // `stacked_bytes` is the size of one group's weights, where they are not in a table.
  DEVICE MatrixData<kTypeB> weights(int group, i64 stacked_bytes) const {
    auto data = resolve<kTypeB, kStridingB>(b, {group, 0});
    if (kGrouped && !kWeightTable) data.base.ptr += group * stacked_bytes;
    return data;
  }
  DEVICE MatrixData<kTypeB> weights(int group) const {
    return weights(group, row_offset_bytes<kTypeB>(b.rows ? b.rows : n, b.stride));
  }
};
static_assert(sizeof(GemmArgs) == 288, "must match GEMM_ARGS in arguments.py");

// Kernels number a gated layer's n weight rows as if gate and up were interleaved. This is where
// such a row, and its bias and scale, lie in memory. It distributes over sums that do not carry.
DEVICE int stored_row(int row, int n) {
  if (!kConcatenated) return row;
  const u32 run = u32(row) / kGateInterleave;
  return run % 2 * (u32(n) / 2) + run / 2 * kGateInterleave + u32(row) % kGateInterleave;
}

// The row of block scales for weight row `row`. Interleaved ones alternate: gate, up, gate, up.
DEVICE int weight_scale_row(int row, int n) {
  if (kGated && !kConcatenated) return row / (2 * kFp8Block) * 2 + row / kGateInterleave % 2;
  return stored_row(row, n) / kFp8Block;
}
