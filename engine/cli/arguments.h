// The command line. Wrong usage is a std::invalid_argument, as it is in the engine.
#pragma once

#include <warpfuse/engine.h>

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/option_table.h"

namespace warpfuse::cli {

// Flags come in groups, and a command takes a set of groups.
enum FlagGroup : unsigned {
  kCommonFlags = 1U << 0,
  kEngineFlags = 1U << 1,
  kSamplingFlags = 1U << 2,
  kStoppingFlags = 1U << 3,
  kPromptFileFlags = 1U << 4,
  kGenerateFlags = 1U << 5,
  kPerplexityFlags = 1U << 6,
  kBenchFlags = 1U << 7,
  kConstraintFlags = 1U << 8,
  kHubFlags = 1U << 9,
  kCheckFlags = 1U << 10,
  kShapeFlags = 1U << 11,
};

// These need llguidance and huggingface_hub, so the `warpfuse` command alone acts on them.
inline constexpr unsigned kPythonFlags = kConstraintFlags | kHubFlags;

struct PythonOptions {
  std::optional<std::string> regex;
  std::optional<std::string> json_schema;  // a file
  std::optional<std::string> revision;
  bool local_files_only = false;
};

OptionTable<PythonOptions> constraint_options();
OptionTable<PythonOptions> hub_options();

struct GivenFlag {
  std::string name;
  FlagGroup group;
};

struct Arguments {
  std::vector<std::string> operands;  // what is not a flag; the model comes first
  std::vector<GivenFlag> given;
  bool help = false;
  bool json = false;
  EngineOptions engine;
  SamplingParams sampling;
  PythonOptions python;

  // generate and tokenize
  std::optional<std::string> prompt_file;
  std::optional<TokenIds> prompt_ids;
  std::function<TokenMask(const Deployment&)> make_mask;  // from the constraint flags

  // perplexity
  std::optional<std::string> against;
  std::optional<std::string> against_model;
  std::optional<std::string> against_adapter;  // where Python has found that to be one
  bool decode_path = false;
  std::optional<int> window;
  std::optional<int> windows;

  // bench
  std::optional<std::string> shape;
  std::vector<int> batches = {1};
  int prompt_tokens = 448;
  int steps = 128;
  int runs = 10;
};

// `words` starts with the command's name.
Arguments parse_arguments(std::vector<std::string> words, unsigned groups);

// A line per flag.
std::string describe_flags(unsigned groups);

// Refuses operands that are missing or left over.
void expect_operands(const Arguments& arguments, const std::vector<std::string_view>& names);

}  // namespace warpfuse::cli
