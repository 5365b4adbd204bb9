// The "normalizer" of tokenizer.json.
#pragma once

#include <functional>
#include <vector>

#include "core/json.h"
#include "text/marked_text.h"

namespace warpfuse {

class Normalizer {
 public:
  explicit Normalizer(const Json& normalizer);

  MarkedText normalize(MarkedText text) const;

  using Step = std::function<MarkedText(const MarkedText&)>;

 private:
  std::vector<Step> steps_;
};

}  // namespace warpfuse
