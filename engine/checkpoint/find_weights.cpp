#include "checkpoint/find_weights.h"

#include <algorithm>
#include <system_error>
#include <vector>

#include "checkpoint/gguf/paths.h"
#include "core/error.h"
#include "core/file_error.h"
#include "core/mapped_file.h"

namespace warpfuse {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSingleName = "model.safetensors";
constexpr std::string_view kIndexName = "model.safetensors.index.json";
constexpr std::string_view kFetchIt = "check the path, or fetch the model with `warpfuse download`";

std::vector<fs::path> list_folder(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    files.push_back(entry->path());
  }
  if (error) throw ModelError(cannot_read(folder.string(), error, kFetchIt));
  std::ranges::sort(files);
  return files;
}

// Throws if `file` holds weights in a form that is known but not read.
void explain_other_format(const fs::path& file) {
  const fs::path extension = file.extension();
  if (extension == ".bin" || extension == ".pt" || extension == ".pth") {
    fail<ModelError>(file.string(), " is a PyTorch pickle, and only safetensors are read; load ",
                     "the model in transformers and call save_pretrained to convert it");
  }
}

[[noreturn]] void explain_missing_weights(const fs::path& folder,
                                          const std::vector<fs::path>& files) {
  for (const fs::path& file : files) {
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
    if (file.extension() == ".gguf") {
      fail<ModelError>(folder.string(), " has ", file.filename().string(), ", which by its name ",
                       "only goes with a model; give the model's own file");
    }
    if (file.filename() != "training_args.bin") explain_other_format(file);
  }
  fail<ModelError>(folder.string(), " has no ", kSingleName, " and no ", kIndexName,
                   "; check the path, or download the model again");
}

fs::path named_weights(const Json& name) {
  fs::path file = path_in_folder(name);
  if (file.extension() != ".safetensors" && !(is_index(file) && !file.has_parent_path())) {
    name.reject("but must name a .safetensors file, or an index beside config.json; correct it");
  }
  return file;
}

}  // namespace

std::optional<fs::path> find_gguf(const fs::path& model) {
  std::error_code missing;  // which find_weights explains
  if (!fs::is_directory(model, missing)) {
    if (!is_present(model) || !gguf::is_gguf(model)) return std::nullopt;
    return gguf::first_part(model);
  }
  const std::vector<fs::path> files = list_folder(model);
  const auto is_safetensors = [](const fs::path& file) {
    return file.extension() == ".safetensors" || is_index(file);
  };
  return std::ranges::any_of(files, is_safetensors) ? std::nullopt : gguf::only_model(files);
}

fs::path find_weights(const fs::path& model) {
  std::error_code error;
  const fs::file_status status = fs::status(model, error);
  if (error) throw ModelError(cannot_read("the model " + model.string(), error, kFetchIt));
  if (!fs::is_directory(status)) {
    if (model.extension() == ".safetensors") return model;
    explain_other_format(model);
    fail<ModelError>(model.string(), " is not a model; give a folder, a .safetensors ",
                     "file or a GGUF file");
  }
  const std::vector<fs::path> files = list_folder(model);
  if (const Json name = Json::read_optional(model / "config.json")["transformers_weights"]) {
    return model / named_weights(name);
  }
  // Saving a model as one file leaves the index of an earlier save behind.
  for (const std::string_view name : {kSingleName, kIndexName}) {
    if (std::ranges::binary_search(files, model / name)) return model / name;
  }
  explain_missing_weights(model, files);
}

void refuse_adapter(const fs::path& folder) {
  if (const fs::path file = folder / "adapter_config.json"; is_present(file)) {
    fail<ModelError>(file.string(),
                     " describes an adapter, which the weights beside it may or may ",
                     "not include; if they do, remove that file, and otherwise give the folder as ",
                     "the adapter too");
  }
}

bool is_index(const fs::path& file) { return file.string().ends_with(".safetensors.index.json"); }

bool is_shard(const fs::path& file) {
  return file.extension() == ".safetensors" &&
         file.filename().string().find("-of-") != std::string::npos;
}

fs::path path_in_folder(const Json& name) {
  fs::path relative = fs::path(name.as<std::string>()).lexically_normal();
  if (relative.empty() || relative.is_absolute() || *relative.begin() == "..") {
    name.reject("but must name a file in the model's folder; download the model again");
  }
  return relative;
}

}  // namespace warpfuse
