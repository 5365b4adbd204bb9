// Mutations that keep an input's sections apart, and its JSON well formed.
#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <string_view>
#include <vector>

namespace warpfuse::fuzz {

class Mutator {
 public:
  // The seeds' keys and values are its vocabulary.
  explicit Mutator(const std::vector<std::string>& seeds);

  std::string mutate(std::string_view input, uint32_t seed);

 private:
  struct Member {
    std::string key, value;  // as JSON; a list's item has no key
  };

  size_t below(size_t count) { return random_() % count; }
  std::string mutate_json(std::string text);
  std::string new_value(std::string_view key, std::string_view old);

  std::vector<Member> vocabulary_;
  std::minstd_rand random_;
};

}  // namespace warpfuse::fuzz
