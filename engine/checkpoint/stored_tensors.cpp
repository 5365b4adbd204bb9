#include "checkpoint/stored_tensors.h"

#include <algorithm>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "core/error.h"
#include "core/json.h"

namespace warpfuse {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kIndexName = "model.safetensors.index.json";
constexpr std::string_view kSingleName = "model.safetensors";

std::string_view cure_for(std::error_code error) {
  return error == std::errc::permission_denied
             ? "get permission to read it"
             : "check the path, or fetch the model with `warpfuse download`";
}

std::vector<fs::path> list_folder(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    files.push_back(entry->path());
  }
  if (error) {
    fail<ModelError>("cannot read ", folder.string(), ": ", error.message(), "; ", cure_for(error));
  }
  std::ranges::sort(files);
  return files;
}

bool is_shard(const fs::path& file) {
  return file.extension() == ".safetensors" &&
         file.filename().string().find("-of-") != std::string::npos;
}

// Throws if `file` holds weights in a form that is known but not read.
void explain_other_format(const fs::path& file) {
  const fs::path extension = file.extension();
  if (extension == ".gguf") {
    fail<ModelError>(file.string(), " is a GGUF file, which is not supported; use the ",
                     "safetensors model that it was made from");
  }
  if (extension == ".bin" || extension == ".pt" || extension == ".pth") {
    fail<ModelError>(file.string(), " is a PyTorch pickle, and only safetensors are read; load ",
                     "the model in transformers and call save_pretrained to convert it");
  }
}

[[noreturn]] void explain_missing_weights(const fs::path& folder,
                                          const std::vector<fs::path>& files) {
  for (const fs::path& file : files) {
    if (file.filename() == "adapter_config.json") {
      fail<ModelError>(folder.string(), " holds an adapter, not a whole model; merge it into its ",
                       "base model with PEFT's merge_and_unload, and save that");
    }
    if (file.filename() == "snapshots") {
      fail<ModelError>(folder.string(), " is an entry of the hub's cache; give one of the folders ",
                       "in its \"snapshots\", which `warpfuse download` prints");
    }
    if (is_shard(file)) {
      fail<ModelError>(folder.string(), " has shards but no ", kIndexName,
                       "; download the model again");
    }
  }
  for (const fs::path& file : files) {
    if (file.extension() == ".safetensors") {
      fail<ModelError>(folder.string(), " has no ", kSingleName, "; if ", file.filename().string(),
                       " holds the model, give the path of that file");
    }
  }
  for (const fs::path& file : files) {
    if (file.filename() != "training_args.bin") explain_other_format(file);
  }
  fail<ModelError>(folder.string(), " has no ", kSingleName, " and no ", kIndexName,
                   "; check the path, or download the model again");
}

}  // namespace

fs::path find_weights(const fs::path& model) {
  std::error_code error;
  const fs::file_status status = fs::status(model, error);
  if (error) {
    fail<ModelError>("cannot open the model ", model.string(), ": ", error.message(), "; ",
                     cure_for(error));
  }
  if (!fs::is_directory(status)) {
    if (model.extension() == ".safetensors") return model;
    explain_other_format(model);
    fail<ModelError>(model.string(), " is not a model; give a folder or a .safetensors file");
  }
  const std::vector<fs::path> files = list_folder(model);
  for (const std::string_view name : {kIndexName, kSingleName}) {
    if (std::ranges::binary_search(files, model / name)) return model / name;
  }
  explain_missing_weights(model, files);
}

StoredTensors::StoredTensors(fs::path weights) : weights_(std::move(weights)) {
  if (weights_.filename() == kIndexName) {
    open_shards();
    return;
  }
  const SafetensorsFile& file = open(weights_);
  for (const auto& [name, entry] : file.entries()) file_of_tensor_[name] = &file;
}

void StoredTensors::open_shards() {
  const Json weight_map = Json::read(weights_)["weight_map"];
  if (!weight_map) weight_map.reject("but must list the shards; download the file again");
  check_tensor_count(weight_map.size(), weights_.string());
  for (const auto& [name, shard] : weight_map.members()) {
    const fs::path relative = fs::path(shard.as<std::string>()).lexically_normal();
    if (relative.empty() || relative.is_absolute() || *relative.begin() == "..") {
      shard.reject("but must name a file in the model's folder; download the model again");
    }
    file_of_tensor_[name] = &open(weights_.parent_path() / relative);
  }
}

const SafetensorsFile& StoredTensors::open(const fs::path& path) {
  return files_.try_emplace(path, path).first->second;
}

void StoredTensors::shed() const {
  for (const auto& [path, file] : files_) file.shed();
}

bool StoredTensors::has_module(const std::string& name) const {
  const std::string prefix = name + '.';
  const auto next = file_of_tensor_.lower_bound(prefix);
  return next != file_of_tensor_.end() && next->first.starts_with(prefix);
}

TensorView StoredTensors::matrix(const std::string& name, int64_t rows, int64_t columns) {
  return view(name, {rows, columns});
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

TensorView StoredTensors::view(const std::string& name, const std::vector<int64_t>& shape) const {
  return file_of(name).view(name, shape);
}

const SafetensorsFile::Entry* StoredTensors::find(const std::string& name) const {
  return file_of_tensor_.contains(name) ? &file_of(name).entry(name) : nullptr;
}

const SafetensorsFile& StoredTensors::file_of(const std::string& name) const {
  const auto found = file_of_tensor_.find(name);
  if (found == file_of_tensor_.end()) {
    fail<ModelError>(weights_.string(), " lacks the tensor \"", name,
                     "\", which config.json calls for; ",
                     is_shard(weights_) ? "give the folder that holds all the shards"
                                        : "use the config.json that came with these weights");
  }
  return *found->second;
}

}  // namespace warpfuse
