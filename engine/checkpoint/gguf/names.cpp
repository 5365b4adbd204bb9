#include "checkpoint/gguf/names.h"

#include <charconv>

#include "core/error.h"

namespace warpfuse::gguf {
namespace {

// Removes the dot and the number that follow `word` in `name`, if they do.
std::optional<int> take_number_after(std::string_view word, std::string& name) {
  const size_t start = name.find(concat(word, '.'));
  if (start == std::string::npos) return std::nullopt;
  const size_t dot = start + word.size();
  int number = 0;
  const auto [end, error] = std::from_chars(&name[dot + 1], name.data() + name.size(), number);
  if (error != std::errc()) return std::nullopt;
  name.erase(dot, end - &name[dot]);
  return number;
}

}  // namespace

void Names::add(std::initializer_list<Pair> pairs) {
  for (const auto& [theirs, ours] : pairs) pairs_[std::string(theirs)] = ours;
}

void Names::add_experts(const std::string& list) {
  add({{list, "ffn_down_exps"},
       {list + ".gate_proj", "ffn_gate_exps"},
       {list + ".up_proj", "ffn_up_exps"},
       {list + ".down_proj", "ffn_down_exps"}});
}

void Names::add_post_norms() {
  add({{"post_attention_layernorm", "post_attention_norm"},
       {"pre_feedforward_layernorm", "ffn_norm"},
       {"post_feedforward_layernorm", "post_ffw_norm"}});
}

Names::Place Names::locate(const std::string& name) const {
  std::string rest = name;
  std::string block;
  for (const std::string_view layers : {"model.layers", "transformer.h"}) {
    if (const auto layer = take_number_after(layers, rest)) {
      block = concat("blk.", *layer, '.');
      rest.erase(0, layers.size() + 1);
    }
  }
  const std::optional<int> expert = take_number_after("experts", rest);
  // The longest run of whole words that has a counterpart.
  for (size_t end = rest.size(); end > 0 && end != std::string::npos;
       end = rest.rfind('.', end - 1)) {
    if (const auto pair = pairs_.find(std::string_view(rest).substr(0, end));
        pair != pairs_.end()) {
      return {concat(block, pair->second, rest.substr(end)), expert};
    }
  }
  return {name};
}

}  // namespace warpfuse::gguf
