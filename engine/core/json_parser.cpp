#include "core/json_parser.h"

#include <algorithm>
#include <array>
#include <limits>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

namespace warpfuse {
namespace {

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

// Empty if `text` starts with none.
std::string_view float_word_at(std::string_view text) {
  if (text.front() != 'I' && text.front() != '-' && text.front() != 'N') return {};
  for (const auto& [word, number] : kFloatWords) {
    if (text.starts_with(word)) return word;
  }
  return {};
}

// Tags at most one word for each comma or bracket, so that the limit on values bounds the result.
std::string tag_float_words(std::string_view text) {
  std::string strict;
  strict.reserve(text.size());
  size_t copied = 0;
  bool value_may_start = true;
  for (size_t offset = 0; offset < text.size();) {
    const std::string_view rest = text.substr(offset);
    const char first = rest.front();
    if (const std::string_view word = value_may_start ? float_word_at(rest) : ""; !word.empty()) {
      strict.append(text.substr(copied, offset - copied));
      strict.append("{\"").append(kFloatTag).append("\":\"").append(word).append("\"}");
      copied = offset += word.size();
      value_may_start = false;
      continue;
    }
    value_may_start |= first == ',' || first == '[';
    offset += first == '"' ? quoted_size(rest) : 1;
  }
  strict.append(text.substr(copied));
  return strict;
}

// Receives the parser's events. It hands each table its entries, and keeps everything else.
// nlohmann's own filter would take quadratic time over a list of objects.
class TreeBuilder {
 public:
  using Tree = nlohmann::json;

  TreeBuilder(Tree& root, std::span<const Json::Table> tables) : root_(root), tables_(tables) {}

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*spelling*/) { return add(value); }
  bool string(const std::string& value) { return add(value); }
  bool binary(const Tree::binary_t& value) { return add(value); }
  bool start_object(size_t /*size*/) { return open(Tree::value_t::object); }
  bool start_array(size_t /*size*/) { return open(Tree::value_t::array); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool key(const std::string& name) {
    key_ = name;
    if (open_.size() == 1) parent_ = name;
    if (open_.size() < kEntryDepth) {
      table_ = open_.size() == 1 ? nullptr : find_table(name);
      entry_name_.clear();
    } else if (at_entry()) {
      entry_name_ = name;
    }
    return true;
  }

  template <class Exception>
  bool parse_error(size_t /*offset*/, const std::string& /*token*/, const Exception& error) {
    throw Exception(error);
  }

 private:
  static constexpr size_t kEntryDepth = 3;  // within the top level, the parent and the table

  const Json::Table* find_table(std::string_view name) const {
    for (const Json::Table& table : tables_) {
      if (table.parent == parent_ && table.key == name) return &table;
    }
    return nullptr;
  }

  bool at_entry() const { return table_ != nullptr && open_.size() == kEntryDepth; }

  Tree& next_place() {
    if (open_.empty()) return root_;
    if (at_entry()) return entry_;
    return open_.back()->is_array() ? open_.back()->emplace_back() : (*open_.back())[key_];
  }

  bool add(Tree value) {
    next_place() = std::move(value);
    return finish_value();
  }

  bool open(Tree::value_t kind) {
    Tree& place = next_place();
    place = Tree(kind);
    open_.push_back(&place);
    return true;
  }

  bool close() {
    open_.pop_back();
    return finish_value();
  }

  bool finish_value() {
    if (at_entry()) table_->take(entry_name_, entry_);
    return true;
  }

  Tree& root_;
  std::span<const Json::Table> tables_;
  std::vector<Tree*> open_;  // lists and objects, the innermost last
  std::string key_;          // the latest at any depth
  std::string parent_;       // the latest key of the top level
  const Json::Table* table_ = nullptr;
  std::string entry_name_;
  Tree entry_;
};

}  // namespace

std::optional<double> float_named(std::string_view word) {
  for (const auto& [name, number] : kFloatWords) {
    if (name == word) return number;
  }
  return std::nullopt;
}

JsonOutline outline_json(std::string_view text) {
  JsonOutline outline;
  int64_t depth = 0;
  bool just_opened = false;
  for (size_t offset = 0; offset < text.size();) {
    const char byte = text[offset];
    offset += byte == '"' ? quoted_size(text.substr(offset)) : 1;
    if (byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t') continue;
    const bool closes = byte == '}' || byte == ']';
    if (byte == ',' || (just_opened && !closes)) {
      ++outline.values;
      if (depth == 1) ++outline.members;
    }
    just_opened = byte == '{' || byte == '[';
    depth += int{just_opened} - int{closes};
    outline.depth = std::max(outline.depth, depth);
  }
  return outline;
}

void check_json_size(size_t bytes, std::string_view source) {
  if (bytes > Json::kMaxBytes) {
    fail<ModelError>(source, " has ", bytes, " bytes, but at most ", Json::kMaxBytes, " are read; ",
                     kJsonCure);
  }
}

void check_json_limits(std::string_view text, std::string_view source) {
  check_json_size(text.size(), source);
  const JsonOutline outline = outline_json(text);
  if (outline.depth > Json::kMaxDepth) {
    fail<ModelError>(source, " nests more than ", Json::kMaxDepth, " levels deep; ", kJsonCure);
  }
  if (outline.values > Json::kMaxValues) {
    fail<ModelError>(source, " holds ", outline.values, " values, but at most ", Json::kMaxValues,
                     " are read; ", kJsonCure);
  }
}

nlohmann::json parse_json(std::string_view text, std::string_view source,
                          std::span<const Json::Table> tables) {
  check_json_limits(text, source);
  const std::string strict = tag_float_words(text);
  try {
    nlohmann::json root;
    TreeBuilder builder(root, tables);
    nlohmann::json::sax_parse(strict, &builder);
    return root;
  } catch (const nlohmann::json::parse_error& error) {
    if (error.byte > strict.size()) {
      fail<ModelError>(source, text.empty() ? " is empty" : " is cut off", "; download it again");
    }
    const std::string_view before = std::string_view(strict).substr(0, error.byte - 1);
    fail<ModelError>(source, " is not valid JSON (line ", std::ranges::count(before, '\n') + 1,
                     "); ", kJsonCure);
  } catch (const nlohmann::json::out_of_range&) {
    fail<ModelError>(source, " holds a number too large to read; ", kJsonCure);
  }
}

}  // namespace warpfuse
