// An unquantised checkpoint as a quantiser sees it: stored tensors, and the sublayers they make up.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/stored_tensors.h"
#include "model/plan.h"

namespace warpfuse::calibration {

struct NamedTensor {
  std::string name;            // as the checkpoint spells it
  std::vector<int64_t> shape;  // of a Linear's weights, [outputs, inputs] however they are stored
  TensorView view;
  const StoredTensors* files;  // to be checked once the view has been read
};

struct LinearSpec {
  std::vector<NamedTensor> matrices;  // stacked; one that fuses several parts is listed once
  // Scaling index i of all these tensors scales input i of the matrices, and nothing else. They are
  // a norm's vectors, or the matrix and bias that a gate multiplies. Other inputs have none.
  // In a matrix that holds the gate too, the indices start after the gate's rows.
  std::vector<NamedTensor> producers;
};

// Attention or an MLP: the stages from one reading of the residual stream to the next addition.
struct SublayerSpec {
  std::span<const Stage> stages;
  LinearSpec first, last;
};

class SourceModel {
 public:
  // Maps the weights without reading them. Throws ModelError, also if they are quantised.
  explicit SourceModel(const std::filesystem::path& model);

  const Checkpoint& checkpoint() const { return checkpoint_; }
  const Plan& plan() const { return plan_; }
  const std::vector<SublayerSpec>& sublayers() const { return sublayers_; }

  // All that the model reads besides the sublayers' matrices: embeddings, norms, biases and head.
  std::vector<NamedTensor> other_tensors() const;

  // Starts the residual stream of one sequence, as [tokens, hidden_size].
  void embed(std::span<const int32_t> tokens, float* residual) const;

 private:
  NamedTensor tensor_holding(const TensorView& part) const;
  std::vector<NamedTensor> tensors_holding(std::span<const TensorView> parts) const;
  LinearSpec describe(const Linear& stage, std::span<const TensorView> producers) const;

  Checkpoint checkpoint_;
  std::shared_ptr<const StoredTensors> tensors_;
  Plan plan_;
  std::vector<SublayerSpec> sublayers_;
};

}  // namespace warpfuse::calibration
