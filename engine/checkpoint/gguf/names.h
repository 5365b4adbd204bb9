// From transformers' name of a module or a tensor to a GGUF file's.
#pragma once

#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace warpfuse::gguf {

class Names {
 public:
  struct Place {
    std::string tensor;
    std::optional<int> expert;  // of those that the tensor stacks
  };

  // transformers' and the file's, without the model, the layer or an expert's number.
  using Pair = std::pair<std::string_view, std::string_view>;

  // A later pair replaces an earlier one.
  void add(std::initializer_list<Pair> pairs);
  // Where a layer has its list of experts, such as "mlp.experts".
  void add_experts(const std::string& list);
  // For a layer with four norms, as Gemma has.
  void add_post_norms();

  // "model.layers.3.mlp.experts.7.up_proj.bias" is expert 7 of "blk.3.ffn_up_exps.bias". A name
  // with no counterpart stays as it is.
  Place locate(const std::string& name) const;

 private:
  std::map<std::string, std::string_view, std::less<>> pairs_;
};

}  // namespace warpfuse::gguf
