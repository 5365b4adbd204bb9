#include "checkpoint/gguf/gguf.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "checkpoint/families/family.h"
#include "checkpoint/generation_config.h"
#include "checkpoint/gguf/architectures/architecture.h"
#include "checkpoint/gguf/vocabulary.h"

namespace warpfuse::gguf {
namespace {

// As in a generation_config.json. The converter copies these from one, but not "do_sample".
nlohmann::json describe_generation(const File& file) {
  const Tokens tokens(file);
  nlohmann::json settings = {{"eos_token_id", tokens.ends()},
                             {"suppress_tokens", tokens["suppress_tokens"].integers()}};
  if (const auto bos = tokens.id_of("bos")) settings["bos_token_id"] = *bos;
  const auto sampling = [&](std::string_view key) {
    return file[concat("general.sampling.", key)];
  };
  for (const auto& [key, own] : {std::pair{"temp", "temperature"},
                                 {"top_k", "top_k"},
                                 {"top_p", "top_p"},
                                 {"min_p", "min_p"}}) {
    if (!sampling(key)) continue;
    settings[own] = sampling(key).number();
    settings["do_sample"] = sampling("temp").number_or(1) > 0;
  }
  if (const Value penalty = sampling("penalty_repeat")) {
    settings["repetition_penalty"] = penalty.number();
  }
  return settings;
}

void divide_frequencies(Rope& rope, std::span<const float> divisors, const File& file) {
  std::vector<float>& frequencies = rope.inverse_frequencies;
  if (divisors.size() == frequencies.size()) {
    std::ranges::transform(frequencies, divisors, frequencies.begin(), std::divides());
    if (std::ranges::all_of(frequencies, [](float each) { return std::isfinite(each); })) return;
  }
  fail<ModelError>(file.name(), ": \"rope_freqs.weight\" does not fit the ", frequencies.size(),
                   " frequencies of its RoPE", kConvertAgain);
}

}  // namespace

Checkpoint open_model(const std::filesystem::path& path) {
  const auto tensors = std::make_shared<Tensors>(path);
  Checkpoint checkpoint{.shed = [tensors] { tensors->shed(); },
                        .check_unchanged = [tensors] { tensors->check_unchanged(); }};
  const bool is_quantized = tensors->any_quantized();
  const Translation model(*tensors);
  const Json config = Json::parse(model.config.dump(), concat("the config of ", path.string()));
  checkpoint.family = model.family;
  ModelSpec& spec = checkpoint.spec = read_spec(find_family(config), config, tensors);
  tensors->refuse_unread();
  if (!model.rope_divisors.empty()) {
    divide_frequencies(spec.ropes.front(), model.rope_divisors, tensors->file());
  }
  // Its blocks do not tell what type the model was trained in, and only this one cannot overflow.
  if (is_quantized) spec.stored_dtype = DType::kBF16;
  const Json settings = Json::parse(describe_generation(tensors->file()).dump(), path.string());
  checkpoint.generation = read_generation_defaults(settings, config, spec.dimensions.vocab_size);
  return checkpoint;
}

std::shared_ptr<const Tokenizer> read_tokenizer(const std::filesystem::path& path) {
  const File file(path);
  const Tokens tokens(file);
  if (tokens.texts.empty()) return nullptr;
  auto tokenizer = std::make_shared<const Tokenizer>(as_tokenizer_file(tokens));
  file.mapping().check_unchanged();
  return tokenizer;
}

std::string read_chat_settings(const std::filesystem::path& path) {
  const File file(path);
  const Tokens tokens(file);
  nlohmann::json templates = nlohmann::json::object();
  nlohmann::json named = nlohmann::json::object();
  for (const auto& [key, name] : {std::pair{"tokenizer.chat_template", "default"},
                                  {"tokenizer.chat_template.tool_use", "tool_use"}}) {
    if (const std::string_view source = file[key].text_or(""); !source.empty()) {
      templates[name] = source;
    }
  }
  for (const auto& [role, name] : {std::pair{"bos", "bos_token"},
                                   {"eos", "eos_token"},
                                   {"unknown", "unk_token"},
                                   {"padding", "pad_token"}}) {
    if (const auto id = tokens.id_of(role)) named[name] = tokens.texts[*id];
  }
  return nlohmann::json::array({templates, named}).dump();
}

}  // namespace warpfuse::gguf
