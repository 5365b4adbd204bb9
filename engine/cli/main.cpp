// Picks a command, and turns what it throws into a message and an exit status.
#include <algorithm>
#include <csignal>
#include <iomanip>
#include <new>
#include <stdexcept>

#include "cli/commands.h"
#include "cli/console.h"
#include "core/error.h"

namespace warpfuse::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kWrongUsage = 2;

struct Command {
  std::string_view name;
  std::string_view operands;
  std::string_view summary;
  unsigned flags;
  void (*run)(const Arguments&);
};

constexpr Command kCommands[] = {
    {"generate", "MODEL PROMPT", "Continue a prompt, or standard input if PROMPT is -",
     kPromptFileFlags | kGenerateFlags | kSamplingFlags | kEngineFlags, run_generate},
    {"tokenize", "MODEL TEXT", "Print the token ids of a text, or of standard input if TEXT is -",
     kPromptFileFlags, run_tokenize},
    {"perplexity", "MODEL FILE", "Measure how well a model predicts a text file",
     kPerplexityFlags | kEngineFlags, run_perplexity},
    {"bench", "MODEL | --shape NAME", "Time the first token and the decode steps",
     kBenchFlags | kSamplingFlags | kEngineFlags, run_bench},
    {"info", "[MODEL]", "Describe this machine, or how a model would be loaded on it", kEngineFlags,
     run_info},
};

std::string overview() {
  std::string text = "Usage: warpfuse-cli COMMAND [arguments]\n\n";
  for (const Command& command : kCommands) {
    text += concat("  ", std::left, std::setw(12), command.name, command.summary, '\n');
  }
  return text +
         "\nMODEL is a folder, or a .safetensors file with its config beside it.\n"
         "COMMAND --help lists a command's flags, and --version prints the version.\n";
}

// `words` are those after the program's name.
void run(std::span<char*> words) {
  if (words.empty()) fail<std::invalid_argument>("COMMAND is missing\n", overview());
  const std::string_view name = words.front();
  if (name == "--help" || name == "-h") return print(overview());
  if (name == "--version") return print(concat("warpfuse ", version(), '\n'));
  const Command* command = std::ranges::find(kCommands, name, &Command::name);
  if (command == std::end(kCommands)) {
    fail<std::invalid_argument>('"', name, "\" is not a command\n", overview());
  }
  const unsigned flags = command->flags | kCommonFlags;
  Arguments arguments = parse_arguments(words, flags);
  arguments.engine.warn = [](const std::string& text) { note("warpfuse: warning: " + text); };
  if (!arguments.help) return command->run(arguments);
  print(concat("Usage: warpfuse-cli ", name, ' ', command->operands, " [flags]\n\n",
               command->summary, ".\n\n", describe_flags(flags)));
}

int report(std::string_view problem, int status) {
  note(concat("warpfuse: ", problem));
  return status;
}

}  // namespace
}  // namespace warpfuse::cli

int main(int argc, char** argv) {
  using namespace warpfuse::cli;
  std::signal(SIGPIPE, SIG_IGN);
  try {
    run({argv + 1, argv + argc});
    return 0;
  } catch (const OutputClosed&) {
    return 0;
  } catch (const std::invalid_argument& error) {
    return report(error.what(), kWrongUsage);
  } catch (const std::bad_alloc&) {
    return report("out of memory; free some, or use a smaller model or input", kFailure);
  } catch (const std::exception& error) {
    return report(error.what(), kFailure);
  }
}
