#include "scratch_folder.h"

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <system_error>

#include "targets.h"

namespace warpfuse::fuzz {

const std::filesystem::path& scratch_folder() {
  static const struct Folder {
    Folder() {
      std::string pattern = std::filesystem::temp_directory_path() / "warpfuse-fuzz-XXXXXX";
      require(mkdtemp(pattern.data()) != nullptr, "a temporary folder can be made");
      path = pattern;
    }
    ~Folder() {
      std::error_code ignored;
      std::filesystem::remove_all(path, ignored);
    }
    std::filesystem::path path;
  } folder;
  return folder.path;
}

std::filesystem::path write_scratch(std::string_view name, std::string_view bytes) {
  const std::filesystem::path path = scratch_folder() / name;
  std::filesystem::remove(path);
  if (!bytes.empty()) {
    std::ofstream file(path, std::ios::binary);
    require((file << bytes).flush().good(), "a temporary file can be written");
  }
  return path;
}

std::string safetensors_bytes(std::string_view header, std::string_view data) {
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size).append(header).append(data);
}

}  // namespace warpfuse::fuzz
