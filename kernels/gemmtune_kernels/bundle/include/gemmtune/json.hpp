// Just enough JSON for a manifest whose checksum has passed, so that the header stands alone.
#pragma once
#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace gemmtune::detail {

struct Json {
  std::string name;          // Of a member of an object.
  std::string text;          // Of a string, a number, true, false or null. Escapes are kept.
  std::vector<Json> items;  // Of an array or an object.

  bool is_null() const { return text == "null"; }
  std::int64_t integer() const { return std::stoll(text); }

  const Json& operator[](std::string_view key) const {
    for (const Json& item : items) {
      if (item.name == key) return item;
    }
    throw std::invalid_argument("it lacks " + std::string(key));
  }

  // Takes one value from the front of `rest`.
  static Json take(std::string_view& rest) {
    Json value;
    const char first = skip_separators(rest);
    if (first == '{' || first == '[') {
      rest.remove_prefix(1);
      while (skip_separators(rest) != (first == '{' ? '}' : ']')) {
        const std::string name = first == '{' ? take(rest).text : "";
        value.items.push_back(take(rest));
        value.items.back().name = name;
      }
      rest.remove_prefix(1);
    } else if (first == '"') {
      std::size_t end = 1;
      while (rest.at(end) != '"') end += rest[end] == '\\' ? 2 : 1;
      value.text = rest.substr(1, end - 1);
      rest.remove_prefix(end + 1);
    } else {
      value.text = rest.substr(0, rest.find_first_of(",]} \n", 1));
      rest.remove_prefix(value.text.size());
    }
    return value;
  }

 private:
  static char skip_separators(std::string_view& rest) {
    rest.remove_prefix(std::min(rest.find_first_not_of(",: \n"), rest.size()));
    return rest.at(0);
  }
};

}  // namespace gemmtune::detail
