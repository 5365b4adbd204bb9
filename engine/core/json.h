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
  // Each is checked before any of the tree is built.
  static constexpr size_t kMaxBytes = 100'000'000;
  static constexpr int kMaxDepth = 64;
  static constexpr int kMaxValues = 5'000'000;

  // A list or object at `parent.key` that is too large to keep, since building its tree takes far
  // longer than parsing it. Its entries go to `take`, and the document holds it empty.
  struct Table {
    std::string_view parent, key;
    // `name` is empty in a list.
    std::function<void(std::string_view name, const nlohmann::json& entry)> take;
  };

  // The document must be an object. All take Python's bare Infinity and NaN as numbers.
  static Json read(const std::filesystem::path& path, std::span<const Table> tables = {});
  static Json parse(std::string_view text, std::string source, std::span<const Table> tables = {});
  // An empty object where there is no such file.
  static Json read_optional(const std::filesystem::path& path);

  // False where the key is missing or null.
  explicit operator bool() const;
  // True for a null too.
  bool exists() const { return missing_keys_.empty(); }
  bool is_string() const;
  bool is_array() const;
  bool is_object() const;
  // Whether both hold the same value.
  bool operator==(const Json& other) const;

  Json operator[](std::string_view key) const;
  // Of a list or an object, and otherwise 0.
  size_t size() const;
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

  // Such as `config.json: "rope_scaling.type" is "dynamic"`. It searches the whole document.
  std::string describe() const;

  // Throws that description, a comma and `parts`.
  template <class... Parts>
  [[noreturn]] void reject(const Parts&... parts) const {
    fail<ModelError>(describe(), ", ", parts...);
  }

 private:
  struct Document;

  Json(std::shared_ptr<const Document> document, const nlohmann::json* value)
      : document_(std::move(document)), value_(value) {}

  void require(bool holds, std::string_view kind) const;

  std::shared_ptr<const Document> document_;
  // A place that exists holds no path, since each item of a list would have a copy of it.
  const nlohmann::json* value_;  // or, where the key is missing, the last value on the way to it
  std::string missing_keys_;     // from `value_` on: ".rope_scaling.factor"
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

// For another parser, held to the limits of Json. Throws ModelError.
std::string read_json_text(const std::filesystem::path& path);

}  // namespace warpfuse
