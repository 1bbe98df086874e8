// TMA tensor maps. Each thread remembers its latest, since a server passes the same buffers again
// and again. A map holds no resource, so those of freed buffers may be remembered too.
#pragma once
#include <cuda.h>

#include <array>
#include <cstring>

#include "manifest.hpp"

namespace gemmtune::detail {

inline CUresult encode_map(const TensorMapPlan& plan, const Matrix& matrix, std::int64_t rows,
                           CUtensorMap* map) {
  const cuuint64_t extents[] = {cuuint64_t(plan.columns), cuuint64_t(rows)};
  const cuuint64_t stride_bytes = matrix.stride * plan.element_bytes;
  const cuuint32_t box[] = {cuuint32_t(plan.box_columns), cuuint32_t(plan.box_rows)};
  const cuuint32_t steps[] = {1, 1};
  const auto type = plan.element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : plan.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                              : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const auto swizzle = plan.swizzle_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : plan.swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                       : plan.swizzle_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                  : CU_TENSOR_MAP_SWIZZLE_NONE;
  return cuTensorMapEncodeTiled(map, type, 2, const_cast<void*>(matrix.address), extents,
                                &stride_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

inline CUresult recall_or_encode_map(const TensorMapPlan& plan, const Call& call,
                                     CUtensorMap* map) {
  using Inputs = std::array<std::int64_t, 8>;
  struct Slot {
    Inputs inputs;
    unsigned char map[sizeof(CUtensorMap)];
  };
  constexpr int kSlotBits = 8;
  thread_local Slot slots[1 << kSlotBits];

  const Matrix& matrix = call.*plan.matrix;
  const std::int64_t address = std::intptr_t(matrix.address), rows = plan.rows ? plan.rows : call.m;
  const Inputs inputs = {address,      matrix.stride,    rows,          plan.element_bytes,
                         plan.columns, plan.box_columns, plan.box_rows, plan.swizzle_bytes};
  std::uint64_t hash = 0;
  for (const std::int64_t input : inputs) hash = (hash + input) * 0x9E3779B97F4A7C15;
  Slot& slot = slots[hash >> (64 - kSlotBits)];

  if (slot.inputs != inputs) {
    if (const CUresult result = encode_map(plan, matrix, rows, map)) return result;
    slot.inputs = inputs;
    std::memcpy(slot.map, map, sizeof slot.map);
  }
  std::memcpy(map, slot.map, sizeof slot.map);
  return CUDA_SUCCESS;
}

}  // namespace gemmtune::detail
