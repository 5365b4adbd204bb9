// One .safetensors file: eight bytes that give the size of a JSON header, the header, the data.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/mapped_file.h"
#include "core/tensor.h"

namespace warpfuse {

// In one header, or in one index of shards. Qwen3-Next has 300,000 in GPTQ.
inline constexpr int kMaxTensors = 500'000;
inline constexpr int kMaxDimensions = 16;  // of one tensor

// Throws a ModelError that names `source`.
void check_tensor_count(size_t count, std::string_view source);

// Of "F32", "F16" and "BF16".
std::optional<DType> float_type(std::string_view name);

// Every error is a ModelError.
class SafetensorsFile {
 public:
  struct Entry {
    std::string dtype;  // as the format spells it: "BF16", "U8"
    std::vector<int64_t> shape;
    std::span<const std::byte> bytes;  // within the file, and not always aligned
  };

  // Reads the header alone. A tensor's type matters only once it is viewed.
  explicit SafetensorsFile(std::filesystem::path path);

  const std::map<std::string, Entry>& entries() const { return entries_; }
  const MappedFile& mapping() const { return file_; }
  const Entry& entry(const std::string& name) const;
  // Such as `model.safetensors: the tensor "lm_head.weight"`.
  std::string describe(const std::string& name) const;

  // `shape` is what the config calls for, and all but its last size make up the rows.
  TensorView view(const std::string& name, const std::vector<int64_t>& shape) const;
  // The same checks for a tensor of any one type, which is a float's, "I32" or of one byte.
  const std::byte* data(const std::string& name, std::string_view type,
                        const std::vector<int64_t>& shape) const;

 private:
  MappedFile file_;
  std::map<std::string, Entry> entries_;
};

}  // namespace warpfuse
