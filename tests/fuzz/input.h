// The form of a fuzzer's input: sections between form feeds, each of which is JSON or plain bytes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

namespace warpfuse::fuzz {

inline constexpr char kSeparator = '\f';

// Removes the first section from `input`. It is empty once none is left.
inline std::string_view take_section(std::string_view& input) {
  const std::string_view section = input.substr(0, input.find(kSeparator));
  input.remove_prefix(std::min(section.size() + 1, input.size()));
  return section;
}

// Reads bytes as decisions. Once they run out, each decision is its first option.
class Choices {
 public:
  explicit Choices(std::string_view bytes) : bytes_(bytes) {}

  int byte() { return next_ < bytes_.size() ? static_cast<uint8_t>(bytes_[next_++]) : 0; }
  // `count` is at most 256.
  int below(size_t count) { return static_cast<int>(byte() % count); }
  // True for one byte in sixteen, so that most inputs stay nearly valid.
  bool rarely() { return byte() >= 240; }
  template <class Option>
  Option one_of(std::initializer_list<Option> options) {
    return options.begin()[below(options.size())];
  }
  bool exhausted() const { return next_ == bytes_.size(); }

 private:
  std::string_view bytes_;
  size_t next_ = 0;
};

// A seed's decisions: varied by `seed`, with no separator, and with none that is `rarely`.
inline std::string common_choices(uint32_t seed, size_t count) {
  std::string bytes;
  while (bytes.size() < count) {
    seed = seed * 1664525 + 1013904223;
    bytes += static_cast<char>(16 + (seed >> 16) % 224);
  }
  return bytes;
}

}  // namespace warpfuse::fuzz
