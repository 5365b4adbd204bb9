// Lists as text.
#pragma once

#include <functional>
#include <sstream>
#include <string>
#include <string_view>

namespace warpfuse {

// Prints `show(item)` for each item, with `separator` between them.
template <class Items, class Show = std::identity>
std::string join(const Items& items, std::string_view separator, const Show& show = {}) {
  std::ostringstream text;
  std::string_view before;
  for (const auto& item : items) {
    text << before << std::invoke(show, item);
    before = separator;
  }
  return text.str();
}

}  // namespace warpfuse
