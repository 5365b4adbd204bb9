#include "cli/arguments.h"

#include <getopt.h>

#include <charconv>
#include <iomanip>
#include <stdexcept>
#include <type_traits>

#include "core/error.h"

namespace warpfuse::cli {
namespace {

using std::invalid_argument;

// What follows a flag.
struct Value {
  std::string_view flag;
  std::string_view text;

  [[noreturn]] void refuse(std::string_view expected) const {
    fail<invalid_argument>("--", flag, " takes ", expected, ", not \"", text, '"');
  }

  template <class Number>
  Number as() const {
    Number number{};
    const char* last = text.data() + text.size();
    const bool has_plus = text.starts_with('+') && !text.starts_with("+-");
    const auto [end, error] = std::from_chars(text.data() + (has_plus ? 1 : 0), last, number);
    if (error == std::errc::result_out_of_range) refuse("a number within range");
    if (error == std::errc() && end == last) return number;
    if (std::is_floating_point_v<Number>) refuse("a number such as 0.8");
    refuse(std::is_signed_v<Number> ? "a whole number" : "a whole number, 0 or more");
  }

  int at_least(int least) const {
    const int number = as<int>();
    if (number < least) refuse(concat(least, " or more"));
    return number;
  }

  // Spaces separate too, since that is how ids are printed.
  std::vector<int> list(int least) const {
    std::vector<int> numbers;
    for (size_t start = 0; start <= text.size();) {
      const size_t end = std::min(text.find_first_of(", ", start), text.size());
      numbers.push_back(Value{flag, text.substr(start, end - start)}.at_least(least));
      start = std::max(end + 1, std::min(text.find_first_not_of(' ', end + 1), text.size()));
    }
    return numbers;
  }
};

void add_bias(Arguments& arguments, Value value) {
  const size_t equals = value.text.find('=');
  if (equals == std::string_view::npos) value.refuse("ID=BIAS");
  const auto token = Value{value.flag, value.text.substr(0, equals)}.as<int32_t>();
  arguments.sampling.logit_bias[token] =
      Value{value.flag, value.text.substr(equals + 1)}.as<float>();
}

void set_path(Arguments& arguments, Value value) {
  if (value.text != "prefill" && value.text != "decode") value.refuse("prefill or decode");
  arguments.decode_path = value.text == "decode";
}

struct Flag {
  FlagGroup group;
  const char* name;
  std::string_view value_name;  // empty for a flag that takes no value
  std::string_view help;
  void (*apply)(Arguments&, Value);
};

// python/warpfuse/cli.py reads these from the help, to find MODEL among them.
// clang-format off
const Flag kFlags[] = {
  {kPromptFileFlags, "prompt-file", "FILE", "read the text from a file",
   [](auto& a, Value v) { a.prompt_file = v.text; }},

  {kGenerateFlags, "prompt-ids", "ID,ID", "give the prompt as token ids",
   [](auto& a, Value v) { a.prompt_ids = v.list(0); }},
  {kGenerateFlags, "max-tokens", "N", "the most tokens to generate (256)",
   [](auto& a, Value v) { a.sampling.max_tokens = v.as<int>(); }},
  {kGenerateFlags, "stop", "TEXT", "end before this text; may be repeated",
   [](auto& a, Value v) { a.sampling.stop.emplace_back(v.text); }},
  {kGenerateFlags, "ignore-eos", "", "carry on past the end-of-sequence token",
   [](auto& a, Value) { a.sampling.ignore_eos = true; }},

  {kPerplexityFlags, "against", "PRECISION", "add KL divergence from it, and top-1 agreement",
   [](auto& a, Value v) { a.against = v.text; }},
  {kPerplexityFlags, "against-model", "FOLDER", "compare with this model (in fp32, or as --against says)",
   [](auto& a, Value v) { a.against_model = v.text; }},
  {kPerplexityFlags, "path", "prefill|decode", "the kernels to measure (prefill)", set_path},
  {kPerplexityFlags, "window", "N", "tokens in a window (1024, or the context if shorter)",
   [](auto& a, Value v) { a.window = v.at_least(2); }},
  {kPerplexityFlags, "windows", "N", "measure only the first N windows",
   [](auto& a, Value v) { a.windows = v.at_least(1); }},

  {kBenchFlags, "shape", "NAME", "random weights at a shape that `info` lists, in place of MODEL",
   [](auto& a, Value v) { a.shape = v.text; }},
  {kBenchFlags, "batch", "N,N", "batch sizes to time (1)",
   [](auto& a, Value v) { a.batches = v.list(1); }},
  {kBenchFlags, "prompt", "N", "tokens in each prompt (448)",
   [](auto& a, Value v) { a.prompt_tokens = v.at_least(1); }},
  {kBenchFlags, "steps", "N", "decode steps in a run (128)",
   [](auto& a, Value v) { a.steps = v.at_least(1); }},
  {kBenchFlags, "runs", "N", "timed runs, after one to warm up (10)",
   [](auto& a, Value v) { a.runs = v.at_least(1); }},

  {kSamplingFlags, "temperature", "T", "0 is greedy",
   [](auto& a, Value v) { a.sampling.temperature = v.as<float>(); }},
  {kSamplingFlags, "top-k", "K", "keep the K likeliest tokens; 0 keeps all",
   [](auto& a, Value v) { a.sampling.top_k = v.as<int>(); }},
  {kSamplingFlags, "top-p", "P", "keep the likeliest tokens that hold P of the probability",
   [](auto& a, Value v) { a.sampling.top_p = v.as<float>(); }},
  {kSamplingFlags, "min-p", "P", "keep tokens at least P times as likely as the best",
   [](auto& a, Value v) { a.sampling.min_p = v.as<float>(); }},
  {kSamplingFlags, "repetition-penalty", "X", "on tokens in the prompt or the output; 1 is off",
   [](auto& a, Value v) { a.sampling.repetition_penalty = v.as<float>(); }},
  {kSamplingFlags, "presence-penalty", "X", "subtracted from tokens already generated",
   [](auto& a, Value v) { a.sampling.presence_penalty = v.as<float>(); }},
  {kSamplingFlags, "frequency-penalty", "X", "subtracted for each time a token was generated",
   [](auto& a, Value v) { a.sampling.frequency_penalty = v.as<float>(); }},
  {kSamplingFlags, "logit-bias", "ID=BIAS", "add to a logit, -inf to ban; may be repeated", add_bias},
  {kSamplingFlags, "seed", "N", "make the draws repeatable",
   [](auto& a, Value v) { a.sampling.seed = v.as<uint64_t>(); }},
  {kSamplingFlags, "logprobs", "K", "log-probabilities with K alternatives, for --json",
   [](auto& a, Value v) { a.sampling.logprobs = v.as<int>(); }},

  {kEngineFlags, "device", "DEVICE", "auto, cpu, cuda or cuda:N",
   [](auto& a, Value v) { a.engine.device = v.text; }},
  {kEngineFlags, "precision", "PRECISION", "of the weights: auto, fp32, fp16, bf16, int8, fp8 or int4",
   [](auto& a, Value v) { a.engine.precision = v.text; }},
  {kEngineFlags, "dtype", "DTYPE", "of the activations, which unquantised weights share",
   [](auto& a, Value v) { a.engine.dtype = v.text; }},
  {kEngineFlags, "group-size", "N", "quantised weights per scale: 32, 64 or 128",
   [](auto& a, Value v) { a.engine.group_size = v.as<int>(); }},
  {kEngineFlags, "prefill", "MODE", "auto, exact, or fp8 or int8 to quantise a prompt's activations",
   [](auto& a, Value v) { a.engine.prefill = v.text; }},
  {kEngineFlags, "kv-cache-dtype", "DTYPE", "auto, which follows the activations, or fp8",
   [](auto& a, Value v) { a.engine.kv_cache_dtype = v.text; }},
  {kEngineFlags, "max-context", "N", "prompt plus output tokens of one request",
   [](auto& a, Value v) { a.engine.max_context = v.as<int>(); }},
  {kEngineFlags, "max-batch", "N", "requests decoded together (32)",
   [](auto& a, Value v) { a.engine.max_batch = v.as<int>(); }},
  {kEngineFlags, "kv-cache-tokens", "N", "size of the KV cache",
   [](auto& a, Value v) { a.engine.kv_cache_tokens = v.as<int64_t>(); }},
  {kEngineFlags, "prefix-cache", "", "reuse the pages of earlier prompts; bench then repeats its prompts",
   [](auto& a, Value) { a.engine.prefix_cache = a.repeats_prompts = true; }},
  {kEngineFlags, "no-prefix-cache", "", "compute every prompt in full",
   [](auto& a, Value) { a.engine.prefix_cache = a.repeats_prompts = false; }},
  {kEngineFlags, "speculate", "N", "the most tokens to draft in a step, by lookup in the context (0)",
   [](auto& a, Value v) { a.engine.speculate = v.as<int>(); }},
  {kEngineFlags, "threads", "N", "for the CPU (the cores that this process may use)",
   [](auto& a, Value v) { a.engine.threads = v.as<int>(); }},

  {kCommonFlags, "json", "", "print one JSON object", [](auto& a, Value) { a.json = true; }},
  {kCommonFlags, "help", "", "print this help", [](auto& a, Value) { a.help = true; }},
};
// clang-format on

// What getopt_long returns: the first two because its option string starts with "-:".
constexpr int kOperand = 1;
constexpr int kMissingValue = ':';
constexpr int kFirstFlag = 256;

std::vector<option> getopt_table(unsigned groups) {
  std::vector<option> table;
  for (const Flag& flag : kFlags) {
    if ((flag.group & groups) == 0) continue;
    table.push_back({flag.name, flag.value_name.empty() ? no_argument : required_argument, nullptr,
                     kFirstFlag + static_cast<int>(&flag - kFlags)});
  }
  table.emplace_back();
  return table;
}

// `word` is the flag as it was typed, and `code` what getopt_long made of it.
void apply_flag(Arguments& arguments, std::string_view command, std::string_view word, int code) {
  const std::string_view name = word.substr(0, word.find('='));
  const int index = (code >= kFirstFlag ? code : optopt) - kFirstFlag;
  // Abbreviations are refused, since a new flag could make one that is in use ambiguous.
  if (index < 0 || name.substr(2) != kFlags[index].name) {
    fail<invalid_argument>(command, " has no flag ", name, "; see --help, or put -- before text ",
                           "that starts with a hyphen");
  }
  if (code == kMissingValue) fail<invalid_argument>(name, " needs a value");
  if (code < kFirstFlag) fail<invalid_argument>(name, " takes no value");
  kFlags[index].apply(arguments, {kFlags[index].name, optarg != nullptr ? optarg : ""});
}

}  // namespace

Arguments parse_arguments(std::span<char*> words, unsigned groups) {
  const std::vector<option> table = getopt_table(groups);
  const auto count = static_cast<int>(words.size());
  Arguments arguments;
  while (optind < count) {
    const std::string_view word = words[optind];
    const int code = getopt_long(count, words.data(), "-:", table.data(), nullptr);
    if (code == -1) break;
    if (code == kOperand) {
      arguments.operands.emplace_back(word);
    } else if (word == "-h") {
      arguments.help = true;
    } else {
      apply_flag(arguments, words.front(), word, code);
    }
  }
  arguments.operands.insert(arguments.operands.end(), words.begin() + optind, words.end());
  return arguments;
}

std::string describe_flags(unsigned groups) {
  std::string text;
  for (const Flag& flag : kFlags) {
    if ((flag.group & groups) == 0) continue;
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
