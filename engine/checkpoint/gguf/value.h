// The values in a GGUF file's header, read in place. Every error is a ModelError.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"

namespace warpfuse::gguf {

inline constexpr size_t kMaxHeaderBytes = 100'000'000;
inline constexpr size_t kMaxListSize = 1 << 21;

inline constexpr std::string_view kDownloadAgain = "; download the file again";
inline constexpr std::string_view kConvertAgain = "; download or convert the file again";

// A name or a text from a file as a message shows it: in quotes, short, and in ASCII.
std::string shown(std::string_view text);

// Takes little-endian fields from the front of some bytes of the file `source`.
class Cursor {
 public:
  Cursor(std::string_view bytes, std::string_view source) : bytes_(bytes), source_(source) {}

  size_t position() const { return position_; }
  std::string_view since(size_t start) const { return bytes_.substr(start, position_ - start); }
  std::string_view source() const { return source_; }

  std::string_view take_bytes(uint64_t count);
  std::string_view take_string() { return take_bytes(take<uint64_t>()); }
  // Refuses more than `limit` of these `things`.
  size_t take_count(size_t limit, std::string_view things);

  template <class Number>
  Number take() {
    Number number;
    std::memcpy(&number, take_bytes(sizeof number).data(), sizeof number);
    return number;
  }

 private:
  std::string_view bytes_, source_;
  size_t position_ = 0;
};

// A number, a text, or a list of either. True and false are the numbers 1 and 0.
class Value {
 public:
  // One that is missing.
  Value(std::string_view key, std::string_view source) : key_(key), source_(source) {}
  // Takes its type and its contents.
  Value(std::string_view key, Cursor& cursor);

  explicit operator bool() const { return type_ != Type::kMissing; }
  bool is_list() const { return is_list_; }

  double number() const;  // finite
  double number_or(double fallback) const { return *this ? number() : fallback; }
  int integer() const;  // from 0
  int integer_or(int fallback) const { return *this ? integer() : fallback; }
  bool flag_or(bool fallback) const { return *this ? number() != 0 : fallback; }
  std::string_view text() const;  // UTF-8
  std::string_view text_or(std::string_view fallback) const { return *this ? text() : fallback; }

  // A single value is a list of one, and a missing one is an empty list.
  std::vector<double> numbers() const;
  std::vector<int> integers() const;
  std::vector<std::string_view> texts() const;

  // Throws the file, the key, the value, a comma and `parts`.
  template <class... Parts>
  [[noreturn]] void reject(const Parts&... parts) const {
    fail<ModelError>(describe(), ", ", parts...);
  }

 private:
  // As the format numbers them.
  enum class Type : uint8_t {
    kU8,
    kI8,
    kU16,
    kI16,
    kU32,
    kI32,
    kF32,
    kBool,
    kString,
    kList,
    kU64,
    kI64,
    kF64,
    kMissing
  };

  Type take_type(Cursor& cursor) const;
  double take_number(Cursor& cursor) const;
  std::string describe() const;
  void require(bool holds, std::string_view kind) const;

  std::string key_;
  std::string_view source_;
  Type type_ = Type::kMissing;  // of the items, in a list
  bool is_list_ = false;
  size_t count_ = 0;
  std::string_view items_;
};

}  // namespace warpfuse::gguf
