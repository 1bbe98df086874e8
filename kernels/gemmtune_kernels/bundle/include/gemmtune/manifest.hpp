// A manifest's launch plans as plain structs.
#pragma once
#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <stdexcept>
#include <vector>

#include "files.hpp"

namespace gemmtune::detail {

constexpr std::size_t kMaxTensorMaps = 4;
constexpr std::size_t kMaxRank = 5;
constexpr std::size_t kMaxArgumentBytes = 512;

// One member of Call, and its place among a kernel's arguments.
struct Field {
  std::string name;
  std::size_t call_offset, bytes, argument_offset = 0;
};

inline Field read_field(const Json& json) {
#define GEMMTUNE_FIELD(member) {#member, offsetof(Call, member), sizeof(Call::member)}
#define GEMMTUNE_MATRIX(of)                                                          \
  GEMMTUNE_FIELD(of.address), GEMMTUNE_FIELD(of.stride), GEMMTUNE_FIELD(of.offsets), \
      GEMMTUNE_FIELD(of.indices), GEMMTUNE_FIELD(of.rows)
#define GEMMTUNE_SCALES(of)                                                               \
  GEMMTUNE_FIELD(of.address), GEMMTUNE_FIELD(of.row_stride), GEMMTUNE_FIELD(of.k_stride), \
      GEMMTUNE_FIELD(of.group_stride)
  static const Field members[] = {
      GEMMTUNE_MATRIX(a),    GEMMTUNE_MATRIX(b),   GEMMTUNE_MATRIX(c),
      GEMMTUNE_MATRIX(d),    GEMMTUNE_SCALES(u),   GEMMTUNE_SCALES(v),
      GEMMTUNE_FIELD(m),     GEMMTUNE_FIELD(bias), GEMMTUNE_FIELD(channel_scale),
      GEMMTUNE_FIELD(alpha), GEMMTUNE_FIELD(beta), GEMMTUNE_FIELD(workspace),
      GEMMTUNE_FIELD(pdl),
  };
#undef GEMMTUNE_SCALES
#undef GEMMTUNE_MATRIX
#undef GEMMTUNE_FIELD
  const auto name = json.at("name").get<std::string>();
  for (Field field : members) {
    json.at("offset").get_to(field.argument_offset);
    const bool fits = field.argument_offset <= kMaxArgumentBytes - field.bytes;
    if (field.name == name && fits) return field;
  }
  throw std::invalid_argument("it has an unknown argument " + name);
}

inline std::map<std::string, Matrix Call::*> matrices() {
  return {{"a", &Call::a}, {"b", &Call::b}, {"c", &Call::c}, {"d", &Call::d}};
}

// Null in a manifest stands for a number that each call gives.
inline std::optional<std::int64_t> optional_integer(const Json& json) {
  return json.is_null() ? std::nullopt : std::optional(json.get<std::int64_t>());
}

// How m rows are shared among tiles.
struct RowTiles {
  std::int64_t most_rows, row_step;

  std::int64_t rows_of_last(std::int64_t m) const {
    const std::int64_t tiles = (m + most_rows - 1) / most_rows;
    return m - (tiles - 1) * ((m - 1) / (tiles * row_step) + 1) * row_step;
  }
};

// One of a tensor map's outer dimensions.
struct Axis {
  std::optional<std::int64_t> extent;       // Or else m.
  std::optional<std::int64_t> stride_rows;  // Or else from one group of weights to the next.
  std::int64_t box;
  std::optional<RowTiles> last_of;  // If given, the box is only as long as the last tile needs.

  explicit Axis(const Json& json)
      : extent(optional_integer(json.at("extent"))),
        stride_rows(optional_integer(json.at("stride_rows"))),
        box(json.at("box")) {
    if (const Json tiles = json.value("last_of", Json()); !tiles.is_null()) {
      last_of = RowTiles{tiles.at("most_rows"), tiles.at("row_step")};
    }
  }

  std::int64_t box_at(std::int64_t m) const {
    return last_of ? (last_of->rows_of_last(m) - 1) % box + 1 : box;
  }
};

struct TensorMapPlan {
  Matrix Call::*matrix;
  std::int64_t element_bytes, columns, box_columns, swizzle_bytes;
  std::int64_t least_m;  // With fewer rows the kernel never reads the map.
  std::vector<Axis> axes;

  explicit TensorMapPlan(const Json& json)
      : matrix(matrices().at(json.at("operand").get<std::string>())),
        element_bytes(json.at("element_bytes")),
        columns(json.at("columns")),
        box_columns(json.at("box_columns")),
        swizzle_bytes(json.at("swizzle_bytes")),
        least_m(json.value("least_m", 1)) {
    for (const Json& axis : json.at("axes")) axes.emplace_back(axis);
    if (axes.size() >= kMaxRank) throw std::invalid_argument("a tensor map has too many axes");
  }
};

struct GridPlan {
  std::int64_t tile_m, blocks_per_token_tile, groups, max_blocks;

  explicit GridPlan(const Json& json)
      : tile_m(json.at("tile_m")),
        blocks_per_token_tile(json.at("blocks_per_token_tile")),
        groups(json.at("groups")),
        max_blocks(json.at("max_blocks")) {}

  unsigned blocks(std::int64_t m) const {
    const std::int64_t ragged_groups = std::max<std::int64_t>(std::min(groups, m), 1);
    const std::int64_t token_tiles = (m + ragged_groups * (tile_m - 1)) / tile_m;
    return unsigned(std::min(token_tiles * blocks_per_token_tile, max_blocks));
  }
};

struct LaunchPlan {
  std::int64_t first_m, last_m;
  unsigned threads, cluster, shared_bytes;
  std::size_t workspace_bytes;
  std::size_t zeroed_bytes;  // The start of the workspace that the launcher must clear.
  GridPlan grid;
  std::vector<std::optional<TensorMapPlan>> tensor_maps;  // Empty where the kernel reads none.
  std::vector<unsigned char> arguments;                   // All that no call changes.

  explicit LaunchPlan(const Json& json)
      : first_m(json.at("first_m")),
        last_m(json.at("last_m")),
        threads(json.at("threads")),
        cluster(json.at("cluster")),
        shared_bytes(json.at("shared_bytes")),
        workspace_bytes(json.at("workspace_bytes")),
        zeroed_bytes(json.value("zeroed_bytes", 0)),
        grid(json.at("grid")) {
    for (const Json& map : json.at("tensor_maps")) {
      tensor_maps.push_back(map.is_null() ? std::nullopt : std::optional(TensorMapPlan(map)));
    }
    const auto hex = json.at("arguments").get<std::string>();
    for (std::size_t i = 0; i < hex.size(); i += 2) {
      arguments.push_back(static_cast<unsigned char>(std::stoi(hex.substr(i, 2), nullptr, 16)));
    }
    if (tensor_maps.size() > kMaxTensorMaps || arguments.size() > kMaxArgumentBytes) {
      throw std::invalid_argument("a kernel has too many parameters");
    }
  }
};

}  // namespace gemmtune::detail
