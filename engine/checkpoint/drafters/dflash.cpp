// DFlash and DSpark, as their authors and the speculators library save them. The layers are
// Qwen3's.
#include <algorithm>
#include <array>
#include <functional>
#include <utility>

#include "checkpoint/drafters/drafters.h"
#include "checkpoint/families/llama.h"
#include "core/join.h"

namespace warpfuse {
namespace {

constexpr std::string_view kGiveItsModel = "; give the model that the drafter was trained for";

constexpr std::array<std::string_view, 5> kKnownKinds = {"dflash", "dspark", "DFlashDraftModel",
                                                         "DSparkDraftModel", "Qwen3DSparkModel"};

// What names the kind of a drafter.
Json kind_of(const Json& config) {
  const std::vector<Json> classes = config["architectures"].items();
  const Json kind = config["speculators_model_type"];
  return kind || classes.empty() ? kind : classes.front();
}

class DFlashReader {
 public:
  DFlashReader(const Json& config, TensorSource& tensors, const ModelSpec& model)
      : config_(config),
        of_speculators_(static_cast<bool>(config["speculators_model_type"])),
        tensors_(tensors),
        root_(tensors),
        model_(model),
        layers_(of_speculators_ ? config["transformer_layer_config"] : config,
                /*multimodal=*/false),
        reader_(layers_, root_, variant_of(layers_)) {}

  DrafterSpec read() const {
    require_equal(layers_["hidden_size"], model_.dimensions.hidden_size, "hidden size");
    require_equal(layers_["vocab_size"], model_.dimensions.vocab_size, "vocabulary");
    require_equal(config_["num_target_layers"], std::ssize(model_.layers), "number of layers");

    DrafterSpec drafter{.model = read_layers()};
    const int tokens = read_ends(drafter);
    DFlashHead head = read_head(drafter.model);
    if (const Json rank = setting("markov_rank"); rank.value_or(0) != 0) {
      const Module markov = root_["markov_head"];
      head.markov_embedding = markov["markov_w1"].embedding(vocab_size(), read_size(rank));
      head.markov_head = markov["markov_w2"].linear(read_size(rank), tokens).weight;
    }
    drafter.kind = std::move(head);
    return drafter;
  }

 private:
  static LlamaVariant variant_of(const ModelConfig& layers) {
    const bool bias = layers["attention_bias"].value_or(false);
    return {.query_key_value_bias = bias, .output_bias = bias, .query_key_norm = true};
  }

  static void require_equal(const Json& value, int64_t wanted, std::string_view what) {
    if (value.value_or(wanted) == wanted) return;
    value.reject("but the model's ", what, " is ", wanted, kGiveItsModel);
  }

  int vocab_size() const { return model_.dimensions.vocab_size; }

  Json setting(std::string_view key) const {
    return config_["dflash_config"][key] ? config_["dflash_config"][key] : config_[key];
  }

  ModelSpec read_layers() const {
    ModelSpec spec{.dimensions = model_.dimensions,
                   .ropes = {read_rope(reader_.config, reader_.heads.head_size, {}).rope},
                   .final_norm = reader_.read_norm(root_["norm"], reader_.width)};
    for (int index = 0; index < reader_.layers; ++index) {
      reader_.add_attention(spec.layers.emplace_back(reader_.read_layer(index)), index,
                            reader_.heads);
    }
    if (layers_["sliding_window"]) apply_sliding_window(spec.layers, layers_, reader_.layers);
    return spec;
  }

  // Gives the number of the head's tokens. A stored copy of the model's table takes no memory.
  int read_ends(DrafterSpec& drafter) const {
    const auto or_models = [](const Matrix& own, const Matrix& models) {
      return own.rows() == models.rows() && same_contents(own.floats(), models.floats()) ? models
                                                                                         : own;
    };
    ModelSpec& spec = drafter.model;
    spec.token_embedding = model_.token_embedding;
    spec.embedding_scale = of_speculators_ ? 1 : model_.embedding_scale;
    if (const Module table = root_["embed_tokens"]; table.exists()) {
      spec.token_embedding =
          or_models(table.embedding(vocab_size(), reader_.width), model_.token_embedding);
    }
    spec.head = model_.head;
    if (!root_["lm_head"].exists()) return vocab_size();
    const Json stated = config_["draft_vocab_size"];
    const int tokens = stated ? read_size(stated, vocab_size()) : vocab_size();
    spec.head = {
        or_models(root_["lm_head"].linear(reader_.width, tokens).weight, model_.head.weight)};
    if (tokens < vocab_size()) drafter.logit_of = read_token_map(tokens);
    return tokens;
  }

  // The head's row i is the model's token i + d2t[i].
  std::vector<int32_t> read_token_map(int tokens) const {
    const std::vector<int64_t> offsets = tensors_.optional_integers("d2t");
    bool valid = std::ssize(offsets) == tokens;
    std::vector<int32_t> logit_of(vocab_size(), -1);
    for (int row = 0; valid && row < tokens; ++row) {
      valid = offsets[row] >= -row && offsets[row] < vocab_size() - row;
      if (valid) logit_of[row + offsets[row]] = row;
    }
    if (valid) return logit_of;
    config_["draft_vocab_size"].reject("so the tensor \"d2t\" must have as many I64 offsets into ",
                                       "the vocabulary; download the drafter again");
  }

  // The authors count a layer's output, and speculators its input.
  std::vector<int> read_depths() const {
    const Json list = setting(of_speculators_ ? "aux_hidden_state_layer_ids" : "target_layer_ids");
    const int shift = of_speculators_ ? 0 : 1;
    std::vector<int> depths;
    for (const Json& item : list.items()) {
      const int layer = item.as<int>();
      if (layer < -shift || layer > std::ssize(model_.layers) - shift) {
        item.reject("but the model has ", model_.layers.size(), " layers", kGiveItsModel);
      }
      depths.push_back(layer + shift);
    }
    if (depths.empty() ||
        std::ranges::adjacent_find(depths, std::greater_equal()) != depths.end()) {
      list.reject("but must list the model's layers that the drafter reads, in ascending order");
    }
    return depths;
  }

  DFlashHead read_head(const ModelSpec& spec) const {
    const auto kind = kind_of(config_).as<std::string>();
    const bool is_dspark = kind == "dspark" || kind.find("DSpark") != std::string::npos;
    DFlashHead head{.depths = read_depths(),
                    .context_norm = reader_.read_norm(root_["hidden_norm"], reader_.width),
                    .block_size = read_size(setting("block_size"), kDecodeRows),
                    .mask_token = setting("mask_token_id").as<int>(),
                    .drafts_from_anchor = setting("sample_from_anchor").value_or(is_dspark)};
    if (head.mask_token < 0 || head.mask_token >= vocab_size()) {
      setting("mask_token_id").reject("but the model has ", vocab_size(), " tokens", kGiveItsModel);
    }
    if (head.most_tokens() == 0) setting("block_size").reject("which leaves no token to draft");
    const auto inputs = static_cast<int64_t>(head.depths.size()) * reader_.width;
    head.fc = root_["fc"]
                  .linear(static_cast<int>(std::min<int64_t>(inputs, kMaxSize)), reader_.width)
                  .weight;

    const Json stated = setting("causal") ? setting("causal") : config_["is_causal"];
    const bool windows_are_causal = !setting("sliding_window_non_causal").value_or(false);
    for (const LayerSpec& layer : spec.layers) {
      head.causal.push_back(stated.value_or(layer.window > 0 && windows_are_causal));
    }
    return head;
  }

  const Json& config_;
  const bool of_speculators_;
  const TensorSource& tensors_;
  const Module root_;
  const ModelSpec& model_;
  const ModelConfig layers_;
  const LlamaReader reader_;
};

}  // namespace

bool is_drafter(const Json& config) {
  const auto kind = kind_of(config).value_or<std::string>("");
  const auto has = [&](std::string_view word) { return kind.find(word) != std::string::npos; };
  return config["speculators_model_type"] || has("DFlash") || has("DSpark") || has("Eagle3") ||
         has("DraftModel");
}

void check_drafter(const Json& config) {
  const auto require = [](const Json& value, std::span<const std::string_view> known) {
    if (!value || std::ranges::count(known, value.as<std::string>()) > 0) return;
    value.reject("which is not supported; use a drafter with ", join(known, " or "));
  };
  require(kind_of(config), kKnownKinds);
  for (const Json& level : {config, config["dflash_config"]}) {
    require(level["markov_head_type"], std::to_array<std::string_view>({"vanilla"}));
    require(level["attention_mode"], std::to_array<std::string_view>({"gqa", "mha"}));
    require(level["projector_type"], std::span(kKnownKinds).first(2));
  }
}

DrafterSpec read_dflash(const Json& config, std::shared_ptr<TensorSource> tensors,
                        const ModelSpec& model) {
  check_drafter(config);
  DrafterSpec drafter = DFlashReader(config, *tensors, model).read();
  drafter.model.storage = std::move(tensors);
  return drafter;
}

}  // namespace warpfuse
