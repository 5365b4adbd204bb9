#include "core/json.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "core/mapped_file.h"
#include "core/text_file.h"

namespace warpfuse {

struct Json::Document {
  std::string source;
  nlohmann::json root;
};

namespace {

constexpr std::string_view kCure = "correct the file, or download it again";

// transformers 4 writes these as bare words, and transformers 5 as {"__float__": "Infinity"}.
constexpr std::string_view kFloatTag = "__float__";
constexpr std::array<std::pair<std::string_view, double>, 3> kFloatWords = {{
    {"Infinity", std::numeric_limits<double>::infinity()},
    {"-Infinity", -std::numeric_limits<double>::infinity()},
    {"NaN", std::numeric_limits<double>::quiet_NaN()},
}};

// Bytes in the string that starts `text`, with its quotes; all of them if it never ends.
size_t quoted_size(std::string_view text) {
  size_t end = 1;
  while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
  return std::min(end + 1, text.size());
}

// Tags bare float words, and bounds the nesting so that nothing later can overflow the stack.
std::string to_strict_json(std::string_view text, std::string_view source) {
  std::string strict;
  strict.reserve(text.size());
  int64_t depth = 0;
  while (!text.empty()) {
    const auto* const word = std::ranges::find_if(
        kFloatWords, [&](const auto& entry) { return text.starts_with(entry.first); });
    if (word != kFloatWords.end()) {
      strict += concat("{\"", kFloatTag, "\":\"", word->first, "\"}");
      text.remove_prefix(word->first.size());
      continue;
    }
    const char first = text.front();
    if (first == '}' || first == ']') --depth;
    if ((first == '{' || first == '[') && ++depth > Json::kMaxDepth) {
      fail<ModelError>(source, " nests more than ", Json::kMaxDepth, " levels deep; ", kCure);
    }
    const size_t size = first == '"' ? quoted_size(text) : 1;
    strict += text.substr(0, size);
    text.remove_prefix(size);
  }
  return strict;
}

// A parser callback that hands each table its entries, and keeps everything else.
class TableFilter {
 public:
  explicit TableFilter(std::span<const Json::Table> tables) : tables_(tables) {}

  bool operator()(int depth, nlohmann::json::parse_event_t event, const nlohmann::json& parsed) {
    using enum nlohmann::json::parse_event_t;
    if (event == key && depth == 1) {
      parent_ = parsed.get<std::string>();
      table_ = nullptr;
    } else if (event == key && depth == 2) {
      enter(parsed.get_ref<const std::string&>());
    }
    if (table_ == nullptr || depth != 3) return true;

    if (event == key) {
      name_ = parsed.get_ref<const std::string&>();
    } else if ((event == array_start || event == object_start) && !name_) {
      return true;  // a list's entry is taken whole, at its end
    } else {
      table_->take(name_.value_or(""), parsed);
    }
    return false;
  }

 private:
  void enter(std::string_view key) {
    name_.reset();
    table_ = nullptr;
    for (const Json::Table& table : tables_) {
      if (table.parent == parent_ && table.key == key) table_ = &table;
    }
  }

  std::span<const Json::Table> tables_;
  std::string parent_;
  const Json::Table* table_ = nullptr;
  std::optional<std::string> name_;  // unset in a list
};

nlohmann::json parse_strict(const std::string& text, std::string_view source,
                            std::span<const Json::Table> tables) {
  try {
    return tables.empty() ? nlohmann::json::parse(text)
                          : nlohmann::json::parse(text, TableFilter(tables));
  } catch (const nlohmann::json::parse_error& error) {
    if (error.byte > text.size()) {
      fail<ModelError>(source, text.empty() ? " is empty" : " is cut off", "; download it again");
    }
    const std::string_view before = std::string_view(text).substr(0, error.byte - 1);
    fail<ModelError>(source, " is not valid JSON (line ", std::ranges::count(before, '\n') + 1,
                     "); ", kCure);
  } catch (const nlohmann::json::out_of_range&) {
    fail<ModelError>(source, " holds a number too large to read; ", kCure);
  }
}

}  // namespace

Json Json::read(const std::filesystem::path& path, std::span<const Table> tables) {
  const MappedFile file(path);
  std::string text;
  try {
    text = decode_text(file.text(), path.string());
  } catch (const Error& error) {
    fail<ModelError>(error.what(), ", or download it again");
  }
  return parse(text, path.string(), tables);
}

Json Json::parse(std::string_view text, std::string source, std::span<const Table> tables) {
  auto document = std::make_shared<Document>();
  document->root = parse_strict(to_strict_json(text, source), source, tables);
  document->source = std::move(source);
  Json root(document, &document->root, "");
  root.require(root.is_object(), "an object");
  return root;
}

Json::operator bool() const { return exists() && !value_->is_null(); }
bool Json::is_string() const { return exists() && value_->is_string(); }
bool Json::is_array() const { return exists() && value_->is_array(); }
bool Json::is_object() const { return exists() && value_->is_object(); }

Json Json::operator[](std::string_view key) const {
  const nlohmann::json* member = nullptr;
  if (*this) {
    require(is_object(), "an object");
    if (const auto found = value_->find(key); found != value_->end()) member = &*found;
  }
  return {document_, member, (key_.empty() ? key_ : key_ + '.') + std::string(key)};
}

std::vector<Json> Json::items() const {
  std::vector<Json> items;
  if (!*this) return items;
  require(is_array(), "a list");
  for (const nlohmann::json& item : *value_) {
    items.push_back({document_, &item, key_ + '[' + std::to_string(items.size()) + ']'});
  }
  return items;
}

std::vector<std::pair<std::string, Json>> Json::members() const {
  std::vector<std::pair<std::string, Json>> members;
  if (!*this) return members;
  require(is_object(), "an object");
  for (const auto& member : value_->items()) {
    members.emplace_back(member.key(), (*this)[member.key()]);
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
    const auto tagged = (*this)[kFloatTag].as<std::string>();
    for (const auto& [word, number] : kFloatWords) {
      if (word == tagged) return number;
    }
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
  return concat(source(), ": ", key_.empty() ? "the top level" : '"' + key_ + '"', " is ", value);
}

void Json::require(bool holds, std::string_view kind) const {
  if (!holds) reject("but must be ", kind, "; ", kCure);
}

}  // namespace warpfuse
