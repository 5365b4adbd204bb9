// Ending a stream of text at a stop string.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace warpfuse {

// Passes text through, holding back any tail that may yet grow into a stop string.
// After construction it allocates nothing but room in `out`.
class StopMatcher {
 public:
  // Throws std::invalid_argument for a stop string that is empty or not UTF-8.
  explicit StopMatcher(std::vector<std::string> stops);

  // Appends what is safe to send. True once a stop string has matched: the text then ends before
  // the match that starts first, and later calls append nothing. `text` must not view `out`.
  // Without `may_stop`, a stop string that ends within `text` is text like any other.
  bool push(std::string_view text, std::string& out, bool may_stop = true);

  // Appends what was held back, for when generation ends without a match.
  void finish(std::string& out);

 private:
  std::vector<std::string> stops_;
  std::string held_;  // a proper prefix of some stop string
  bool stopped_ = false;
};

}  // namespace warpfuse
