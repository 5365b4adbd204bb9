// The "pre_tokenizer" of tokenizer.json: cuts text into the words that merges never cross.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"
#include "text/byte_range.h"
#include "text/growth.h"

namespace warpfuse {

struct Words {
  std::string text;
  std::vector<ByteRange> ranges;  // in order, and none is empty
  bool opens_input = false;       // the first byte of `text` is where the whole input began
};

class PreTokenizer {
 public:
  explicit PreTokenizer(const Json& pre_tokenizer);

  // `text` must not be empty. The words come back spelled as the vocabulary spells them.
  // Throws std::invalid_argument if they grow too much, or a pattern gives up on them.
  Words split(std::string_view text, bool opens_input) const;

  using Step = std::function<void(Words&, const GrowthLimit&)>;

 private:
  void add_byte_level(const Json& step);
  void add_metaspace(const Json& step);

  std::vector<Step> steps_;
};

}  // namespace warpfuse
