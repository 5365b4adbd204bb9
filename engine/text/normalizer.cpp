#include "text/normalizer.h"

#include <string>
#include <utility>

#include "text/components.h"
#include "text/nfc.h"
#include "text/pattern.h"

namespace warpfuse {
namespace {

Normalizer::Step prepend(std::string prefix) {
  return [prefix = std::move(prefix)](const MarkedText& text, const GrowthLimit& /*limit*/) {
    MarkedText result;
    result.append_in_place_of(text, {0, 1}, prefix);
    result.append(text, {0, text.bytes.size()});
    return result;
  };
}

Normalizer::Step replace(Pattern pattern, std::string content) {
  return [pattern = std::move(pattern), content = std::move(content)](const MarkedText& text,
                                                                      const GrowthLimit& limit) {
    MarkedText result;
    pattern.partition(text.bytes, [&](ByteRange range, bool is_match) {
      if (is_match) {
        result.append_in_place_of(text, range, content);
      } else {
        result.append(text, range);
      }
      limit.check(result.bytes.size());
    });
    return result;
  };
}

Normalizer::Step read_step(const Json& step) {
  const std::string type = type_of(step);
  if (type == "NFC") {
    return [](const MarkedText& text, const GrowthLimit& /*limit*/) { return to_nfc(text); };
  }
  if (type == "Prepend") return prepend(step["prepend"].as<std::string>());
  if (type == "Replace") {
    return replace(Pattern::read(step["pattern"]), step["content"].as<std::string>());
  }
  refuse(step["type"], "NFC, Prepend or Replace");
}

}  // namespace

Normalizer::Normalizer(const Json& normalizer) {
  for (const Json& step : steps_of(normalizer, "normalizers")) steps_.push_back(read_step(step));
}

MarkedText Normalizer::normalize(MarkedText text) const {
  const GrowthLimit limit("normalizer", text.bytes.size());
  for (const Step& step : steps_) {
    if (!text.bytes.empty()) text = step(text, limit);
    limit.check(text.bytes.size());
  }
  return text;
}

}  // namespace warpfuse
