// An unquantised checkpoint as a quantiser sees it: stored tensors, and the sublayers they make up.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "calibration/row_labels.h"
#include "checkpoint/checkpoint.h"
#include "model/plan.h"

namespace warpfuse::calibration {

struct NamedTensor {
  std::string name;            // as the checkpoint spells it
  std::vector<int64_t> shape;  // of a Linear's weights, [outputs, inputs] however they are stored
  Matrix values;               // all of the tensor, or an expert's share of a stack
  const StoredTensors* files;  // to be checked once the view has been read
  float offset = 0;            // that the model adds to it, as in a gain of 1 + w
};

struct LinearSpec {
  std::vector<NamedTensor> matrices;  // stacked; one that fuses several parts is listed once
  std::vector<NamedTensor> kept;      // stacked below those, and to stay in 16 bits
  // Scaling index i of all these tensors scales input i of the matrices, and nothing else. They are
  // a norm's vectors, or the matrix and bias that a gate multiplies. Other inputs have none.
  // In a matrix that holds the gate too, the indices start after the gate's rows.
  std::vector<NamedTensor> producers;
  // For each of the stage's parts, where its rows lie in that stack.
  std::vector<std::vector<int32_t>> rows_of_parts;
};

// The stages from one reading of the residual stream to the next addition: attention, a
// recurrence, a dense MLP or the gate of a per-layer input.
struct SublayerSpec {
  std::span<const Stage> stages;
  LinearSpec first, last;
  std::optional<int> cache_of;         // an earlier sublayer, whose keys and values this one reads
  std::span<const Stage> layer_input;  // an Embed and a Linear, which make what this one gates

  // What multiplies each of the last matrix's outputs after a post-norm. Empty without one.
  std::vector<float> branch_gains() const;

  const Linear& first_stage() const { return std::get<Linear>(stages.front()); }
  const Linear& last_stage() const { return std::get<Linear>(stages.back()); }
};

// A gated MLP.
struct ExpertSpec {
  std::vector<NamedTensor> matrices;  // gate, up and down
  std::vector<NamedTensor> biases;    // of all three, or none
};

// The stages of a Mixture. Its experts are too large to run together, so the quantiser takes the
// rows through one at a time.
struct MixtureSpec {
  const Mixture* mixture;
  Activation activation;
  Norm shared_input_norm;
  PostNorm post_norm;
  std::vector<NamedTensor> router;  // and below it any gate of the shared expert
  std::vector<ExpertSpec> experts;
  std::optional<ExpertSpec> shared;
};

class SourceModel {
 public:
  // Maps the weights without reading them. Throws ModelError, also if they are quantised.
  explicit SourceModel(const std::filesystem::path& model);

  const Checkpoint& checkpoint() const { return checkpoint_; }
  const Plan& plan() const { return plan_; }
  const std::vector<std::variant<SublayerSpec, MixtureSpec>>& sublayers() const {
    return sublayers_;
  }
  const SublayerSpec& dense_sublayer(int index) const {
    return std::get<SublayerSpec>(sublayers_.at(index));
  }

  // The embedding, the head, the routers, and the norms and biases of all Linears but the experts.
  std::vector<NamedTensor> other_tensors() const;

  // What an Embed of the plan gives for one sequence, in rows that lie `stride` apart.
  void embed(const Embed& stage, std::span<const int32_t> tokens, float* rows, size_t stride) const;

 private:
  void add_sublayer(std::span<const Stage> stages, std::span<const Stage> labelled,
                    std::span<const Stage> layer_input);
  void add_mixture(const LayerSpec& layer, const LayerSpec& labelled, const Linear& last);
  NamedTensor tensor_of(const RowLabels::Stored& matrix) const;
  NamedTensor matrix_holding(const Projection& labelled) const;
  NamedTensor tensor_holding(const TensorView& part) const;
  std::vector<NamedTensor> tensors_holding(std::span<const TensorView> parts) const;
  LinearSpec describe(const Linear& labelled) const;
  ExpertSpec describe(const Expert& expert, const Expert& labelled) const;

  Checkpoint checkpoint_;
  std::shared_ptr<const StoredTensors> tensors_;
  std::shared_ptr<RowLabels> labels_;
  Plan plan_;
  std::vector<std::variant<SublayerSpec, MixtureSpec>> sublayers_;
};

}  // namespace warpfuse::calibration
