// A model's JSON files, read through a view whose errors name the file and the key.
#pragma once

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/error.h"

namespace warpfuse {

template <class T>
concept JsonScalar = std::same_as<T, bool> || std::same_as<T, int> || std::same_as<T, int64_t> ||
                     std::same_as<T, double> || std::same_as<T, std::string>;

// One place in a document, which it keeps alive. The place may hold nothing, so that
// `config["rope_scaling"]["factor"].value_or(1.0)` needs no checks. Every error is a ModelError.
class Json {
 public:
  static constexpr int kMaxDepth = 64;

  // A list or object at `parent.key` that is too large to keep, since building its tree takes far
  // longer than parsing it. Its entries go to `take`, and the document holds it empty.
  struct Table {
    std::string_view parent, key;
    // `name` is empty in a list. In an object, an entry that is not a scalar arrives discarded.
    std::function<void(std::string_view name, const nlohmann::json& entry)> take;
  };

  // The document must be an object. Both take Python's bare Infinity and NaN as numbers.
  static Json read(const std::filesystem::path& path, std::span<const Table> tables = {});
  static Json parse(std::string_view text, std::string source, std::span<const Table> tables = {});

  // False where the key is missing or null.
  explicit operator bool() const;
  // True for a null too.
  bool exists() const { return value_ != nullptr; }
  bool is_string() const;
  bool is_array() const;
  bool is_object() const;

  Json operator[](std::string_view key) const;
  // Both are empty where the key is missing or null. Members come sorted by key.
  std::vector<Json> items() const;
  std::vector<std::pair<std::string, Json>> members() const;

  // A missing value, a wrong type and an integer out of range are errors.
  template <JsonScalar T>
  T as() const;

  template <JsonScalar T>
  std::optional<T> optional() const {
    return *this ? std::optional<T>(as<T>()) : std::nullopt;
  }

  template <JsonScalar T>
  T value_or(T fallback) const {
    return *this ? as<T>() : fallback;
  }

  // The file's path, or what `parse` was given.
  const std::string& source() const;

  // Such as `config.json: "rope_scaling.type" is "dynamic"`.
  std::string describe() const;

  // Throws that description, a comma and `parts`.
  template <class... Parts>
  [[noreturn]] void reject(const Parts&... parts) const {
    fail<ModelError>(describe(), ", ", parts...);
  }

 private:
  struct Document;

  Json(std::shared_ptr<const Document> document, const nlohmann::json* value, std::string key)
      : document_(std::move(document)), value_(value), key_(std::move(key)) {}

  void require(bool holds, std::string_view kind) const;

  std::shared_ptr<const Document> document_;
  const nlohmann::json* value_;  // null where the key is missing
  std::string key_;              // from the root: "added_tokens[3].id"
};

template <>
bool Json::as<bool>() const;
template <>
int Json::as<int>() const;
template <>
int64_t Json::as<int64_t>() const;
template <>
double Json::as<double>() const;
template <>
std::string Json::as<std::string>() const;

}  // namespace warpfuse
