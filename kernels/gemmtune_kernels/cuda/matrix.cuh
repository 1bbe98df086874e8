// From a matrix as the host describes it to the rows of one group.
#pragma once
#include "types.cuh"

enum class Striding { kFlat, kBlocked, kIndexed };

// A matrix, and also one entry of a pointer table.
struct alignas(16) StridedPtr {
  char* ptr;
  int stride;  // In elements.
};

struct MatrixParam {
  char* ptr;
  int stride;          // Zero makes `ptr`, and `indices` if any, tables with an entry a group.
  int rows;            // Those that indices may name; or from one stacked group to the next.
  const int* offsets;  // Prefix sums of the groups' rows, or null.
  const int* indices;  // Rows to gather, or null.
};

template <Element kElement>
DEVICE i64 row_offset_bytes(int row, int stride) {
  return i64(row) * stride * kBits<kElement> >> 3;
}

struct Group {
  int group;
  int group_start;  // Its entry in the offsets: its first row, among those of all groups.
};

// One group's matrix. A "row" runs along the contiguous index, whatever the order.
template <Element kElement>
struct MatrixData {
  StridedPtr base;
  const int* indices;
  u32 last_row;  // An index out of range names this row instead.

  DEVICE int physical_row(int row) const {
    return indices ? int(min(u32(indices[row]), last_row)) : row;
  }
  DEVICE char* row(int row) const {
    return base.ptr + row_offset_bytes<kElement>(physical_row(row), base.stride);
  }
};

// Table entries are trusted, and the scheduler has checked the group's offsets.
template <Element kElement, Striding kMode>
DEVICE MatrixData<kElement> resolve(const MatrixParam& param, const Group& own) {
  MatrixData<kElement> data = {{param.ptr, param.stride}, nullptr, param.rows - 1u};
  if constexpr (kMode != Striding::kFlat) {
    const bool is_table = param.stride == 0;
    if (is_table) data.base = reinterpret_cast<const StridedPtr*>(param.ptr)[own.group];
    if (kMode == Striding::kIndexed && param.indices) {
      const auto table = reinterpret_cast<const int* const*>(param.indices);
      data.indices = is_table ? table[own.group] : param.indices;
    }
    const int first_row = param.offsets ? own.group_start : 0;
    if (data.indices) {
      data.indices += first_row;
    } else {
      data.base.ptr += row_offset_bytes<kElement>(first_row, data.base.stride);
    }
  }
  return data;
}
