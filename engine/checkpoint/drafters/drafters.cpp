#include "checkpoint/drafters/drafters.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "checkpoint/adapter/adapter.h"
#include "checkpoint/find_weights.h"
#include "checkpoint/quantized/quantized_tensors.h"
#include "core/error.h"
#include "text/decoder.h"

namespace warpfuse {
namespace {

// Models of one series may name some of their reserved tokens differently.
constexpr double kTolerableDifference = 0.01;

void check_tokenizers(const Tokenizer& drafter, const Tokenizer& model, int ids,
                      const std::filesystem::path& path) {
  const auto spelling = [](const Tokenizer& tokenizer, int id) {
    return tokenizer.decoder().bytes_of(id, /*first=*/false, /*skip_special=*/false);
  };
  int differences = 0;
  for (int id = 0; id < ids; ++id) differences += spelling(drafter, id) != spelling(model, id);
  if (differences <= kTolerableDifference * ids) return;
  fail<ModelError>("the draft model ", path.string(),
                   " has another tokenizer than the model: ", differences, " of their ", ids,
                   " token ids differ; choose a smaller model of ", "the same series");
}

void cover_files(Checkpoint& model, std::function<void()> shed, std::function<void()> check) {
  model.shed = [own = std::move(model.shed), shed = std::move(shed)] {
    if (own) own();
    if (shed) shed();
  };
  model.check_unchanged = [own = std::move(model.check_unchanged), check = std::move(check)] {
    own();
    check();
  };
}

}  // namespace

DrafterSpec as_draft_model(ModelSpec smaller, std::string_view name, const ModelSpec& model) {
  const auto is_recurrent = [](const LayerSpec& layer) {
    return layer.linear_attention.has_value();
  };
  if (std::ranges::any_of(smaller.layers, is_recurrent)) {
    fail<ModelError>("the draft model ", name, " has recurrent layers, which cannot draft; leave ",
                     "draft_model unset to use the model's MTP head, or give a DFlash drafter");
  }
  const int positions = smaller.dimensions.max_positions;
  if (smaller.position_embedding && positions < model.dimensions.max_positions) {
    fail<ModelError>("the draft model ", name, " has ", positions, " positions, and the model ",
                     model.dimensions.max_positions, "; choose one with as many");
  }
  DrafterSpec drafter{DraftModel{}, std::move(smaller)};
  const int own = drafter.model.dimensions.vocab_size;
  if (const int tokens = model.dimensions.vocab_size; tokens != own) {
    drafter.logit_of.assign(tokens, -1);
    std::iota(drafter.logit_of.begin(), drafter.logit_of.begin() + std::min(own, tokens), 0);
  }
  return drafter;
}

void open_drafter(const std::filesystem::path& path, const Tokenizer* tokenizer,
                  Checkpoint& model) {
  if (!find_gguf(path)) {
    const std::filesystem::path weights = find_weights(path);
    const std::filesystem::path folder = model_folder(path);
    if (const Json config = Json::read(folder / "config.json"); is_drafter(config)) {
      const auto tensors =
          std::make_shared<QuantizedTensors>(weights, read_schemes(config, folder));
      model.drafter = read_dflash(config, tensors, model.spec);
      return cover_files(
          model, [tensors] { tensors->shed(); }, [tensors] { tensors->check_unchanged(); });
    }
  }
  Checkpoint smaller = open_checkpoint(path);
  if (const auto own = tokenizer != nullptr ? ModelPaths{path}.open_tokenizer() : nullptr) {
    const int ids = std::min(smaller.spec.dimensions.vocab_size, model.spec.dimensions.vocab_size);
    check_tokenizers(*own, *tokenizer, ids, path);
  }
  model.drafter = as_draft_model(std::move(smaller.spec), path.string(), model.spec);
  cover_files(model, std::move(smaller.shed), std::move(smaller.check_unchanged));
}

void offer_mtp_head(const Family& family, const Json& config, TensorSource& tensors,
                    Checkpoint& model) {
  if (family.read_mtp == nullptr) return;
  ModelSpec shared = model.spec;
  shared.layers.clear();
  model.read_mtp_head = [&family, config, &tensors, shared = std::move(shared)] {
    DrafterSpec head =
        family.read_mtp(ModelConfig(config, family.multimodal), Module(tensors)["mtp"]);
    ModelSpec own = std::exchange(head.model, shared);
    head.model.layers = std::move(own.layers);
    head.model.final_norm = own.final_norm;
    return head;
  };
}

}  // namespace warpfuse
