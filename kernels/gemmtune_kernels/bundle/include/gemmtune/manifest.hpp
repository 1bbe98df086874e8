// A bundle's files, checked, and its manifest as plain structs. Refusals are thrown as a Status.
#pragma once
#include <cstddef>
#include <cstdio>
#include <fstream>
#include <iterator>
#include <optional>

#include "call.hpp"
#include "json.hpp"

namespace gemmtune::detail {

constexpr int kFormatVersion = 1;
constexpr std::size_t kMaxTensorMaps = 4;
constexpr std::size_t kMaxArgumentBytes = 512;

inline std::uint32_t crc32(std::string_view bytes) {
  std::uint32_t crc = ~0u;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320u : 0u);
  }
  return ~crc;
}

inline std::string read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw Status{Error::kUnreadable, "cannot read " + path};
  return {std::istreambuf_iterator<char>(file), {}};
}

inline void check_crc(const std::string& path, std::string_view bytes, std::int64_t expected) {
  if (crc32(bytes) != expected) {
    throw Status{Error::kDamaged, path + " is damaged: its checksum does not match"};
  }
}

inline Json read_manifest(const std::string& path) {
  const std::string text = read_file(path);
  int version = 0;
  unsigned crc = 0;
  const char* first_line = R"({"format": "gemmtune-bundle", "version": %9d, "crc32": %10u,)";
  if (std::sscanf(text.c_str(), first_line, &version, &crc) < 1) {
    throw Status{Error::kDamaged, path + " is damaged, or is not a gemmtune bundle's manifest"};
  }
  if (version != kFormatVersion) {
    throw Status{Error::kWrongVersion, path + " has format version " + std::to_string(version) +
                                           ", and this header reads version " +
                                           std::to_string(kFormatVersion)};
  }
  std::string_view rest = text;
  check_crc(path, rest.substr(rest.find('\n') + 1), crc);
  return Json::take(rest);
}

// One member of Call, and its place among a kernel's arguments.
struct Field {
  std::string name;
  std::size_t call_offset, bytes, argument_offset = 0;
};

inline Field read_field(const Json& json) {
#define GEMMTUNE_FIELD(member) {#member, offsetof(Call, member), sizeof(Call::member)}
#define GEMMTUNE_FIELDS(of, first, second, third)                                  \
  GEMMTUNE_FIELD(of.address), GEMMTUNE_FIELD(of.first), GEMMTUNE_FIELD(of.second), \
      GEMMTUNE_FIELD(of.third)
  static const Field members[] = {
      GEMMTUNE_FIELDS(a, stride, offsets, indices),
      GEMMTUNE_FIELDS(b, stride, offsets, indices),
      GEMMTUNE_FIELDS(c, stride, offsets, indices),
      GEMMTUNE_FIELDS(d, stride, offsets, indices),
      GEMMTUNE_FIELDS(u, row_stride, k_stride, group_stride),
      GEMMTUNE_FIELDS(v, row_stride, k_stride, group_stride),
      GEMMTUNE_FIELD(m),
      GEMMTUNE_FIELD(bias),
      GEMMTUNE_FIELD(channel_scale),
      GEMMTUNE_FIELD(alpha),
      GEMMTUNE_FIELD(beta),
      GEMMTUNE_FIELD(workspace),
      GEMMTUNE_FIELD(pdl),
  };
#undef GEMMTUNE_FIELDS
#undef GEMMTUNE_FIELD
  for (Field field : members) {
    field.argument_offset = json["offset"].integer();
    const bool fits = field.argument_offset <= kMaxArgumentBytes - field.bytes;
    if (field.name == json["name"].text && fits) return field;
  }
  throw std::invalid_argument("it has an unknown argument " + json["name"].text);
}

inline Matrix Call::*matrix_named(const std::string& name) {
  return name == "a" ? &Call::a : name == "b" ? &Call::b : &Call::d;
}

struct TensorMapPlan {
  Matrix Call::*matrix;
  std::int64_t element_bytes, columns, rows, box_columns, box_rows, swizzle_bytes;

  explicit TensorMapPlan(const Json& json)
      : matrix(matrix_named(json["operand"].text)),
        element_bytes(json["element_bytes"].integer()),
        columns(json["columns"].integer()),
        rows(json["rows"].is_null() ? 0 : json["rows"].integer()),  // Zero stands for m.
        box_columns(json["box_columns"].integer()),
        box_rows(json["box_rows"].integer()),
        swizzle_bytes(json["swizzle_bytes"].integer()) {}
};

struct GridPlan {
  std::int64_t tile_m, blocks_per_token_tile, groups, max_blocks;

  explicit GridPlan(const Json& json)
      : tile_m(json["tile_m"].integer()),
        blocks_per_token_tile(json["blocks_per_token_tile"].integer()),
        groups(json["groups"].integer()),
        max_blocks(json["max_blocks"].integer()) {}

  unsigned blocks(std::int64_t m) const {
    const std::int64_t ragged_groups = std::max<std::int64_t>(std::min(groups, m), 1);
    const std::int64_t token_tiles = (m + ragged_groups * (tile_m - 1)) / tile_m;
    return unsigned(std::min(token_tiles * blocks_per_token_tile, max_blocks));
  }
};

struct LaunchPlan {
  std::int64_t first_m, last_m, threads, cluster, shared_bytes, workspace_bytes;
  GridPlan grid;
  std::vector<std::optional<TensorMapPlan>> tensor_maps;  // Empty where the kernel reads none.
  std::vector<unsigned char> arguments;                   // All that no call changes.

  explicit LaunchPlan(const Json& json)
      : first_m(json["first_m"].integer()),
        last_m(json["last_m"].integer()),
        threads(json["threads"].integer()),
        cluster(json["cluster"].integer()),
        shared_bytes(json["shared_bytes"].integer()),
        workspace_bytes(json["workspace_bytes"].integer()),
        grid(json["grid"]) {
    for (const Json& map : json["tensor_maps"].items) {
      tensor_maps.push_back(map.is_null() ? std::nullopt : std::optional(TensorMapPlan(map)));
    }
    const std::string& hex = json["arguments"].text;
    for (std::size_t i = 0; i < hex.size(); i += 2) {
      arguments.push_back(static_cast<unsigned char>(std::stoi(hex.substr(i, 2), nullptr, 16)));
    }
    if (tensor_maps.size() > kMaxTensorMaps || arguments.size() > kMaxArgumentBytes) {
      throw std::invalid_argument("a kernel has too many parameters");
    }
  }
};

}  // namespace gemmtune::detail
