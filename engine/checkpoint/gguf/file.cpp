#include "checkpoint/gguf/file.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "core/math.h"

namespace warpfuse::gguf {
namespace {

constexpr size_t kLongestName = 256;  // of a key or a tensor
constexpr uint32_t kMaxRank = 4;
constexpr uint64_t kMaxColumns = 1 << 23;
constexpr uint64_t kMaxRows = std::numeric_limits<int>::max();
constexpr int kDefaultAlignment = 32;

void take_magic_and_version(Cursor& cursor) {
  if (cursor.take_bytes(kMagic.size()) != kMagic) {
    fail<ModelError>(cursor.source(), " does not start as a GGUF file does", kDownloadAgain);
  }
  const auto version = cursor.take<uint32_t>();
  if (version == 2 || version == 3) return;
  if (version == 2 << 24 || version == 3 << 24) {
    fail<ModelError>(cursor.source(), " is big-endian; use a little-endian copy");
  }
  fail<ModelError>(cursor.source(), " is of GGUF version ", version, ", but only 2 and 3 are read",
                   kConvertAgain);
}

std::string_view take_name(Cursor& cursor) {
  return cursor.take_bytes(cursor.take_count(kLongestName, "bytes in a name"));
}

File::Record take_record(Cursor& cursor) {
  File::Record record{.name = take_name(cursor)};
  const auto require = [&](bool holds, uint64_t number, std::string_view things) {
    if (holds) return;
    fail<ModelError>(cursor.source(), " is damaged or too large, since the tensor ",
                     shown(record.name), " has ", number, things, kDownloadAgain);
  };
  const auto rank = cursor.take<uint32_t>();
  require(rank >= 1 && rank <= kMaxRank, rank, " dimensions");
  const auto columns = cursor.take<uint64_t>();
  require(columns >= 1 && columns <= kMaxColumns, columns, " columns");
  record.shape = {static_cast<int>(columns)};
  for (uint64_t rows = 1; record.shape.size() < rank;) {
    const auto size = cursor.take<uint64_t>();
    require(size >= 1 && size <= kMaxRows / rows, size, " entries in a dimension");
    rows *= size;
    record.shape.insert(record.shape.begin(), static_cast<int>(size));
  }
  record.type = cursor.take<uint32_t>();
  record.offset = cursor.take<uint64_t>();
  return record;
}

}  // namespace

File::File(const std::filesystem::path& path) : mapping_(path), name_(path.string()) {
  Cursor cursor(mapping_.text(), name_);
  take_magic_and_version(cursor);
  const size_t tensors = cursor.take_count(kMaxTensors, "tensors");
  const size_t keys = cursor.take_count(kMaxKeys, "keys");
  while (values_.size() < keys) {
    const std::string_view key = take_name(cursor);
    if (!values_.emplace(key, Value(key, cursor)).second) {
      fail<ModelError>(name_, " is damaged, since it has ", shown(key), " twice", kDownloadAgain);
    }
  }
  while (records_.size() < tensors) records_.push_back(take_record(cursor));
  std::ranges::sort(records_, {}, &Record::offset);

  const Value stated = (*this)["general.alignment"];
  const size_t alignment = stated.integer_or(kDefaultAlignment);
  if (!std::has_single_bit(alignment)) stated.reject("but must be a power of 2", kDownloadAgain);
  for (const Record& record : records_) {
    if (record.offset % alignment == 0) continue;
    fail<ModelError>(name_, " is damaged, since the tensor ", shown(record.name), " is not aligned",
                     kDownloadAgain);
  }
  const std::span<const std::byte> bytes = mapping_.bytes();
  data_ = bytes.subspan(std::min(round_up(cursor.position(), alignment), bytes.size()));
}

Value File::operator[](std::string_view key) const {
  const auto found = values_.find(key);
  return found == values_.end() ? Value(key, name_) : found->second;
}

}  // namespace warpfuse::gguf
