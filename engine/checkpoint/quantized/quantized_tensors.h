// A checkpoint's tensors, of which some matrices may be quantised.
#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/quantized/scheme.h"
#include "checkpoint/quantized/stored_module.h"
#include "checkpoint/stored_tensors.h"

namespace warpfuse {

// That differ from each other. Every module is tried against each.
inline constexpr size_t kMaxSchemes = 64;

// The schemes that config.json declares, or else a quantize_config.json in `folder`. None for a
// model that is not quantised. Throws ModelError for any that is not supported.
std::vector<Scheme> read_schemes(const Json& config, const std::filesystem::path& folder);

// A module's own tensors tell whether it is quantised, and by which scheme. Configs say so too,
// but each library has its own rules for matching their lists of names and patterns.
class QuantizedTensors final : public StoredTensors {
 public:
  QuantizedTensors(std::filesystem::path weights, std::vector<Scheme> schemes)
      : StoredTensors(std::move(weights)), schemes_(std::move(schemes)) {}

  TensorView matrix(const std::string& name, int64_t rows, int64_t columns) override;
  Matrix codes(const std::string& module, int outputs, int inputs) const override;
  std::vector<Matrix> matrices(const MatrixStack& stack) override;

 private:
  bool is_quantized(const std::string& module, StackIndex stack = {}) const;
  Matrix open_codes(const std::string& module, int outputs, int inputs, StackIndex stack) const;

  std::vector<Scheme> schemes_;
};

}  // namespace warpfuse
