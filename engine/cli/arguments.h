// The command line. Wrong usage is a std::invalid_argument, as it is in the engine.
#pragma once

#include <warpfuse/engine.h>

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace warpfuse::cli {

struct Arguments {
  std::vector<std::string> operands;  // what is not a flag; the model comes first
  bool help = false;
  bool json = false;
  EngineOptions engine;
  SamplingParams sampling;

  // generate and tokenize
  std::optional<std::string> prompt_file;
  std::optional<TokenIds> prompt_ids;

  // perplexity
  std::optional<std::string> against;
  std::optional<std::string> against_model;
  bool decode_path = false;
  std::optional<int> window;
  std::optional<int> windows;

  // bench
  std::optional<std::string> shape;
  std::vector<int> batches = {1};
  int prompt_tokens = 448;
  int steps = 128;
  int runs = 10;
  bool repeats_prompts = false;  // and keeps the prefix cache on
};

// Flags come in groups, and a command takes a set of groups.
enum FlagGroup : unsigned {
  kCommonFlags = 1U << 0,
  kEngineFlags = 1U << 1,
  kSamplingFlags = 1U << 2,
  kPromptFileFlags = 1U << 3,
  kGenerateFlags = 1U << 4,
  kPerplexityFlags = 1U << 5,
  kBenchFlags = 1U << 6,
};

// `words` starts with the command's name.
Arguments parse_arguments(std::span<char*> words, unsigned groups);

// A line per flag.
std::string describe_flags(unsigned groups);

// Refuses operands that are missing or left over.
void expect_operands(const Arguments& arguments, const std::vector<std::string_view>& names);

}  // namespace warpfuse::cli
