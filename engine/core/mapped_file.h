// A model's file, mapped read-only.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

namespace warpfuse {

// Moving one leaves its bytes where they are.
class MappedFile {
 public:
  // Throws ModelError, also for a Git LFS pointer that stands in for the file.
  explicit MappedFile(const std::filesystem::path& path);

  std::span<const std::byte> bytes() const { return {data_.get(), data_.get_deleter().size}; }
  std::string_view text() const {
    return {reinterpret_cast<const char*>(data_.get()), bytes().size()};
  }

  // Takes the bytes that were read out of the process's memory. They come back if read again.
  void shed() const;

 private:
  struct Unmap {
    size_t size;
    void operator()(std::byte* data) const;
  };

  std::unique_ptr<std::byte, Unmap> data_{nullptr, Unmap{0}};  // null for an empty file
};

}  // namespace warpfuse
