// Mistral Small 3.1 and later: a vision model around Mistral or Ministral 3.
#include "checkpoint/families/family.h"

namespace warpfuse {
namespace {

std::string text_model(const ModelConfig& config) {
  return config["model_type"].value_or<std::string>("mistral");
}

}  // namespace

void check_mistral3(const ModelConfig& config) {
  if (text_model(config) != "mistral" && text_model(config) != "ministral3") {
    config["model_type"].reject("which is not supported; use a model around mistral or ministral3");
  }
  check_llama(config);
}

ModelSpec read_mistral3(const ModelConfig& config, const Module& root) {
  const auto read = text_model(config) == "mistral" ? read_mistral : read_ministral3;
  return read(config.with_defaults(R"({"tie_word_embeddings": true})"), root);
}

}  // namespace warpfuse
