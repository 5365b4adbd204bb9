#include "checkpoint/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <numeric>
#include <optional>
#include <utility>

#include "core/error.h"
#include "core/join.h"
#include "core/json.h"
#include "core/json_parser.h"

namespace warpfuse {
namespace {

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

constexpr size_t kSizeBytes = sizeof(uint64_t);
constexpr std::string_view kCure = "download it again";

[[noreturn]] void fail_as_cut_off(const std::string& path, size_t size, uint64_t needed) {
  fail<ModelError>(path, " is cut off: it has ", size, " bytes and needs at least ", needed, "; ",
                   kCure);
}

std::string_view header_of(std::string_view file, const std::string& path) {
  if (file.size() <= kSizeBytes) fail_as_cut_off(path, file.size(), kSizeBytes + 2);
  uint64_t size = 0;
  std::memcpy(&size, file.data(), kSizeBytes);
  if (file[kSizeBytes] != '{') fail<ModelError>(path, " is not a safetensors file; ", kCure);
  if (size > Json::kMaxBytes) {  // which is the format's own limit too
    fail<ModelError>(path, " is not a safetensors file: it states a header of ", size,
                     " bytes, and the limit is ", Json::kMaxBytes, "; ", kCure);
  }
  if (size > file.size() - kSizeBytes) fail_as_cut_off(path, file.size(), kSizeBytes + size);
  return file.substr(kSizeBytes, size);
}

std::vector<int64_t> read_sizes(const Json& list) {
  if (!list.is_array()) list.reject("but must be a list; ", kCure);
  if (list.size() > kMaxDimensions) {
    list.reject("which has ", list.size(), " sizes, but at most ", kMaxDimensions, " are read; ",
                kCure);
  }
  std::vector<int64_t> sizes;
  for (const Json& item : list.items()) {
    sizes.push_back(item.as<int64_t>());
    if (sizes.back() < 0) item.reject("but must not be negative; ", kCure);
  }
  return sizes;
}

// Bytes from the start of the data.
struct Extent {
  int64_t begin = 0;
  int64_t end = 0;

  auto operator<=>(const Extent&) const = default;
};

Extent read_extent(const Json& offsets) {
  const std::vector<int64_t> ends = read_sizes(offsets);
  if (ends.size() != 2 || ends[0] > ends[1]) {
    offsets.reject("but must be a start and an end; ", kCure);
  }
  return {ends[0], ends[1]};
}

void check_extents(std::vector<Extent> extents, size_t data_start, size_t file_size,
                   const std::string& path) {
  std::ranges::sort(extents);
  int64_t end = 0;
  for (const Extent& extent : extents) {
    if (extent.begin < end) fail<ModelError>(path, " has tensors that overlap; ", kCure);
    end = extent.end;
  }
  if (data_start + end > file_size) fail_as_cut_off(path, file_size, data_start + end);
}

size_t element_size(std::string_view type) {
  if (const std::optional<DType> dtype = float_type(type)) return size_of(*dtype);
  return type == "I32" ? 4 : 1;
}

std::string spell(const std::vector<int64_t>& shape) { return concat('[', join(shape, ", "), ']'); }

}  // namespace

void check_tensor_count(size_t count, std::string_view source) {
  if (count > kMaxTensors) {
    fail<ModelError>(source, " has ", count, " entries, but at most ", kMaxTensors,
                     " tensors are read; use a model with fewer, or ", kCure);
  }
}

std::optional<DType> float_type(std::string_view name) {
  if (name == "F32") return DType::kF32;
  if (name == "F16") return DType::kF16;
  if (name == "BF16") return DType::kBF16;
  return std::nullopt;
}

SafetensorsFile::SafetensorsFile(std::filesystem::path path) : file_(std::move(path)) {
  const std::string_view header = header_of(file_.text(), file_.path().string());
  const std::string source = "the header of " + file_.path().string();
  check_tensor_count(outline_json(header).members, source);
  auto tensors = Json::parse(header, source).members();
  std::erase_if(tensors, [](const auto& member) { return member.first == "__metadata__"; });

  std::vector<Extent> extents;
  extents.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) extents.push_back(read_extent(tensor["data_offsets"]));
  const size_t data_start = kSizeBytes + header.size();
  check_extents(extents, data_start, file_.bytes().size(), file_.path().string());

  for (size_t index = 0; index < tensors.size(); ++index) {
    const auto& [name, tensor] = tensors[index];
    const auto [begin, end] = extents[index];
    entries_[name] = {.dtype = tensor["dtype"].as<std::string>(),
                      .shape = read_sizes(tensor["shape"]),
                      .bytes = file_.bytes().subspan(data_start + begin, end - begin)};
  }
}

const SafetensorsFile::Entry& SafetensorsFile::entry(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) {
    fail<ModelError>(file_.path().string(), " lacks the tensor \"", name, "\"; ", kCure);
  }
  return found->second;
}

std::string SafetensorsFile::describe(const std::string& name) const {
  return concat(file_.path().string(), ": the tensor \"", name, '"');
}

TensorView SafetensorsFile::view(const std::string& name, const std::vector<int64_t>& shape) const {
  const std::string& type = entry(name).dtype;
  const std::optional<DType> dtype = float_type(type);
  if (!dtype) {
    fail<ModelError>(describe(name), " has the type ", type,
                     ", which is not supported; use a copy of the model in F32, F16 or BF16");
  }
  return {.dtype = *dtype,
          .data = data(name, type, shape),
          .rows = std::reduce(shape.begin(), shape.end() - 1, int64_t{1}, std::multiplies()),
          .columns = shape.back(),
          .row_stride = shape.back()};
}

const std::byte* SafetensorsFile::data(const std::string& name, std::string_view type,
                                       const std::vector<int64_t>& shape) const {
  const Entry& stored = entry(name);
  const auto disagree = [&](std::string_view what, std::string_view has, std::string_view wanted) {
    fail<ModelError>(describe(name), " has the ", what, ' ', has, ", but config.json calls for ",
                     wanted, "; use the config.json that came with these weights");
  };
  if (stored.dtype != type) disagree("type", stored.dtype, type);
  if (stored.shape != shape) disagree("shape", spell(stored.shape), spell(shape));
  size_t needed = element_size(type);
  for (const int64_t size : shape) needed *= size;  // a config's sizes are bounded
  if (stored.bytes.size() != needed) {
    fail<ModelError>(describe(name), " has ", stored.bytes.size(), " bytes, but its shape needs ",
                     needed, "; ", kCure);
  }
  return stored.bytes.data();
}

}  // namespace warpfuse
