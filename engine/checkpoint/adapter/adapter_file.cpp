#include "checkpoint/adapter/adapter_file.h"

#include <algorithm>

#include "checkpoint/config.h"
#include "core/error.h"
#include "core/join.h"
#include "text/pattern.h"

namespace warpfuse {
namespace {

constexpr std::string_view kPeftPrefix = "base_model.model.";
constexpr std::string_view kGiveItsBase = "give the base model that the adapter was trained on";

std::filesystem::path find_adapter_weights(const std::filesystem::path& folder) {
  std::filesystem::path weights = folder / "adapter_model.safetensors";
  if (const auto pickle = folder / "adapter_model.bin";
      is_present(pickle) && !is_present(weights)) {
    fail<ModelError>(pickle.string(), " is a PyTorch pickle, and only safetensors are read; load ",
                     "the adapter in PEFT and call save_pretrained to convert it");
  }
  return weights;
}

// Whether `name` had that part.
bool erase_part(std::string& name, std::string_view part) {
  const size_t place = name.find(concat('.', part, '.'));
  if (place != std::string::npos) name.erase(place, part.size() + 1);
  return place != std::string::npos;
}

bool is_vision_or_audio(std::string_view name) {
  static const Pattern kParts =
      Pattern::regex(R"(\A(visual|(embed_)?(vision|audio)\w*|multi_modal_projector)\.)");
  return kParts.find(name).has_value();
}

}  // namespace

std::string bare_name(std::string_view name) {
  for (const std::string_view prefix :
       {"base_model.", "model.", "language_model.", "transformer."}) {
    if (name.starts_with(prefix)) return bare_name(name.substr(prefix.size()));
  }
  return std::string(name);
}

// PEFT may save a module that it trained whole under up to three names: its own, its wrapper's, and
// as the original that it replaces.
AdapterFile::AdapterFile(const std::filesystem::path& folder)
    : file_(find_adapter_weights(folder)) {
  for (const auto& [key, entry] : file_.entries()) {
    std::string name = bare_name(key);
    erase_part(name, "token_adapter");
    const bool is_base = erase_part(name, "base_layer") || erase_part(name, "original_module");
    if (!erase_part(name, "modules_to_save.default")) erase_part(name, "modules_to_save");
    if (name.ends_with(".lora_magnitude_vector.weight")) name.erase(name.rfind('.'));

    Tensor& tensor = tensors_[name];
    if (tensor.key.empty() || (tensor.is_base && !is_base)) {
      tensor = {key, is_base};
    } else if (tensor.is_base == is_base &&
               !std::ranges::equal(entry.bytes, file_.entry(tensor.key).bytes)) {
      fail<ModelError>(file_.describe(key), " has the same place in the model as \"", tensor.key,
                       "\"; save the adapter again");
    }
  }
  if (std::ranges::all_of(tensors_,
                          [](const auto& each) { return is_vision_or_audio(each.first); })) {
    fail<ModelError>(mapping().path().string(),
                     " has no tensors of a text model; save the adapter ",
                     "again, or load the base without it");
  }
}

const AdapterFile::Tensor* AdapterFile::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

int AdapterFile::rows(const std::string& name) const {
  const std::vector<int64_t>& shape = file_.entry(tensors_.at(name).key).shape;
  return shape.empty() ? 1 : static_cast<int>(std::clamp<int64_t>(shape.front(), 1, kMaxSize));
}

std::string_view AdapterFile::full_name(const std::string& name) const {
  const std::string_view key = tensors_.at(name).key;
  return key.substr(key.starts_with(kPeftPrefix) ? kPeftPrefix.size() : 0);
}

TensorView AdapterFile::take(const std::string& name, const std::vector<int64_t>& shape) {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    fail<ModelError>(mapping().path().string(), " lacks a tensor for \"", name,
                     "\", which its config or its other tensors call for; save the adapter again");
  }
  Tensor& tensor = found->second;
  if (const auto& stored = file_.entry(tensor.key).shape; stored != shape) {
    fail<ModelError>(file_.describe(tensor.key), " has the shape [", join(stored, ", "),
                     "], but the model and the adapter's config call for [", join(shape, ", "),
                     "]; ", kGiveItsBase);
  }
  tensor.is_taken = true;
  return file_.view(tensor.key, shape);
}

TensorView AdapterFile::take_optional(const std::string& name, const std::vector<int64_t>& shape) {
  return find(name) != nullptr ? take(name, shape) : TensorView{};
}

std::optional<std::string> AdapterFile::check_all_taken() const {
  std::optional<std::string> unread_part;
  for (const auto& [name, tensor] : tensors_) {
    if (tensor.is_taken) continue;
    if (!is_vision_or_audio(name)) {
      fail<ModelError>(file_.describe(tensor.key), " has no place in this model, or is of a kind ",
                       "that is not supported; ", kGiveItsBase);
    }
    unread_part = name.substr(0, name.find('.'));
  }
  return unread_part;
}

}  // namespace warpfuse
