// The check command: tiny random models on a device, against the CPU's FP32 path.
#include <algorithm>
#include <cmath>
#include <iomanip>

#include "cli/commands.h"
#include "cli/console.h"
#include "cli/json_output.h"
#include "cli/random_prompts.h"
#include "core/error.h"
#include "cpu/cpu_device.h"
#include "runtime/deployment.h"
#include "runtime/options.h"

namespace warpfuse::cli {
namespace {

constexpr int kTokens = kPageTokens + 12;  // of the prompt that is compared
constexpr int kCrowd = kDecodeRows + 4;

constexpr std::string_view kCommonSizes = R"("vocab_size": 512, "hidden_size": 256,
  "intermediate_size": 384, "num_hidden_layers": 2, "num_attention_heads": 4,
  "max_position_embeddings": 1024)";

struct TinyModel {
  std::string_view family;
  std::string_view settings;  // beside those sizes
  bool mxfp4_experts = false;

  Checkpoint make() const {
    const std::string config =
        concat(R"({"model_type": ")", family, "\", ", kCommonSizes, ", ", settings, '}');
    return random_checkpoint(config, DType::kBF16, mxfp4_experts);
  }
};

constexpr TinyModel kGpt2{"gpt2",
                          R"("n_embd": 256, "n_layer": 2, "n_head": 4, "n_positions": 256)"};
constexpr TinyModel kQwen3{"qwen3", R"("num_key_value_heads": 2, "head_dim": 128)"};
constexpr TinyModel kQwen35{"qwen3_5_text", R"("num_key_value_heads": 1,
  "full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2)"};
constexpr TinyModel kGemma3{"gemma3_text", R"("num_key_value_heads": 1, "sliding_window": 48,
  "layer_types": ["sliding_attention", "full_attention"])"};
constexpr TinyModel kQwen3Moe{"qwen3_moe", R"("num_key_value_heads": 2, "num_experts": 8,
  "num_experts_per_tok": 2, "moe_intermediate_size": 128)"};
constexpr TinyModel kGptOss{"gpt_oss", R"("num_key_value_heads": 2, "num_local_experts": 8)",
                            /*mxfp4_experts=*/true};

struct Case {
  TinyModel model;
  std::string_view precision;
  DType dtype;
  std::string_view prefill = "exact";
  bool fp8_cache = false;
  bool drafts = false;

  // Rounding to 16 bits leaves a few of the type's steps. Rounding to 8 bits turns each such
  // difference into a whole step, some of the time.
  double limit() const {
    if (prefill != "exact" || fp8_cache) return 0.1;
    return dtype == DType::kF16 ? 0x1p-7 : 0x1p-4;
  }

  bool runs_on(const Device& device, const ModelSpec& spec) const {
    return (prefill == "exact" || device.quantizes_inputs()) &&
           !device.lacks(make_plan(spec), {.dtype = dtype, .fp8_cache = fp8_cache});
  }

  std::string name() const {
    return concat(model.family, ' ', precision, prefill != "exact" ? " prompts" : "",
                  fp8_cache ? ", fp8 cache" : "", drafts ? ", drafts" : "");
  }
};

constexpr Case kCases[] = {
    {kGpt2, "fp16", DType::kF16},
    {kQwen3, "bf16", DType::kBF16},
    {kQwen3, "int8", DType::kF16},
    {.model = kQwen3, .precision = "fp8", .dtype = DType::kBF16, .fp8_cache = true},
    {kQwen3, "int4", DType::kF16},
    {.model = kQwen3, .precision = "fp8", .dtype = DType::kF16, .prefill = "fp8"},
    {.model = kQwen3, .precision = "int8", .dtype = DType::kF16, .prefill = "int8"},
    {.model = kQwen35, .precision = "int4", .dtype = DType::kF16, .drafts = true},
    {kGemma3, "int4", DType::kBF16},
    {kQwen3Moe, "int4", DType::kF16},
    {kGptOss, "int8", DType::kF16},
};

Engine load_case(const Case& each, const Checkpoint& model, EngineOptions options) {
  options.prefill = each.prefill;
  options.kv_cache_dtype = each.fp8_cache ? "fp8" : "auto";
  options.max_context = 2 * kPageTokens;
  options.max_batch = kCrowd;
  options.prefix_cache = false;
  return Engine(deploy(model, nullptr, choose_device(options), options));
}

// The RMS error of a row's logits over their RMS, that nine rows in ten stay within. In the others,
// rounding may have changed a choice of experts.
double relative_error(const std::vector<float>& actual, const std::vector<float>& expected) {
  const size_t width = expected.size() / kTokens;
  std::vector<double> errors;
  for (size_t first = 0; first < expected.size(); first += width) {
    double error = 0, size = 0;
    for (size_t index = first; index < first + width; ++index) {
      error += std::pow(actual[index] - expected[index], 2);
      size += std::pow(expected[index], 2);
    }
    errors.push_back(std::sqrt(error / size));
  }
  std::ranges::sort(errors);
  return errors[errors.size() * 9 / 10];
}

// Of one request among others. Each range of batch sizes has kernels of its own.
std::vector<float> logprobs_in_batch(Engine& engine, int batch) {
  const std::vector<Prompt> prompts =
      random_prompts(batch, /*tokens=*/3, engine.info().vocab_size, /*seed=*/0);
  const SamplingParams params{.max_tokens = 6, .temperature = 1, .seed = 1, .logprobs = 0};
  return engine.stream_all(prompts, {&params, 1}, Reading::kAtTheEnd).front().completion().logprobs;
}

struct Outcome {
  double prefill_error = 0, decode_error = 0;
  std::string problem;  // empty if it passed
};

Outcome run_case(const Case& each, const Checkpoint& model, EngineOptions options) {
  options.precision = each.precision;
  options.dtype = name_of(each.dtype);
  options.speculate = 0;
  EngineOptions exact = options;
  exact.device = "cpu";
  exact.dtype = "fp32";
  if (!quant_type_named(each.precision)) exact.precision = "fp32";

  Outcome outcome;
  try {
    Engine reference = load_case(each, model, exact), engine = load_case(each, model, options);
    const auto ids = std::get<TokenIds>(
        random_prompts(1, kTokens, engine.info().vocab_size, /*seed=*/0).front());
    const auto error_of = [&](const EvaluateOptions& path) {
      return relative_error(engine.logits(ids, path), reference.logits(ids, path));
    };
    outcome = {error_of({}), error_of({.decode_path = true})};
    if (std::max(outcome.prefill_error, outcome.decode_error) > each.limit()) {
      outcome.problem = concat("the logits are off by more than ", each.limit());
    }
    const std::vector<float> alone = logprobs_in_batch(engine, 1);
    for (const int batch : {3, kCrowd}) {
      if (logprobs_in_batch(engine, batch) != alone)
        outcome.problem = concat("a batch of ", batch, " changes a result");
    }
    if (!each.drafts) return outcome;
    options.speculate = 3;
    Engine drafting = load_case(each, model, options);
    if (logprobs_in_batch(drafting, 1) != alone) outcome.problem = "drafts change a result";
  } catch (const Error& error) {
    outcome.problem = error.what();
  }
  return outcome;
}

template <class... Cells>
std::string line_of(std::string_view name, const Cells&... cells) {
  return concat(std::left, std::setw(28), name, concat(std::left, std::setw(10), cells)...);
}

}  // namespace

void run_check(const Arguments& arguments) {
  expect_operands(arguments, {});
  EngineOptions options = arguments.engine;
  if (options.device == "auto") options.device = "cuda";
  const std::unique_ptr<Device> device = choose_device(options);
  const std::string cpu = open_cpu_device(0)->description();
  const size_t free_bytes = device->free_bytes();
  const double bandwidth = device->measure_bandwidth();
  JsonOutput report = {{"version", version()},     {"cpu", cpu},
                       {"device", device->name()}, {"device_description", device->description()},
                       {"free_bytes", free_bytes}, {"bandwidth", bandwidth}};
  if (!arguments.json) {
    print(concat("warpfuse ", version(), " on ", cpu, '\n', device->name(), ": ",
                 device->description(), '\n', megabytes(static_cast<double>(free_bytes)),
                 " free, read at ", fixed(bandwidth / 1e9, 1), " GB/s\n\n",
                 line_of("Error of the logits in", "prefill"), "decode\n"));
  }

  int failures = 0;
  for (const Case& each : kCases) {
    const Checkpoint model = each.model.make();
    if (!each.runs_on(*device, model.spec)) continue;
    const auto [prefill, decode, problem] = run_case(each, model, options);
    failures += problem.empty() ? 0 : 1;
    report["results"].push_back(
        {{"name", each.name()},
         {"prefill_error", prefill},
         {"decode_error", decode},
         {"problem", problem.empty() ? JsonOutput() : JsonOutput(problem)}});
    if (arguments.json) continue;
    print(line_of(each.name(), fixed(prefill, 5), fixed(decode, 5)) +
          (problem.empty() ? "ok" : "FAILED: " + problem) + '\n');
  }
  if (arguments.json) print_json(report);
  if (failures > 0) {
    fail<DeviceError>(failures, " checks failed, so do not trust results from ", device->name(),
                      "; please paste this report into a bug report");
  }
}

}  // namespace warpfuse::cli
