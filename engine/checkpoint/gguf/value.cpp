#include "checkpoint/gguf/value.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "core/utf8.h"

namespace warpfuse::gguf {

std::string shown(std::string_view text) {
  constexpr size_t kLongest = 80;
  std::string part(text.substr(0, kLongest));
  std::ranges::replace_if(part, [](unsigned char byte) { return byte < ' ' || byte > '~'; }, '?');
  return concat('"', part, text.size() > kLongest ? "...\"" : "\"");
}

std::string_view Cursor::take_bytes(uint64_t count) {
  if (count > bytes_.size() - position_) {
    fail<ModelError>(source_, " is cut off or damaged, since its header runs past its end",
                     kDownloadAgain);
  }
  if (position_ + count > kMaxHeaderBytes) {
    fail<ModelError>(source_, " has a header of more than ", kMaxHeaderBytes,
                     " bytes, which is the limit", kDownloadAgain);
  }
  position_ += count;
  return since(position_ - count);
}

size_t Cursor::take_count(size_t limit, std::string_view things) {
  const auto count = take<uint64_t>();
  if (count > limit) {
    fail<ModelError>(source_, " claims ", count, ' ', things, ", and the limit is ", limit,
                     kDownloadAgain);
  }
  return count;
}

Value::Value(std::string_view key, Cursor& cursor) : Value(key, cursor.source()) {
  constexpr std::array<size_t, 13> kSizes = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};  // by Type
  type_ = take_type(cursor);
  is_list_ = type_ == Type::kList;
  if (is_list_) type_ = take_type(cursor);
  count_ = is_list_ ? cursor.take_count(kMaxListSize, "entries in " + shown(key)) : 1;

  const size_t start = cursor.position();
  if (type_ == Type::kString) {
    for (size_t item = 0; item < count_; ++item) cursor.take_string();
  } else {
    cursor.take_bytes(count_ * kSizes[static_cast<size_t>(type_)]);
  }
  items_ = cursor.since(start);
}

// llama.cpp neither writes nor reads a list of lists.
Value::Type Value::take_type(Cursor& cursor) const {
  const auto id = cursor.take<uint32_t>();
  if (id >= static_cast<uint32_t>(Type::kMissing) || (is_list_ && Type(id) == Type::kList)) {
    fail<ModelError>(source_, " is damaged, since ", shown(key_), " has values of type ", id,
                     kDownloadAgain);
  }
  return Type(id);
}

double Value::take_number(Cursor& cursor) const {
  switch (type_) {
    case Type::kU8:
    case Type::kBool:
      return cursor.take<uint8_t>();
    case Type::kI8:
      return cursor.take<int8_t>();
    case Type::kU16:
      return cursor.take<uint16_t>();
    case Type::kI16:
      return cursor.take<int16_t>();
    case Type::kU32:
      return cursor.take<uint32_t>();
    case Type::kI32:
      return cursor.take<int32_t>();
    case Type::kU64:
      return static_cast<double>(cursor.take<uint64_t>());
    case Type::kI64:
      return static_cast<double>(cursor.take<int64_t>());
    case Type::kF32:
      return cursor.take<float>();
    case Type::kF64:
      return cursor.take<double>();
    case Type::kString:
    case Type::kList:
    case Type::kMissing:
      break;
  }
  return std::numeric_limits<double>::quiet_NaN();
}

std::vector<double> Value::numbers() const {
  Cursor cursor(items_, source_);
  std::vector<double> all(count_);
  for (double& each : all) {
    each = take_number(cursor);
    require(std::isfinite(each), "finite numbers");
  }
  return all;
}

std::vector<int> Value::integers() const {
  std::vector<int> all;
  all.reserve(count_);
  for (const double each : numbers()) {
    require(each >= 0 && each < 0x1p31 && each == std::trunc(each), "whole numbers below 2^31");
    all.push_back(static_cast<int>(each));
  }
  return all;
}

std::vector<std::string_view> Value::texts() const {
  require(!*this || type_ == Type::kString, "text");
  Cursor cursor(items_, source_);
  std::vector<std::string_view> all(count_);
  for (std::string_view& each : all) {
    each = cursor.take_string();
    require(utf8::valid_size(each) == each.size(), "text in UTF-8");
  }
  return all;
}

double Value::number() const {
  require(count_ == 1, "one number");
  return numbers().front();
}

int Value::integer() const {
  require(count_ == 1, "one number");
  return integers().front();
}

std::string_view Value::text() const {
  require(count_ == 1, "one text");
  return texts().front();
}

std::string Value::describe() const {
  const std::string place = concat(source_, ": ", shown(key_), " is ");
  if (!*this) return place + "missing";
  if (is_list_) return concat(place, "a list of ", count_);
  Cursor cursor(items_, source_);
  if (type_ == Type::kString) return place + shown(cursor.take_string());
  return concat(place, take_number(cursor));
}

void Value::require(bool holds, std::string_view kind) const {
  if (!holds) reject("but must hold ", kind, kConvertAgain);
}

}  // namespace warpfuse::gguf
