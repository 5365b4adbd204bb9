// The "normalizer" of tokenizer.json.
#pragma once

#include <functional>
#include <vector>

#include "core/json.h"
#include "text/growth.h"
#include "text/marked_text.h"

namespace warpfuse {

class Normalizer {
 public:
  explicit Normalizer(const Json& normalizer);

  // Throws std::invalid_argument if the text grows too much, or a pattern gives up on it.
  MarkedText normalize(MarkedText text) const;

  using Step = std::function<MarkedText(const MarkedText&, const GrowthLimit&)>;

 private:
  std::vector<Step> steps_;
};

}  // namespace warpfuse
