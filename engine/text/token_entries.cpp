#include "text/token_entries.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <set>
#include <utility>

namespace warpfuse {
namespace {

using Settings = std::map<std::string, Json>;

constexpr std::array kRoles = {"bos_token", "eos_token", "unk_token", "sep_token",
                               "pad_token", "cls_token", "mask_token"};

// A token is written as its text, or as an object that has it as "content".
TokenEntry entry_at(const Json& place, bool special) {
  return {(place.is_string() ? place : place["content"]).as<std::string>(), place, special};
}

// The keys of "added_tokens_decoder" are ids, which decide only the order.
std::vector<TokenEntry> decoder_entries(const Json& decoder) {
  std::multimap<int64_t, Json> by_id;
  for (const auto& [key, token] : decoder.members()) {
    int64_t id = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), id);
    if (error != std::errc()) token.reject("but its key must be an id; correct the file");
    by_id.emplace(id, token);
  }
  std::vector<TokenEntry> entries;
  for (const auto& [id, token] : by_id) entries.push_back(entry_at(token, /*special=*/false));
  return entries;
}

// Those with a role, such as "eos_token", and then the rest.
std::vector<TokenEntry> special_entries(const Settings& settings) {
  std::vector<TokenEntry> entries;
  const auto add = [&](const Json& token) {
    if (token.is_string() || (token.is_object() && token["content"])) {
      entries.push_back(entry_at(token, /*special=*/true));
    }
  };
  for (const char* role : kRoles) {
    if (settings.contains(role)) add(settings.at(role));
  }
  for (const auto& [key, value] : settings) {
    if (key.ends_with("_token")) add(value);
  }
  for (const char* key : {"extra_special_tokens", "additional_special_tokens"}) {
    if (!settings.contains(key)) continue;
    const Json& tokens = settings.at(key);
    if (tokens.is_object()) {
      for (const auto& [role, token] : tokens.members()) add(token);
    } else {
      std::ranges::for_each(tokens.items(), add);
    }
  }
  return entries;
}

// added_tokens.json maps each text to its id.
std::vector<TokenEntry> legacy_entries(const Json& ids, const std::vector<TokenEntry>& specials) {
  std::set<std::string_view> special;
  for (const TokenEntry& entry : specials) special.insert(entry.content);
  std::vector<TokenEntry> entries;
  for (const auto& [content, id] : ids.members()) {
    entries.push_back({content, id, special.contains(content)});
  }
  std::ranges::stable_sort(entries, {}, [](const auto& e) { return e.place.template as<int>(); });
  return entries;
}

}  // namespace

TokenEntries read_token_entries(const Json& added_tokens) {
  TokenEntries found;
  for (const Json& token : added_tokens.items()) {
    found.entries.push_back(entry_at(token, /*special=*/false));
  }
  return found;
}

TokenEntries read_token_entries(const Json& added_tokens, const std::filesystem::path& folder) {
  const Json config = Json::read_optional(folder / "tokenizer_config.json");
  const Json decoder = config["added_tokens_decoder"];
  const bool is_legacy = !decoder.exists();
  Settings settings;
  for (const auto& [key, value] : config.members()) settings.emplace(key, value);
  if (is_legacy) {
    const Json map = Json::read_optional(folder / "special_tokens_map.json");
    for (const auto& [key, value] : map.members()) settings.insert_or_assign(key, value);
  }

  TokenEntries found = read_token_entries(added_tokens);
  for (TokenEntry& entry : decoder_entries(decoder)) found.entries.push_back(std::move(entry));

  // Unlike the entries above, these never replace an earlier one.
  std::set<std::string> known;
  for (const TokenEntry& entry : found.entries) known.insert(entry.content);
  const auto add_new = [&](const std::vector<TokenEntry>& entries) {
    for (const TokenEntry& entry : entries) {
      if (known.insert(entry.content).second) found.entries.push_back(entry);
    }
  };
  const std::vector<TokenEntry> specials = special_entries(settings);
  if (is_legacy)
    add_new(legacy_entries(Json::read_optional(folder / "added_tokens.json"), specials));
  add_new(specials);

  if (const auto eos = settings.find("eos_token"); eos != settings.end() && eos->second) {
    found.eos_token = entry_at(eos->second, /*special=*/true).content;
  }
  return found;
}

}  // namespace warpfuse
