#include "checkpoint/adapter/adapted_tensors.h"

#include <algorithm>
#include <utility>

#include "checkpoint/module.h"
#include "core/error.h"
#include "model/row_norms.h"

namespace warpfuse {
namespace {

constexpr std::string_view kTrainedTokens = ".trainable_tokens_delta";

std::string module_of(std::string_view tensor) {
  return std::string(tensor.substr(0, tensor.rfind('.')));
}

bool is_end(std::string_view module) {
  return module == "embed_tokens" || module == "wte" || module == "lm_head";
}

// Each is empty or dense.
bool same_values(const TensorView& left, const TensorView& right) {
  return left.rows == right.rows && (left.data == right.data || same_contents(left, right));
}

bool same_result(const LoraMerge& left, const LoraMerge& right) {
  return !left.left && !right.left && left.replaced == right.replaced &&
         same_values(left.new_rows, right.new_rows) &&
         same_values(left.weight.floats(), right.weight.floats());
}

}  // namespace

AdaptedTensors::AdaptedTensors(std::filesystem::path weights, const std::filesystem::path& adapter,
                               HeldType held)
    : StoredTensors(std::move(weights)), config_(adapter), adapter_(adapter), held_(held) {}

TensorView AdaptedTensors::view(const std::string& name, const std::vector<int64_t>& shape) {
  const TensorView base = StoredTensors::view(name, shape);
  const std::string bare = bare_name(name);
  const TensorView own = is_end(module_of(bare)) ? TensorView{} : own_copy(bare, shape);
  return own ? own : base;
}

// Learned positions must be a tensor, and they are few.
TensorView AdaptedTensors::matrix(const std::string& name, int64_t rows, int64_t columns) {
  const TensorView stored = view(name, {rows, columns});
  const std::string module = bare_name(module_of(name));
  if (module != "wpe" || adapter_.find("wpe.lora_embedding_A") == nullptr) return stored;
  std::vector<float> values(rows * columns);
  finish(embedding_merge(module, stored), stored.dtype).read_floats(values.data());
  return keep(std::move(values), rows);
}

TensorView AdaptedTensors::bias(const std::string& name, int64_t size) {
  const TensorView stored = view(name, {size});
  const std::string added = bare_name(module_of(name)) + ".lora_B.bias";
  if (!name.ends_with(".bias") || adapter_.find(added) == nullptr) return stored;
  const float scale = config_.scale(module_of(module_of(adapter_.full_name(added))));
  const TensorView change = adapter_.take(added, {size});
  std::vector<float> values = read_vector(stored);
  for (int64_t i = 0; i < size; ++i) values[i] += scale * change.at(0, i);
  return keep(std::move(values), 1);
}

Matrix AdaptedTensors::adapted(const std::string& module, Matrix weight) {
  const std::string bare = bare_name(module);
  if (is_end(bare)) return weight;
  return finish(linear_merge(bare, std::move(weight)), optional_floats(module + ".weight").dtype);
}

// In PEFT, a LoRA or a trained copy belongs to one of two tied modules. They share only the base's
// own parameter, which an adapter holds if its vocabulary was resized, and any trained tokens.
void AdaptedTensors::adapt_ends(ModelSpec& spec) {
  const std::string input = spec.position_embedding ? "wte" : "embed_tokens";
  const std::string output = "lm_head";
  const bool tied = spec.head.weight.same_view(spec.token_embedding);
  LoraMerge embedding =
      embedding_merge(input, table_of(input, tied ? output : input, spec.token_embedding));
  LoraMerge head = linear_merge(output, table_of(output, tied ? input : output, spec.head.weight));
  replace_tokens(embedding, input);
  if (tied) replace_tokens(head, input);
  replace_tokens(head, output);
  if (spec.embedding_norm_epsilon && (embedding.left || !embedding.replaced.empty())) {
    fail<ModelError>(adapter_.mapping().path().string(), " changes the embedding, which PEFT ",
                     "trains past this model's norm of it, so no merge is exact; train the ",
                     "adapter with \"embed_tokens\" only in modules_to_save");
  }

  const int tokens = embedding.weight.rows();
  const auto is_short = [&](const LayerSpec& layer) {
    return layer.input && layer.input->embedding.rows() < tokens;
  };
  if (head.weight.rows() != tokens || std::ranges::any_of(spec.layers, is_short)) {
    fail<ModelError>(adapter_.mapping().path().string(), " resizes the vocabulary, but not in ",
                     "every embedding and in the head; save it with save_embedding_layers=True, ",
                     "or merge it with PEFT's merge_and_unload");
  }
  spec.dimensions.vocab_size = tokens;
  const bool stays_tied = tied && same_result(embedding, head);
  spec.token_embedding = finish(std::move(embedding), spec.token_embedding.dtype());
  spec.head.weight =
      stays_tied ? spec.token_embedding : finish(std::move(head), spec.head.weight.dtype());
}

TensorView AdaptedTensors::own_copy(const std::string& name, const std::vector<int64_t>& shape) {
  return config_.saves(name) ? adapter_.take(name, shape) : adapter_.take_optional(name, shape);
}

LoraMerge AdaptedTensors::linear_merge(const std::string& module, Matrix weight) {
  LoraMerge merge{.name = module, .weight = std::move(weight)};
  const std::string a = module + ".lora_A.weight";
  if (adapter_.find(a) == nullptr) return merge;
  const std::string full_name = module_of(module_of(adapter_.full_name(a)));
  const int rank = config_.rank(full_name);
  merge.right = adapter_.take(a, {rank, merge.weight.columns()});
  merge.left = adapter_.take(module + ".lora_B.weight", {merge.weight.rows(), rank});
  merge.scale = config_.scale(full_name);
  if (config_["use_dora"].value_or(false)) {
    merge.row_lengths = adapter_.take(module + ".lora_magnitude_vector", {merge.weight.rows()});
  }
  return merge;
}

// PEFT takes an embedding for a linear layer whose inputs are the tokens.
LoraMerge AdaptedTensors::embedding_merge(const std::string& module, Matrix weight) {
  LoraMerge merge{.name = module, .weight = std::move(weight)};
  const std::string a = module + ".lora_embedding_A";
  if (adapter_.find(a) == nullptr) return merge;
  const std::string full_name = module_of(adapter_.full_name(a));
  const int rank = config_.rank(full_name);
  const int width = merge.weight.columns();
  merge.left = adapter_.take(a, {rank, merge.weight.rows()}).transposed();
  merge.right = adapter_.take(module + ".lora_embedding_B", {width, rank}).transposed();
  merge.scale = config_.scale(full_name);
  if (config_["use_dora"].value_or(false)) {
    merge.column_lengths = adapter_.take(module + ".lora_magnitude_vector", {width});
  }
  return merge;
}

Matrix AdaptedTensors::table_of(const std::string& module, const std::string& tied_to,
                                const Matrix& base) {
  std::string name = module + ".weight";
  const AdapterFile::Tensor* shared = adapter_.find(tied_to + ".weight");
  if (adapter_.find(name) == nullptr && !config_.saves(name) && shared && shared->is_base) {
    name = tied_to + ".weight";
  }
  const int rows = adapter_.find(name) != nullptr ? adapter_.rows(name) : base.rows();
  const TensorView own = own_copy(name, {rows, base.columns()});
  return own ? own : base;
}

void AdaptedTensors::replace_tokens(LoraMerge& merge, const std::string& module) {
  const std::string name = concat(module, kTrainedTokens);
  if (adapter_.find(name) == nullptr) return;
  // A head that follows the embedding's list may repeat its rows.
  if (const Json tokens = config_.trained_tokens(module); tokens || merge.replaced.empty()) {
    merge.replaced.clear();
    for (int place = 0; const Json& token : tokens.items()) {
      const int id = token.as<int>();
      if (id < 0 || id >= merge.weight.rows()) {
        token.reject("but the model has ", merge.weight.rows(), " tokens; save the adapter with ",
                     "save_embedding_layers=True");
      }
      merge.replaced[id] = place++;
    }
    if (std::ssize(merge.replaced) != adapter_.rows(name) ||
        tokens.size() != merge.replaced.size()) {
      tokens.reject("but must list ", adapter_.rows(name), " different tokens; correct the file");
    }
  }
  merge.new_rows = adapter_.take(name, {std::ssize(merge.replaced), merge.weight.columns()});
}

Matrix AdaptedTensors::finish(LoraMerge merge, DType stored) const {
  return merged(std::move(merge), stored, held_.of(stored));
}

TensorView AdaptedTensors::keep(std::vector<float> values, int64_t rows) {
  const std::vector<float>& kept = computed_.emplace_back(std::move(values));
  return TensorView::of_floats(kept.data(), rows, std::ssize(kept) / rows);
}

}  // namespace warpfuse
