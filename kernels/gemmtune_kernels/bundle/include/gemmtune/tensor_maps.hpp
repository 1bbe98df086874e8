// TMA tensor maps. Each thread remembers its latest, since a server passes the same buffers again
// and again. A map holds no resource, so those of freed buffers may be remembered too.
#pragma once
#include <cuda.h>

#include <cstring>
#include <type_traits>

#include "manifest.hpp"

namespace gemmtune::detail {

// All that decides a map's bytes. Dimensions beyond the rank are zero.
struct Tiling {
  const void* address;
  cuuint64_t extents[kMaxRank], strides_bytes[kMaxRank - 1];
  cuuint32_t box[kMaxRank], rank, element_bytes, swizzle_bytes;
};
static_assert(std::has_unique_object_representations_v<Tiling>, "it is compared as bytes");

inline Tiling tiling_of(const TensorMapPlan& plan, const Call& call, std::int64_t group_rows) {
  const Matrix& matrix = call.*plan.matrix;
  Tiling tiling = {};
  tiling.address = matrix.address;
  tiling.element_bytes = cuuint32_t(plan.element_bytes);
  tiling.swizzle_bytes = cuuint32_t(plan.swizzle_bytes);
  tiling.extents[0] = plan.columns;
  tiling.box[0] = cuuint32_t(plan.box_columns);
  tiling.rank = 1;
  const std::int64_t row_bytes = matrix.stride * plan.element_bytes;
  for (const Axis& axis : plan.axes) {
    tiling.strides_bytes[tiling.rank - 1] = axis.stride_rows.value_or(group_rows) * row_bytes;
    tiling.extents[tiling.rank] = axis.extent.value_or(call.m);
    tiling.box[tiling.rank++] = cuuint32_t(axis.box_at(call.m));
  }
  return tiling;
}

inline CUresult encode_map(const Tiling& tiling, CUtensorMap* map) {
  const cuuint32_t steps[kMaxRank] = {1, 1, 1, 1, 1};
  const auto type = tiling.element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : tiling.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const auto swizzle = tiling.swizzle_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : tiling.swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                       : tiling.swizzle_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                    : CU_TENSOR_MAP_SWIZZLE_NONE;
  return cuTensorMapEncodeTiled(map, type, tiling.rank, const_cast<void*>(tiling.address),
                                tiling.extents, tiling.strides_bytes, tiling.box, steps,
                                CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

inline CUresult recall_or_encode_map(const Tiling& tiling, CUtensorMap* map) {
  struct Slot {
    Tiling tiling;
    unsigned char map[sizeof(CUtensorMap)];
  };
  constexpr int kSlotBits = 8;
  thread_local Slot slots[1 << kSlotBits];

  std::uint64_t words[sizeof tiling / sizeof(std::uint64_t)], hash = 0;
  std::memcpy(words, &tiling, sizeof words);
  for (const std::uint64_t word : words) hash = (hash + word) * 0x9E3779B97F4A7C15;
  Slot& slot = slots[hash >> (64 - kSlotBits)];

  if (std::memcmp(&slot.tiling, &tiling, sizeof tiling) != 0) {
    if (const CUresult result = encode_map(tiling, map)) return result;
    slot.tiling = tiling;
    std::memcpy(slot.map, map, sizeof slot.map);
  }
  std::memcpy(map, slot.map, sizeof slot.map);
  return CUDA_SUCCESS;
}

}  // namespace gemmtune::detail
