#include "core/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "core/error.h"
#include "core/file_error.h"

namespace warpfuse {
namespace {

constexpr std::string_view kLfsPointerStart = "version https://git-lfs.github.com/spec/";

[[noreturn]] void fail_to_open(const std::filesystem::path& path, int error) {
  if (error != ENOENT) {
    throw ModelError(cannot_read(path.string(), {error, std::generic_category()}));
  }
  std::error_code ignored;
  fail<ModelError>(path.string(),
                   std::filesystem::is_symlink(path, ignored) ? " links to a file that is missing"
                                                              : " is missing",
                   "; check the path, or download the model again");
}

class ReadOnlyFile {
 public:
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  explicit ReadOnlyFile(const std::filesystem::path& path)
      : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (descriptor_ < 0) fail_to_open(path, errno);
  }
  ReadOnlyFile(const ReadOnlyFile&) = delete;
  ReadOnlyFile& operator=(const ReadOnlyFile&) = delete;
  ~ReadOnlyFile() { close(descriptor_); }

  int descriptor() const { return descriptor_; }

 private:
  int descriptor_;
};

}  // namespace

MappedFile::MappedFile(std::filesystem::path path) : path_(std::move(path)) {
  const ReadOnlyFile file(path_);
  if (fstat(file.descriptor(), &opened_) != 0) fail_to_open(path_, errno);
  if (!S_ISREG(opened_.st_mode)) {
    fail<ModelError>(path_.string(), " is not a regular file; check the path");
  }
  const auto size = static_cast<size_t>(opened_.st_size);
  if (size == 0) return;

  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (data == MAP_FAILED) fail_to_open(path_, errno);
  data_ = {static_cast<std::byte*>(data), Unmap{size}};
  guard_ = std::make_unique<BusGuard>(std::span(data_.get(), size));

  if (text().starts_with(kLfsPointerStart)) {
    fail<ModelError>(path_.string(),
                     " is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder,"
                     " or fetch the model with `warpfuse download`");
  }
}

void MappedFile::check_unchanged() const {
  struct stat now = {};
  const bool is_same_file = stat(path_.c_str(), &now) == 0 && now.st_dev == opened_.st_dev &&
                            now.st_ino == opened_.st_ino;
  const bool was_written = is_same_file && (now.st_size != opened_.st_size ||
                                            now.st_mtim.tv_sec != opened_.st_mtim.tv_sec ||
                                            now.st_mtim.tv_nsec != opened_.st_mtim.tv_nsec);
  if (was_written || (guard_ && guard_->faulted())) {
    fail<ModelError>(path_.string(), " changed or was cut off while it was being read; load the ",
                     "model again once the file is complete");
  }
}

void MappedFile::shed() const {
  if (data_) madvise(data_.get(), bytes().size(), MADV_DONTNEED);
}

void MappedFile::Unmap::operator()(std::byte* data) const { munmap(data, size); }

bool is_present(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

}  // namespace warpfuse
