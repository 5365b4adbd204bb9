// A model's file, mapped read-only.
#pragma once

#include <sys/stat.h>

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

#include "core/bus_guard.h"

namespace warpfuse {

// Moving one leaves its bytes where they are. If the file is cut short they turn to zeros, so
// whoever has read them calls check_unchanged() before relying on them.
class MappedFile {
 public:
  // Throws ModelError, also for a Git LFS pointer that stands in for the file.
  explicit MappedFile(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  std::span<const std::byte> bytes() const { return {data_.get(), data_.get_deleter().size}; }
  std::string_view text() const {
    return {reinterpret_cast<const char*>(data_.get()), bytes().size()};
  }

  // Throws ModelError if the file was written to since it was mapped. It may have been removed or
  // replaced by another, which leaves its bytes alone.
  void check_unchanged() const;

  // Takes the bytes that were read out of the process's memory. They come back if read again.
  void shed() const;

 private:
  struct Unmap {
    size_t size;
    void operator()(std::byte* data) const;
  };

  std::filesystem::path path_;
  struct stat opened_ = {};
  std::unique_ptr<std::byte, Unmap> data_{nullptr, Unmap{0}};  // null for an empty file
  std::unique_ptr<BusGuard> guard_;                            // likewise
};

// True for a link that leads nowhere too, so that a broken download is reported when it is read.
bool is_present(const std::filesystem::path& path);

}  // namespace warpfuse
