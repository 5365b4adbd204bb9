#include "text/stop_strings.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "core/error.h"
#include "core/utf8.h"

namespace warpfuse {

StopMatcher::StopMatcher(std::vector<std::string> stops) : stops_(std::move(stops)) {
  size_t longest = 0;
  for (const std::string& stop : stops_) {
    if (stop.empty()) {
      fail<std::invalid_argument>("stop holds an empty string, which matches at once; remove it");
    }
    if (utf8::valid_size(stop) != stop.size()) {
      fail<std::invalid_argument>("stop holds a string that is not UTF-8; convert it to UTF-8");
    }
    longest = std::max(longest, stop.size());
  }
  held_.reserve(longest);
}

bool StopMatcher::push(std::string_view text, std::string& out, bool may_stop) {
  if (stopped_) return true;

  // The undecided text is joined at the end of `out`, and what may not be sent is taken back.
  const size_t undecided = out.size();
  const size_t fresh = undecided + held_.size();
  out.append(held_).append(text);
  held_.clear();
  size_t safe_end = out.size();
  for (size_t offset = undecided; offset < out.size(); ++offset) {
    const std::string_view rest = std::string_view(out).substr(offset);
    for (const std::string& stop : stops_) {
      if (may_stop && offset + stop.size() > fresh && rest.starts_with(stop)) {
        out.resize(offset);
        stopped_ = true;
        return true;
      }
      if (safe_end == out.size() && rest.size() < stop.size() && stop.starts_with(rest))
        safe_end = offset;
    }
  }
  held_.assign(out, safe_end);
  out.resize(safe_end);
  return false;
}

void StopMatcher::finish(std::string& out) {
  out += held_;
  held_.clear();
}

}  // namespace warpfuse
