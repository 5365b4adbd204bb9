// adapter_model.safetensors, and which of its tensors have found their place in the base.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/safetensors.h"

namespace warpfuse {

// A module's or tensor's name without the parts, such as "model.", that depend on which class of
// transformers held it.
std::string bare_name(std::string_view name);

// Tensors go by their bare names, without PEFT's wrappers. Every error is a ModelError.
class AdapterFile {
 public:
  struct Tensor {
    std::string key;       // in the file
    bool is_base = false;  // the base's own parameter, which is shared with any tied module
    bool is_taken = false;
  };

  explicit AdapterFile(const std::filesystem::path& folder);

  const MappedFile& mapping() const { return file_.mapping(); }
  // Null for a tensor that is missing.
  const Tensor* find(const std::string& name) const;
  // Of a tensor that is there: its first size, and its name as the config's patterns see it.
  int rows(const std::string& name) const;
  std::string_view full_name(const std::string& name) const;

  // Throws if it is missing or has another shape.
  TensorView take(const std::string& name, const std::vector<int64_t>& shape);
  TensorView take_optional(const std::string& name, const std::vector<int64_t>& shape);

  // Throws for a tensor that was not taken, unless text never passes through its module. Gives the
  // name of such a part of the model, if there is one.
  std::optional<std::string> check_all_taken() const;

 private:
  SafetensorsFile file_;
  std::map<std::string, Tensor> tensors_;
};

}  // namespace warpfuse
