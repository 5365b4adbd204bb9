#include "checkpoint/stored_tensors.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "checkpoint/find_weights.h"
#include "core/error.h"
#include "core/json.h"
#include "core/json_parser.h"

namespace warpfuse {
namespace {

// Other tensors that the config does not call for are masks, buffers or spare heads.
void refuse_adapter_tensor(const std::filesystem::path& file, const std::string& name) {
  for (const std::string_view part : {".lora_", ".ia3_", ".base_layer.", ".modules_to_save."}) {
    if (name.find(part) == std::string::npos) continue;
    fail<ModelError>(file.string(), ": the tensor \"", name,
                     "\" belongs to an adapter; save that by itself with PEFT's save_pretrained, ",
                     "and give its folder");
  }
}

}  // namespace

StoredTensors::StoredTensors(std::filesystem::path weights) : weights_(std::move(weights)) {
  if (is_index(weights_)) {
    read_index();
    return;
  }
  for (const auto& [name, entry] : open(weights_).entries()) {
    places_[name].path = weights_.filename().string();
  }
}

void StoredTensors::read_index() {
  const std::string text = read_json_text(weights_);
  const JsonOutline outline = outline_json(text);
  check_tensor_count(outline.values - outline.members, weights_.string());
  const Json weight_map = Json::parse(text, weights_.string())["weight_map"];
  if (!weight_map) weight_map.reject("but must list the shards; download the file again");
  for (const auto& [name, shard] : weight_map.members()) {
    refuse_adapter_tensor(weights_, name);
    places_[name].path = path_in_folder(shard).string();
  }
}

const SafetensorsFile& StoredTensors::open(const std::filesystem::path& path) const {
  const auto [file, is_new] = files_.try_emplace(path, path);
  if (is_new) {
    for (const auto& [name, entry] : file->second.entries()) refuse_adapter_tensor(path, name);
  }
  return file->second;
}

void StoredTensors::shed() const {
  for (const auto& [path, file] : files_) file.mapping().shed();
}

void StoredTensors::check_unchanged() const {
  for (const auto& [path, file] : files_) file.mapping().check_unchanged();
}

bool StoredTensors::has_module(const std::string& name) const {
  const std::string prefix = name + '.';
  const auto next = places_.lower_bound(prefix);
  return next != places_.end() && next->first.starts_with(prefix);
}

TensorView StoredTensors::matrix(const std::string& name, int64_t rows, int64_t columns) {
  return view(name, {rows, columns});
}

TensorView StoredTensors::optional_floats(const std::string& name) const {
  const SafetensorsFile::Entry* entry = find(name);
  const std::optional<DType> type = entry ? float_type(entry->dtype) : std::nullopt;
  if (!type) return {};
  const auto size = static_cast<int64_t>(entry->bytes.size() / size_of(*type));
  return {*type, entry->bytes.data(), 1, size, size};
}

std::vector<int64_t> StoredTensors::optional_integers(const std::string& name) const {
  const SafetensorsFile::Entry* entry = find(name);
  if (entry == nullptr || entry->dtype != "I64") return {};
  std::vector<int64_t> values(entry->bytes.size() / sizeof(int64_t));
  const std::span bytes = std::as_writable_bytes(std::span(values));
  std::ranges::copy(entry->bytes.first(bytes.size()), bytes.begin());
  return values;
}

std::vector<Matrix> StoredTensors::matrices(const MatrixStack& stack) {
  const int64_t rows = stack.transposed ? stack.inputs : stack.outputs;
  const int64_t columns = stack.transposed ? stack.outputs : stack.inputs;
  const TensorView all = view(stack.name, {stack.count, rows, columns});
  std::vector<Matrix> each;
  each.reserve(stack.count);
  for (int index = 0; index < stack.count; ++index) {
    const TensorView one = all.slice_rows(index * rows, rows);
    each.emplace_back(stack.transposed ? one.transposed() : one);
  }
  return each;
}

const std::pair<const std::string, SafetensorsFile::Entry>& StoredTensors::entry_at(
    const std::byte* data) const {
  for (const auto& [path, file] : files_) {
    for (const auto& named : file.entries()) {
      const std::span<const std::byte> bytes = named.second.bytes;
      if (data >= bytes.data() && data < bytes.data() + bytes.size()) return named;
    }
  }
  fail<std::logic_error>("a view points into no tensor of ", weights_.string());
}

TensorView StoredTensors::view(const std::string& name, const std::vector<int64_t>& shape) {
  return file_of(name).view(name, shape);
}

const StoredTensors::Place* StoredTensors::locate(const std::string& name) const {
  const auto found = places_.find(name);
  if (found == places_.end()) return nullptr;
  const Place& place = found->second;
  if (place.entry == nullptr) {
    place.file = &open(weights_.parent_path() / place.path);
    place.entry = &place.file->entry(name);
  }
  return &place;
}

const SafetensorsFile::Entry* StoredTensors::find(const std::string& name) const {
  const Place* place = locate(name);
  return place != nullptr ? place->entry : nullptr;
}

const SafetensorsFile& StoredTensors::file_of(const std::string& name) const {
  const Place* place = locate(name);
  if (place == nullptr) {
    fail<ModelError>(weights_.string(), " lacks the tensor \"", name,
                     "\", which config.json calls for; ",
                     is_shard(weights_) ? "give the folder that holds all the shards"
                                        : "use the config.json that came with these weights");
  }
  return *place->file;
}

}  // namespace warpfuse
