#include "text/decoder.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "core/utf8.h"
#include "text/byte_tokens.h"
#include "text/components.h"
#include "text/growth.h"

namespace warpfuse {
namespace {

void replace_all(std::string& token, std::string_view from, std::string_view to,
                 const GrowthLimit* limit = nullptr) {
  std::string replaced;
  std::string_view rest = token;
  for (size_t at = rest.find(from); at != std::string_view::npos; at = rest.find(from)) {
    replaced.append(rest.substr(0, at)).append(to);
    rest.remove_prefix(at + from.size());
    if (limit != nullptr) limit->check(replaced.size() + rest.size());
  }
  token = std::move(replaced.append(rest));
}

// A token with a character outside the alphabet, as an added one may have, stays as it is.
void undo_byte_level(std::string& token) {
  static constexpr auto kByteOfCode = [] {
    std::array<std::optional<char>, std::ranges::max(kByteLevelAlphabet) + 1> bytes;
    for (int byte = 0; byte < 256; ++byte)
      bytes[kByteLevelAlphabet[byte]] = static_cast<char>(byte);
    return bytes;
  }();
  std::string bytes;
  for (size_t offset = 0; offset < token.size(); offset += utf8::size_from_lead(token[offset])) {
    const char32_t code = utf8::code_of(utf8::character_at(token, offset));
    const auto byte = code < kByteOfCode.size() ? kByteOfCode[code] : std::nullopt;
    if (!byte) return;
    bytes += *byte;
  }
  token = std::move(bytes);
}

void undo_byte_fallback(std::string& token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return;
  uint8_t byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5]) {
    token = static_cast<char>(byte);
  }
}

}  // namespace

Decoder::Decoder(const Json& decoder, const Vocabulary& vocabulary,
                 std::span<const AddedToken> added)
    : bytes_(vocabulary.tokens()) {
  for (const std::string& token : bytes_) {
    kinds_.push_back(token.empty() ? Kind::kAbsent : Kind::kOrdinary);
  }
  for (const AddedToken& token : added) {
    bytes_.resize(std::max<size_t>(bytes_.size(), token.id + 1));
    kinds_.resize(bytes_.size(), Kind::kAbsent);
    bytes_[token.id] = token.text;
    kinds_[token.id] = token.special ? Kind::kSpecial : Kind::kOrdinary;
  }

  if (decoder) {
    apply(steps_of(decoder, "decoders"));
  } else {
    // Without a decoder, the reference puts a space between tokens.
    first_bytes_ = bytes_;
    for (std::string& token : bytes_) token.insert(0, 1, ' ');
  }
}

template <class Change>
void Decoder::change_each_token(const Change& change) {
  std::ranges::for_each(bytes_, change);
  std::ranges::for_each(first_bytes_, change);
}

// Only in this order does no step look across tokens, which is what lets text stream.
void Decoder::apply(std::span<const Json> steps) {
  const auto take = [&](std::string_view type) -> const Json* {
    if (steps.empty() || type_of(steps.front()) != type) return nullptr;
    return std::exchange(steps, steps.subspan(1)).data();
  };

  const std::span<const Json> all_steps = steps;
  size_t replacements = 0;
  while (take("Replace") != nullptr) ++replacements;
  apply_replacements(all_steps.first(replacements));
  if (const Json* step = take("Metaspace")) apply_metaspace(*step);

  bool joined = false;
  if (take("ByteLevel") != nullptr) {
    change_each_token(undo_byte_level);
    joined = true;
  } else if (take("ByteFallback") != nullptr) {
    change_each_token(undo_byte_fallback);
    joined_rules_.replace_each_byte = true;
  }
  joined |= take("Fuse") != nullptr;

  if (const Json* step = joined ? take("Strip") : nullptr) {
    if ((*step)["stop"].as<int>() != 0) refuse((*step)["stop"], "0 there");
    joined_rules_.strip_character = (*step)["content"].as<std::string>();
    joined_rules_.strip_count = (*step)["start"].as<int>();
  }
  if (!steps.empty()) {
    refuse(steps.front()["type"],
           "these decoders, in this order: Replace, Metaspace, ByteLevel or ByteFallback, Fuse, "
           "and Strip after ByteLevel or Fuse");
  }
}

void Decoder::apply_replacements(std::span<const Json> steps) {
  std::vector<std::pair<std::string, std::string>> replacements;
  for (const Json& step : steps) {
    auto from = step["pattern"]["String"].value_or<std::string>("");
    auto to = step["content"].as<std::string>();
    if (from.empty()) refuse(step["pattern"], "a String pattern there");
    replacements.emplace_back(std::move(from), std::move(to));
  }
  change_each_token([&](std::string& token) {
    const GrowthLimit limit("decoder", token.size());
    for (const auto& [from, to] : replacements) replace_all(token, from, to, &limit);
  });
}

void Decoder::apply_metaspace(const Json& step) {
  const Metaspace metaspace(step);
  if (metaspace.prepend != Metaspace::Prepend::kNever) {
    first_bytes_ = bytes_;
    for (std::string& token : first_bytes_) replace_all(token, metaspace.marker, "");
  }
  for (std::string& token : bytes_) replace_all(token, metaspace.marker, " ");
}

std::optional<std::string_view> Decoder::bytes_of(int32_t id, bool first, bool skip_special) const {
  const Kind kind = id >= 0 && std::cmp_less(id, kinds_.size()) ? kinds_[id] : Kind::kAbsent;
  if (kind == Kind::kAbsent || (kind == Kind::kSpecial && skip_special)) return std::nullopt;
  return first && !first_bytes_.empty() ? first_bytes_[id] : bytes_[id];
}

}  // namespace warpfuse
