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

std::string overview() {
  std::string text = "Usage: warpfuse-cli COMMAND [arguments]\n\n";
  for (const Command& command : commands()) {
    text += concat("  ", std::left, std::setw(12), command.name, command.summary, '\n');
  }
  return text +
         "\nMODEL is a folder, a GGUF file, or a .safetensors file with its config beside it.\n"
         "COMMAND --help lists a command's flags, and --version prints the version.\n";
}

void refuse_python_flags(const Arguments& arguments) {
  for (const auto& [name, group] : arguments.given) {
    if ((group & kPythonFlags) == 0) continue;
    fail<std::invalid_argument>("--", name, " needs Python; give it to the `warpfuse` command, ",
                                "which pip installs");
  }
}

// `words` are those after the program's name.
void run(const std::vector<std::string>& words) {
  if (words.empty()) fail<std::invalid_argument>("COMMAND is missing\n", overview());
  const std::string_view name = words.front();
  if (name == "--help" || name == "-h") return print(overview());
  if (name == "--version") return print(concat("warpfuse ", version(), '\n'));
  const auto command = std::ranges::find(commands(), name, &Command::name);
  if (command == commands().end()) {
    fail<std::invalid_argument>('"', name, "\" is not a command\n", overview());
  }
  const Arguments arguments = command->parse(words);
  if (arguments.help) return print(command->help("warpfuse-cli", kPythonFlags));
  refuse_python_flags(arguments);
  command->run(arguments);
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
