// One .safetensors file: eight bytes that give the size of a JSON header, the header, the data.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/mapped_file.h"
#include "core/tensor.h"

namespace warpfuse {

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

  // `shape` is what the config calls for, and has one or two sizes.
  TensorView view(const std::string& name, const std::vector<int64_t>& shape) const;

 private:
  std::filesystem::path path_;
  MappedFile file_;
  std::map<std::string, Entry> entries_;
};

}  // namespace warpfuse
