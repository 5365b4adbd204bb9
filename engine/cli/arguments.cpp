#include "cli/arguments.h"

#include <getopt.h>

#include <algorithm>
#include <iomanip>
#include <stdexcept>

#include "cli/flag_value.h"
#include "core/error.h"

namespace warpfuse::cli {
namespace {

using std::invalid_argument;

void set_path(Arguments& arguments, FlagValue value) {
  if (value.text != "prefill" && value.text != "decode") value.refuse("prefill or decode");
  arguments.decode_path = value.text == "decode";
}

struct Flag {
  FlagGroup group;
  std::string name;
  std::string_view value_name;  // empty for a flag that takes no value
  std::string help;
  std::function<void(Arguments&, FlagValue)> apply;
};

// The flags of single commands.
// clang-format off
std::vector<Flag> command_flags() { return {
  {kPromptFileFlags, "prompt-file", "FILE", "read the text from a file",
   [](auto& a, FlagValue v) { a.prompt_file = v.text; }},

  {kGenerateFlags, "prompt-ids", "ID,ID", "give the prompt as token ids",
   [](auto& a, FlagValue v) { a.prompt_ids = v.list(0); }},

  {kPerplexityFlags, "against", "PRECISION", "add KL divergence from it, and top-1 agreement",
   [](auto& a, FlagValue v) { a.against = v.text; }},
  {kPerplexityFlags, "against-model", "FOLDER", "compare with this model (in fp32, or as --against says)",
   [](auto& a, FlagValue v) { a.against_model = v.text; }},
  {kPerplexityFlags, "path", "prefill|decode", "the kernels to measure (prefill)", set_path},
  {kPerplexityFlags, "window", "N", "tokens in a window (1024, or the context if shorter)",
   [](auto& a, FlagValue v) { a.window = v.at_least(2); }},
  {kPerplexityFlags, "windows", "N", "measure only the first N windows",
   [](auto& a, FlagValue v) { a.windows = v.at_least(1); }},

  {kCheckFlags, "device", "DEVICE", "cuda, cuda:N, or cpu for its 16-bit and integer kernels (cuda)",
   [](auto& a, FlagValue v) { a.engine.device = v.text; }},

  {kShapeFlags, "shape", "NAME", "random weights at a shape that `info` lists, in place of MODEL",
   [](auto& a, FlagValue v) { a.shape = v.text; }},
  {kBenchFlags, "batch", "N,N", "batch sizes to time (1)",
   [](auto& a, FlagValue v) { a.batches = v.list(1); }},
  {kBenchFlags, "prompt", "N", "tokens in each prompt (448)",
   [](auto& a, FlagValue v) { a.prompt_tokens = v.at_least(1); }},
  {kBenchFlags, "steps", "N", "decode steps in a run (128)",
   [](auto& a, FlagValue v) { a.steps = v.at_least(1); }},
  {kBenchFlags, "runs", "N", "timed runs, after one to warm up (10)",
   [](auto& a, FlagValue v) { a.runs = v.at_least(1); }},
};}
// clang-format on

template <class Owner>
void add_options(std::vector<Flag>& flags, FlagGroup group, OptionTable<Owner> table,
                 Owner Arguments::* owner) {
  for (const Option<Owner>& option : table) {
    std::string name = option.name;
    std::ranges::replace(name, '_', '-');
    const auto apply = [&option, owner](Arguments& arguments, FlagValue value) {
      const auto store = [&](auto field) {
        if (!option.unset_is_auto || value.text != "auto")
          return value.store(arguments.*owner.*field);
        arguments.*owner.*field = {};
      };
      std::visit(store, option.field);
    };
    flags.push_back({group, name, option.value_name, option.help(), apply});
    if (option.is_on_by_default())
      flags.push_back({group, "no-" + name, "", "turn that off", apply});
  }
}

std::vector<Flag> flags_in(unsigned groups) {
  std::vector<Flag> flags = command_flags();
  add_options(flags, kGenerateFlags, result_options(), &Arguments::sampling);
  add_options(flags, kStoppingFlags, stopping_options(), &Arguments::sampling);
  add_options(flags, kSamplingFlags, sampling_options(), &Arguments::sampling);
  add_options(flags, kConstraintFlags, constraint_options(), &Arguments::python);
  add_options(flags, kEngineFlags, engine_options(), &Arguments::engine);
  add_options(flags, kHubFlags, hub_options(), &Arguments::python);
  flags.push_back({kCommonFlags, "json", "", "print one JSON object",
                   [](auto& a, FlagValue) { a.json = true; }});
  flags.push_back(
      {kCommonFlags, "help", "", "print this help", [](auto& a, FlagValue) { a.help = true; }});
  std::erase_if(flags, [&](const Flag& flag) { return (flag.group & groups) == 0; });
  return flags;
}

// What getopt_long returns: the first two because its option string starts with "-:".
constexpr int kOperand = 1;
constexpr int kMissingValue = ':';
constexpr int kFirstFlag = 256;

std::vector<option> getopt_table(const std::vector<Flag>& flags) {
  std::vector<option> table;
  table.reserve(flags.size() + 1);
  for (const Flag& flag : flags) {
    table.push_back({flag.name.c_str(), flag.value_name.empty() ? no_argument : required_argument,
                     nullptr, kFirstFlag + static_cast<int>(table.size())});
  }
  table.emplace_back();
  return table;
}

// `word` is the flag as it was typed, and `code` what getopt_long made of it.
const Flag& find_flag(const std::vector<Flag>& flags, std::string_view command,
                      std::string_view word, int code) {
  const std::string_view name = word.substr(0, word.find('='));
  const int index = (code >= kFirstFlag ? code : optopt) - kFirstFlag;
  // Abbreviations are refused, since a new flag could make one that is in use ambiguous.
  if (index < 0 || name.substr(2) != flags[index].name) {
    fail<invalid_argument>(command, " has no flag ", name, "; see --help, or put -- before text ",
                           "that starts with a hyphen");
  }
  if (code == kMissingValue) fail<invalid_argument>(name, " needs a value");
  if (code < kFirstFlag) fail<invalid_argument>(name, " takes no value");
  return flags[index];
}

}  // namespace

// clang-format off
OptionTable<PythonOptions> constraint_options() {
  using P = PythonOptions;
  static constexpr Option<P> kTable[] = {
    {"regex", &P::regex, "PATTERN", "that the whole output must match"},
    {"json_schema", &P::json_schema, "FILE", "that the output must obey"},
  };
  return kTable;
}

OptionTable<PythonOptions> hub_options() {
  using P = PythonOptions;
  static constexpr Option<P> kTable[] = {
    {"revision", &P::revision, "NAME", "a branch, tag or commit of a Hugging Face id"},
    {"local_files_only", &P::local_files_only, "", "take an id from the cache, without asking the hub"},
  };
  return kTable;
}
// clang-format on

Arguments parse_arguments(std::vector<std::string> words, unsigned groups) {
  const std::vector<Flag> flags = flags_in(groups);
  const std::vector<option> table = getopt_table(flags);
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  const auto count = static_cast<int>(words.size());

  Arguments arguments;
  optind = 0;  // makes getopt_long start afresh
  for (int next = 1;; next = optind) {
    const int code = getopt_long(count, pointers.data(), "-:", table.data(), nullptr);
    if (code == -1) break;
    const std::string& word = words[next];
    if (code == kOperand) {
      arguments.operands.push_back(word);
    } else if (word == "-h") {
      arguments.help = true;
    } else {
      const Flag& flag = find_flag(flags, words.front(), word, code);
      flag.apply(arguments, {flag.name, optarg != nullptr ? optarg : ""});
      arguments.given.push_back({flag.name, flag.group});
    }
  }
  arguments.operands.insert(arguments.operands.end(), words.begin() + optind, words.end());
  if (arguments.shape && !arguments.operands.empty())
    fail<invalid_argument>("MODEL and --shape both choose the weights; give one");
  return arguments;
}

std::string describe_flags(unsigned groups) {
  std::string text;
  for (const Flag& flag : flags_in(groups)) {
    text += concat("  --", std::left, std::setw(24), concat(flag.name, ' ', flag.value_name),
                   flag.help, '\n');
  }
  return text;
}

void expect_operands(const Arguments& arguments, const std::vector<std::string_view>& names) {
  const size_t given = arguments.operands.size();
  if (given < names.size()) fail<invalid_argument>(names[given], " is missing; see --help");
  if (given > names.size()) {
    fail<invalid_argument>("the argument \"", arguments.operands[names.size()], "\" is one too ",
                           "many; put quotes around text with spaces, or see --help");
  }
}

}  // namespace warpfuse::cli
