#include "cli/commands.h"

#include <utility>

#include "cli/console.h"
#include "core/error.h"
#include "runtime/options.h"

namespace warpfuse::cli {
namespace {

constexpr unsigned kFlagsOfAll = kCommonFlags | kHubFlags;

constexpr Command kCommands[] = {
    {"generate", "MODEL PROMPT", "Continue a prompt, or standard input if PROMPT is -",
     kPromptFileFlags | kGenerateFlags | kStoppingFlags | kSamplingFlags | kConstraintFlags |
         kEngineFlags,
     run_generate},
    {"tokenize", "MODEL TEXT", "Print the token ids of a text, or of standard input if TEXT is -",
     kPromptFileFlags, run_tokenize},
    {"perplexity", "MODEL FILE", "Measure how well a model predicts a text file",
     kPerplexityFlags | kEngineFlags, run_perplexity},
    {"bench", "MODEL | --shape NAME", "Time the first token and the decode steps",
     kShapeFlags | kBenchFlags | kSamplingFlags | kEngineFlags, run_bench},
    {"info", "[MODEL | --shape NAME]",
     "Describe this machine, or how a model would be loaded on it", kShapeFlags | kEngineFlags,
     run_info},
    {"check", "", "Test the GPU against the CPU, with tiny models and no download", kCheckFlags,
     run_check},
};

}  // namespace

Arguments Command::parse(std::vector<std::string> words) const {
  Arguments arguments = parse_arguments(std::move(words), flags | kFlagsOfAll);
  check_options(arguments.engine);  // before a download that would be in vain
  arguments.engine.warn = [](const std::string& text) { note("warpfuse: warning: " + text); };
  return arguments;
}

std::string Command::help(std::string_view program, unsigned hidden_flags) const {
  return concat("Usage: ", program, ' ', name, operands.empty() ? "" : " ", operands,
                " [flags]\n\n", summary, ".\n\n",
                describe_flags((flags | kFlagsOfAll) & ~hidden_flags));
}

std::span<const Command> commands() { return kCommands; }

}  // namespace warpfuse::cli
