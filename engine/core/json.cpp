#include "core/json.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <system_error>

#include "core/json_parser.h"
#include "core/mapped_file.h"
#include "core/text_file.h"

namespace warpfuse {

struct Json::Document {
  std::string source;
  nlohmann::json root;
};

namespace {

// The way from `tree` down to `place`, such as ".added_tokens[3].id".
std::optional<std::string> path_to(const nlohmann::json* place, const nlohmann::json& tree) {
  if (&tree == place) return "";
  if (!tree.is_structured()) return std::nullopt;
  size_t index = 0;
  for (auto child = tree.begin(); child != tree.end(); ++child, ++index) {
    if (const std::optional<std::string> rest = path_to(place, *child)) {
      return tree.is_array() ? concat('[', index, ']', *rest) : concat('.', child.key(), *rest);
    }
  }
  return std::nullopt;
}

std::string read_within_size(const std::filesystem::path& path) {
  std::error_code unreadable;  // which reading it explains
  const size_t bytes = std::filesystem::file_size(path, unreadable);
  if (!unreadable) check_json_size(bytes, path.string());
  return read_model_text(path);
}

}  // namespace

std::string read_json_text(const std::filesystem::path& path) {
  std::string text = read_within_size(path);
  check_json_limits(text, path.string());
  return text;
}

Json Json::read(const std::filesystem::path& path, std::span<const Table> tables) {
  return parse(read_within_size(path), path.string(), tables);
}

Json Json::read_optional(const std::filesystem::path& path) {
  return is_present(path) ? read(path) : parse("{}", path.string());
}

Json Json::parse(std::string_view text, std::string source, std::span<const Table> tables) {
  auto document = std::make_shared<Document>();
  document->root = parse_json(text, source, tables);
  document->source = std::move(source);
  Json root(document, &document->root);
  root.require(root.is_object(), "an object");
  return root;
}

Json::operator bool() const { return exists() && !value_->is_null(); }
bool Json::is_string() const { return exists() && value_->is_string(); }
bool Json::is_array() const { return exists() && value_->is_array(); }
bool Json::is_object() const { return exists() && value_->is_object(); }

bool Json::operator==(const Json& other) const {
  return exists() && other.exists() && *value_ == *other.value_;
}

Json Json::operator[](std::string_view key) const {
  if (*this) {
    require(is_object(), "an object");
    if (const auto found = value_->find(key); found != value_->end()) return {document_, &*found};
  }
  Json missing = *this;
  missing.missing_keys_.append(".").append(key);
  return missing;
}

size_t Json::size() const { return is_array() || is_object() ? value_->size() : 0; }

std::vector<Json> Json::items() const {
  std::vector<Json> items;
  if (!*this) return items;
  require(is_array(), "a list");
  items.reserve(size());
  for (const nlohmann::json& item : *value_) items.push_back({document_, &item});
  return items;
}

std::vector<std::pair<std::string, Json>> Json::members() const {
  std::vector<std::pair<std::string, Json>> members;
  if (!*this) return members;
  require(is_object(), "an object");
  members.reserve(size());
  for (auto member = value_->begin(); member != value_->end(); ++member) {
    members.emplace_back(member.key(), Json(document_, &*member));
  }
  return members;
}

template <>
bool Json::as<bool>() const {
  require(exists() && value_->is_boolean(), "true or false");
  return value_->get<bool>();
}

template <>
double Json::as<double>() const {
  if (is_object() && (*this)[kFloatTag].is_string()) {
    if (const auto number = float_named((*this)[kFloatTag].as<std::string>())) return *number;
  }
  require(exists() && value_->is_number(), "a number");
  return value_->get<double>();
}

// Some writers spell a whole number as 4096.0. Every integer up to 2^53 is exact as a double.
template <>
int64_t Json::as<int64_t>() const {
  require(exists() && value_->is_number(), "a whole number");
  const auto number = value_->get<double>();
  require(number == std::trunc(number), "a whole number");
  require(std::abs(number) < 0x1p53, "below 2^53");
  return static_cast<int64_t>(number);
}

template <>
int Json::as<int>() const {
  const auto number = as<int64_t>();
  require(std::in_range<int>(number), "below 2^31");
  return static_cast<int>(number);
}

template <>
std::string Json::as<std::string>() const {
  require(is_string(), "a string");
  return value_->get<std::string>();
}

const std::string& Json::source() const { return document_->source; }

std::string Json::describe() const {
  constexpr size_t kLongestValue = 80;
  std::string value = exists() ? value_->dump(-1, ' ', /*ensure_ascii=*/true) : "missing";
  if (value.size() > kLongestValue) value = value.substr(0, kLongestValue) + "...";
  const std::string path = path_to(value_, document_->root).value_or("") + missing_keys_;
  const std::string place = path.empty() ? "the top level" : '"' + path.substr(1) + '"';
  return concat(source(), ": ", place, " is ", value);
}

void Json::require(bool holds, std::string_view kind) const {
  if (!holds) reject("but must be ", kind, "; ", kJsonCure);
}

}  // namespace warpfuse
