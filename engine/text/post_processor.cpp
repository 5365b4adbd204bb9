#include "text/post_processor.h"

#include <string>

#include "text/components.h"

namespace warpfuse {
namespace {

// On either side of the text. A template may name a token with many ids many times.
constexpr size_t kMaxTemplateIds = 1024;

void append_ids(const Json& special_token, std::vector<int32_t>& ids) {
  if (!special_token["ids"]) special_token.reject("but the template uses it; give it \"ids\"");
  if (ids.size() + special_token["ids"].size() > kMaxTemplateIds) {
    special_token["ids"].reject("which makes the template add more than ", kMaxTemplateIds,
                                " ids; use a tokenizer that adds fewer");
  }
  for (const Json& id : special_token["ids"].items()) {
    if (id.as<int>() < 0) id.reject("but an id cannot be negative; correct the file");
    ids.push_back(id.as<int>());
  }
}

}  // namespace

PostProcessor::PostProcessor(const Json& post_processor) {
  int texts = 0;
  for (const Json& step : steps_of(post_processor, "processors")) {
    if (type_of(step) == "ByteLevel") continue;  // changes offsets, never ids
    if (type_of(step) != "TemplateProcessing" || texts > 0) {
      refuse(step["type"], "ByteLevel, or one TemplateProcessing");
    }
    for (const Json& piece : step["single"].items()) {
      if (piece["Sequence"]) {
        ++texts;
      } else {
        const auto name = piece["SpecialToken"]["id"].as<std::string>();
        append_ids(step["special_tokens"][name], texts == 0 ? before : after);
      }
    }
    if (texts != 1) refuse(step["single"], "a template that holds the text exactly once");
  }
}

}  // namespace warpfuse
