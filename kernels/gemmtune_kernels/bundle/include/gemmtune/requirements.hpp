// What a problem's key promises its kernels, and whether a call keeps that promise.
#pragma once
#include <cstring>

#include "manifest.hpp"

namespace gemmtune::detail {

class Requirements {
 public:
  Requirements(const Json& problem, const std::vector<Field>& fields) {
    for (const Field& field : fields) {
      if (field.bytes != sizeof(void*) || field.name == "workspace") continue;
      const auto& needed = problem["pointers"].items;
      const auto is_this = [&](const Json& name) { return name.text == field.name; };
      pointers_.push_back({field, std::any_of(needed.begin(), needed.end(), is_this)});
    }
    for (const Json& matrix : problem["matrices"].items) {
      matrices_.push_back({matrix.name, matrix_named(matrix.name), matrix["element_bits"].integer(),
                           matrix["alignment_bytes"].integer(),
                           matrix["striding"].text == "table"});
    }
    matrices_.push_back(matrices_.at(2));  // C lies as D does.
    matrices_.back().name = "c";
    matrices_.back().member = &Call::c;
  }

  Status check(const Call& call) const {
    for (const auto& [field, needed] : pointers_) {
      const void* given;
      std::memcpy(&given, reinterpret_cast<const char*>(&call) + field.call_offset, sizeof given);
      if (needed && !given) return {Error::kBadCall, "the problem needs " + field.name};
      if (given && !needed) return {Error::kBadCall, "the problem takes no " + field.name};
    }
    if (call.beta != 0.0f && !call.c.address) return {Error::kBadCall, "beta needs a C to scale"};

    for (const MatrixRule& rule : matrices_) {
      const Matrix& matrix = call.*rule.member;
      if (!matrix.address) continue;
      if (rule.is_table ? matrix.stride != 0 : matrix.stride <= 0) {
        return {Error::kBadCall,
                rule.name + (rule.is_table ? ".stride must be zero" : ".stride must be positive")};
      }
      const std::int64_t stride_bytes = matrix.stride * rule.element_bits / 8;
      if ((std::intptr_t(matrix.address) | stride_bytes) & (rule.alignment_bytes - 1)) {
        return {Error::kBadCall, "the address and rows of " + rule.name + " must be aligned to " +
                                     std::to_string(rule.alignment_bytes) + " bytes"};
      }
    }
    return {};
  }

 private:
  struct PointerRule {
    Field field;
    bool needed;
  };
  struct MatrixRule {
    std::string name;
    Matrix Call::*member;
    std::int64_t element_bits, alignment_bytes;
    bool is_table;
  };

  std::vector<PointerRule> pointers_;
  std::vector<MatrixRule> matrices_;
};

}  // namespace gemmtune::detail
