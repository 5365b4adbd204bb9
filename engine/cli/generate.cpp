// The commands that take a text: generate and tokenize.
#include <filesystem>
#include <stdexcept>

#include "checkpoint/adapter/adapter.h"
#include "checkpoint/checkpoint.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/json_output.h"
#include "core/error.h"
#include "core/join.h"
#include "runtime/deployment.h"
#include "text/tokenizer.h"

namespace warpfuse::cli {
namespace {

// From the operand after the model, standard input or --prompt-file.
std::string read_prompt(const Arguments& arguments, std::string_view operand_name) {
  if (arguments.prompt_file) {
    expect_operands(arguments, {"MODEL"});
  } else {
    expect_operands(arguments, {"MODEL", operand_name});
    if (arguments.operands[1] != "-") return arguments.operands[1];
  }
  std::string text = read_input(arguments.prompt_file.value_or("-"));
  // Editors and `echo` end a file with a newline that its writer did not mean as text.
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

Prompt prompt_of(const Arguments& arguments) {
  if (!arguments.prompt_ids) return read_prompt(arguments, "PROMPT");
  if (arguments.prompt_file) {
    fail<std::invalid_argument>("--prompt-ids and --prompt-file are both a prompt; give one");
  }
  expect_operands(arguments, {"MODEL"});
  return *arguments.prompt_ids;
}

JsonOutput describe(const std::vector<TopLogprobs>& tokens) {
  JsonOutput alternatives = JsonOutput::array();
  for (const TopLogprobs& top : tokens) {
    alternatives.push_back(JsonOutput::object());
    for (const auto& [token, logprob] : top) alternatives.back()[concat(token)] = logprob;
  }
  return alternatives;
}

JsonOutput describe(const Completion& completion, const SamplingParams& sampling) {
  JsonOutput json = {
      {"text", completion.text},
      {"token_ids", completion.token_ids},
      {"finish_reason", name_of(completion.finish_reason)},
      {"prompt_tokens", completion.prompt_tokens},
      {"cached_tokens", completion.cached_tokens},
      {"time_to_first_token", completion.time_to_first_token},
      {"total_time", completion.total_time},
      {"drafted_tokens", completion.drafted_tokens},
      {"speculated_tokens", completion.speculated_tokens},
  };
  if (sampling.logprobs) {
    json["logprobs"] = completion.logprobs;
    json["top_logprobs"] = describe(completion.top_logprobs);
  }
  if (sampling.prompt_logprobs) {
    json["prompt_logprobs"] = completion.prompt_logprobs;
    json["prompt_top_logprobs"] = describe(completion.prompt_top_logprobs);
  }
  return json;
}

void note_timings(const Completion& completion) {
  const size_t tokens = completion.token_ids.size();
  std::string line = concat(completion.prompt_tokens, " prompt tokens, ", tokens, " generated (",
                            name_of(completion.finish_reason), ')');
  if (completion.speculated_tokens > 0)
    line += concat(", ", completion.speculated_tokens, " of them drafted");
  if (tokens > 0) {
    line += concat("; first token in ", fixed(completion.time_to_first_token * 1e3, 1), " ms");
  }
  if (tokens > 1) {
    const double step =
        (completion.total_time - completion.time_to_first_token) / static_cast<double>(tokens - 1);
    line += concat(", then ", fixed(step * 1e3, 3), " ms each (", fixed(1 / step, 1), " tokens/s)");
  }
  note(line);
}

// The deployment ends here, and with it the mapping of the model's files.
Engine load_engine(const Arguments& arguments, TokenMask& mask) {
  const Deployment deployment = deploy(arguments.operands[0], arguments.engine);
  if (arguments.make_mask) mask = arguments.make_mask(deployment);
  return Engine(deployment);
}

}  // namespace

void run_generate(const Arguments& arguments) {
  SamplingParams sampling = arguments.sampling;
  if ((sampling.logprobs || sampling.prompt_logprobs) && !arguments.json) {
    fail<std::invalid_argument>("log-probabilities show only in JSON; add --json");
  }
  const Prompt prompt = prompt_of(arguments);
  Engine engine = load_engine(arguments, sampling.mask);
  note_engine(engine.info());

  for (Stream& stream : engine.stream_all({&prompt, 1}, {&sampling, 1})) {
    if (arguments.json) {
      print_json(describe(stream.completion(), sampling));
    } else if (engine.info().has_tokenizer) {
      while (const auto event = stream.next()) print(event->text);
      print("\n");
    } else {
      print(join(stream.completion().token_ids, " ") + '\n');
    }
    note_timings(stream.completion());
  }
}

void run_tokenize(const Arguments& arguments) {
  const std::string text = read_prompt(arguments, "TEXT");
  const ModelPaths paths = find_base(arguments.operands[0], arguments.engine.adapter);
  const std::shared_ptr<const Tokenizer> tokenizer = paths.open_tokenizer();
  if (!tokenizer) {
    open_checkpoint(paths.base);  // what is wrong with the whole model is the better explanation
    fail<ModelError>(paths.base.string(), " has no tokenizer.json, nor a GGUF file's tokens; ",
                     "give a model that has a tokenizer");
  }
  const TokenIds ids = tokenizer->encode(text);
  if (arguments.json) return print_json({{"token_ids", ids}});
  print(join(ids, " ") + '\n');
}

}  // namespace warpfuse::cli
