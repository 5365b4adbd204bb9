#include "core/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "core/error.h"

namespace warpfuse {
namespace {

constexpr std::string_view kLfsPointerStart = "version https://git-lfs.github.com/spec/";

[[noreturn]] void fail_to_open(const std::filesystem::path& path, int error) {
  if (error != ENOENT) {
    fail<ModelError>("cannot read ", path.string(), ": ", std::generic_category().message(error),
                     error == EACCES ? "; get permission to read it" : "; check the path");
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

MappedFile::MappedFile(const std::filesystem::path& path) {
  const ReadOnlyFile file(path);
  struct stat status = {};
  if (fstat(file.descriptor(), &status) != 0) fail_to_open(path, errno);
  if (!S_ISREG(status.st_mode)) {
    fail<ModelError>(path.string(), " is not a regular file; check the path");
  }
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return;

  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (data == MAP_FAILED) fail_to_open(path, errno);
  data_ = {static_cast<std::byte*>(data), Unmap{size}};

  if (text().starts_with(kLfsPointerStart)) {
    fail<ModelError>(path.string(),
                     " is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder,"
                     " or fetch the model with `warpfuse download`");
  }
}

void MappedFile::shed() const {
  if (data_) madvise(data_.get(), bytes().size(), MADV_DONTNEED);
}

void MappedFile::Unmap::operator()(std::byte* data) const { munmap(data, size); }

}  // namespace warpfuse
