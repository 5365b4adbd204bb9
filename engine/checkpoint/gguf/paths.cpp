#include "checkpoint/gguf/paths.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <fstream>
#include <iomanip>
#include <set>

#include "checkpoint/gguf/file.h"
#include "core/join.h"

namespace warpfuse::gguf {

namespace fs = std::filesystem;

bool is_gguf(const fs::path& file) {
  if (file.extension() == ".gguf") return true;
  std::error_code ignored;
  if (!fs::is_regular_file(file, ignored)) return false;
  std::array<char, kMagic.size()> start{};
  std::ifstream(file, std::ios::binary).read(start.data(), start.size());
  return std::ranges::equal(start, kMagic);
}

std::optional<fs::path> part_of(const fs::path& file, int index) {
  constexpr std::string_view kEnding = "-#####-of-#####.gguf";
  constexpr int kDigits = 5;
  std::string name = file.string();
  if (name.size() < kEnding.size()) return std::nullopt;
  const size_t ending = name.size() - kEnding.size();
  const auto fits = [](char wanted, unsigned char given) {
    return wanted == '#' ? std::isdigit(given) != 0 : wanted == given;
  };
  if (!std::ranges::equal(kEnding, name.substr(ending), fits)) return std::nullopt;
  return name.replace(ending + 1, kDigits,
                      concat(std::setfill('0'), std::setw(kDigits), index + 1));
}

bool is_model_name(const fs::path& file) {
  const std::string name = file.filename().string();
  const auto opens_name = [&](std::string_view start) { return name.starts_with(start); };
  constexpr std::array kOtherStarts = {".", "imatrix", "mtp-", "eagle3-", "dflash-", "dspark-"};
  return file.extension() == ".gguf" && name.find("mmproj") == std::string::npos &&
         !name.ends_with("imatrix.gguf") && std::ranges::none_of(kOtherStarts, opens_name);
}

std::optional<fs::path> only_model(std::span<const fs::path> files) {
  std::set<fs::path> models;
  for (const fs::path& file : files) {
    if (is_model_name(file)) models.insert(first_part(file));
  }
  if (models.empty()) return std::nullopt;
  if (models.size() > 1) {
    const auto name = [](const fs::path& file) { return file.filename().string(); };
    fail<ModelError>(models.begin()->parent_path().string(), " has several GGUF models; give the ",
                     "path of one: ", join(models, ", ", name));
  }
  return *models.begin();
}

}  // namespace warpfuse::gguf
