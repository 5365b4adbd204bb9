// Sections: a header, or a whole file if it does not start with a brace; and an index of shards.
#include <algorithm>
#include <cstring>

#include "checkpoint/find_weights.h"
#include "checkpoint/stored_tensors.h"
#include "input.h"
#include "scratch_folder.h"
#include "targets.h"

namespace warpfuse::fuzz {
namespace {

// Each byte of the data holds its own offset.
std::string counting_data() {
  std::string data;
  for (int offset = 0; offset < 256; ++offset) data += static_cast<char>(offset);
  return data;
}

void check_entries(const SafetensorsFile& file, std::string_view bytes) {
  size_t total = 0;
  for (const auto& [name, entry] : file.entries()) {
    const std::string_view stored(reinterpret_cast<const char*>(entry.bytes.data()),
                                  entry.bytes.size());
    require(bytes.find(stored) != std::string_view::npos, "a tensor's bytes are the file's");
    total += stored.size();
    // As a config may ask for it.
    const auto is_size = [](int64_t size) { return size >= 1 && size <= 1 << 30; };
    const size_t rank = entry.shape.size();
    if (rank < 1 || rank > 2 || !std::ranges::all_of(entry.shape, is_size)) continue;
    accepts([&] {
      const TensorView view = file.view(name, entry.shape);
      require(view.address(view.rows - 1, view.columns) == entry.bytes.data() + stored.size(),
              "a view ends where its tensor does");
    });
  }
  require(total < bytes.size(), "tensors do not overlap");
}

void ask_for_tensors(StoredTensors& tensors) {
  accepts([&] {
    const TensorView matrix = tensors.matrix("a.weight", 2, 3);
    require(tensors.has_module("a"), "a module with a tensor exists");
    require(tensors.entry_at(matrix.data).first == "a.weight", "a view leads back to its name");
    const float last = matrix.at(1, 2);
    tensors.shed();
    const float again = matrix.at(1, 2);
    require(std::memcmp(&last, &again, sizeof last) == 0, "shedding keeps the values");
    tensors.bias("a.bias", 2);
    tensors.file_of("b.qweight").data("b.qweight", "I32", {1, 2});
  });
}

bool run_safetensors(std::string_view input) {
  const std::string_view first = take_section(input);
  const std::string bytes =
      first.starts_with('{') ? safetensors_bytes(first, counting_data()) : std::string(first);
  const std::filesystem::path path = write_scratch("model.safetensors", bytes);
  write_scratch("model.safetensors.index.json", input);
  return accepts([&] {
    check_entries(SafetensorsFile(path), bytes);
    StoredTensors tensors(find_weights(scratch_folder()));
    ask_for_tensors(tensors);
  });
}

std::vector<std::string> safetensors_seeds() {
  const std::string header = R"({"__metadata__":{"format":"pt"},)"
                             R"("a.weight":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]},)"
                             R"("a.bias":{"dtype":"BF16","shape":[2],"data_offsets":[24,28]},)"
                             R"("b.qweight":{"dtype":"I32","shape":[1,2],"data_offsets":[28,36]}})";
  const std::string index = R"({"metadata":{"total_size":36},"weight_map":{)"
                            R"("a.weight":"model.safetensors","a.bias":"./model.safetensors",)"
                            R"("b.qweight":"shards/../model.safetensors"}})";
  return {header, header + kSeparator + index, safetensors_bytes(header, std::string(36, 'x')),
          R"({"half":{"dtype":"F16","shape":[4,4],"data_offsets":[1,33]},)"
          R"("none":{"dtype":"U8","shape":[0,5,1],"data_offsets":[40,40]},)"
          R"("\u00e9":{"dtype":"F8_E4M3","shape":[],"data_offsets":[255,256]}}  )"};
}

}  // namespace

const Target kSafetensorsTarget{"safetensors", run_safetensors, safetensors_seeds};

}  // namespace warpfuse::fuzz
