#include "checkpoint/find_weights.h"

#include <algorithm>
#include <system_error>
#include <vector>

#include "core/error.h"

namespace warpfuse {
namespace {

namespace fs = std::filesystem;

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

}  // namespace warpfuse
