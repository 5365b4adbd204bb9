// One GGUF file: its keys, and where its tensors are.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/gguf/value.h"
#include "core/mapped_file.h"

namespace warpfuse::gguf {

inline constexpr std::string_view kMagic = "GGUF";
inline constexpr size_t kMaxKeys = 1 << 16;
inline constexpr size_t kMaxTensors = 100'000;

// Values and records view it, so it stays where it is.
class File {
 public:
  // As the header states it. Only the sizes are checked: each is at least 1, and both the last and
  // the product of the others fit an int.
  struct Record {
    std::string_view name;
    std::vector<int> shape;  // outermost first, as in PyTorch
    uint32_t type = 0;
    uint64_t offset = 0;  // within data()
  };

  // Throws ModelError.
  explicit File(const std::filesystem::path& path);
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  const std::string& name() const { return name_; }
  const MappedFile& mapping() const { return mapping_; }

  Value operator[](std::string_view key) const;
  const std::vector<Record>& records() const { return records_; }  // by offset
  std::span<const std::byte> data() const { return data_; }

 private:
  MappedFile mapping_;
  std::string name_;
  std::map<std::string, Value, std::less<>> values_;
  std::vector<Record> records_;
  std::span<const std::byte> data_;
};

}  // namespace warpfuse::gguf
