#include "text/post_processor.h"

#include <string>

#include "text/components.h"

namespace warpfuse {
namespace {

void append_ids(const Json& special_token, std::vector<int32_t>& ids) {
  if (!special_token["ids"]) special_token.reject("but the template uses it; give it \"ids\"");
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
