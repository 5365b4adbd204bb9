// An unquantised checkpoint's tensors, as an adapter changes them.
#pragma once

#include <filesystem>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/adapter/adapter.h"
#include "checkpoint/adapter/adapter_file.h"
#include "checkpoint/adapter/lora_config.h"
#include "checkpoint/adapter/merge.h"
#include "checkpoint/stored_tensors.h"
#include "model/spec.h"

namespace warpfuse {

// A family reads its layers from here already adapted. It gets the base's token embedding and head,
// since those may be tied and may grow, and adapt_ends() then changes them together.
class AdaptedTensors final : public StoredTensors {
 public:
  AdaptedTensors(std::filesystem::path weights, const std::filesystem::path& adapter,
                 HeldType held);

  const AdapterFile& adapter() const { return adapter_; }

  TensorView matrix(const std::string& name, int64_t rows, int64_t columns) override;
  TensorView bias(const std::string& name, int64_t size) override;
  Matrix adapted(const std::string& module, Matrix weight) override;

  void adapt_ends(ModelSpec& spec);

 private:
  TensorView view(const std::string& name, const std::vector<int64_t>& shape) override;

  // Modules and tensors have their bare names from here on.
  TensorView own_copy(const std::string& name, const std::vector<int64_t>& shape);
  LoraMerge linear_merge(const std::string& module, Matrix weight);
  LoraMerge embedding_merge(const std::string& module, Matrix weight);
  Matrix table_of(const std::string& module, const std::string& tied_to, const Matrix& base);
  void replace_tokens(LoraMerge& merge, const std::string& module);
  Matrix finish(LoraMerge merge, DType stored) const;
  TensorView keep(std::vector<float> values, int64_t rows);

  LoraConfig config_;
  AdapterFile adapter_;
  HeldType held_;
  std::list<std::vector<float>> computed_;
};

}  // namespace warpfuse
