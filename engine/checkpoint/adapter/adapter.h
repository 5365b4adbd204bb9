// Opening a checkpoint with a PEFT LoRA adapter merged into it.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "checkpoint/checkpoint.h"
#include "text/tokenizer.h"

namespace warpfuse {

// Whether `model` is a folder that has an adapter, and no weights of a whole model.
bool is_adapter(const std::filesystem::path& model);

// Throws ModelError if its adapter_config.json shows that it cannot be merged.
void check_adapter(const std::filesystem::path& folder);

struct ModelPaths {
  std::filesystem::path base;
  std::optional<std::filesystem::path> adapter;

  // The adapter's, if it has one. It may also have only the settings, to add tokens. Null for a
  // model without one. Throws ModelError.
  std::shared_ptr<const Tokenizer> open_tokenizer() const;
};

// From the arguments `model` and `adapter`. A model that is an adapter means the base that it
// names.
ModelPaths find_base(const std::filesystem::path& model, const std::optional<std::string>& adapter);

// The type that a back end will hold the weights in.
struct HeldType {
  std::optional<DType> requested;  // FP32 if it quantises them
  bool narrows_fp32 = false;       // as a GPU does by default

  DType of(DType stored) const {
    return requested.value_or(stored == DType::kF32 && narrows_fp32 ? DType::kF16 : stored);
  }
};

// Throws ModelError, also for a base that is stored quantised.
Checkpoint open_adapted(const std::filesystem::path& base, const std::filesystem::path& adapter,
                        HeldType held, const std::function<void(const std::string&)>& warn);

}  // namespace warpfuse
