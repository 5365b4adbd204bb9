// The bench command: wall-clock times through the public generation loop.
#include <algorithm>
#include <cmath>
#include <iomanip>
#include <stdexcept>

#include "cli/bench_run.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/json_output.h"
#include "core/error.h"
#include "model/recipe.h"
#include "runtime/deployment.h"

namespace warpfuse::cli {
namespace {

bool is_given(const Arguments& arguments, std::string_view flag) {
  return std::ranges::count(arguments.given, flag, &GivenFlag::name) > 0;
}

// The prefix cache is off unless it is asked for, and then has prompts to reuse.
bool repeats_prompts(const Arguments& arguments) {
  return arguments.engine.prefix_cache && is_given(arguments, "prefix-cache");
}

BenchRun run_of(const Arguments& arguments, int batch) {
  return {batch, arguments.prompt_tokens, arguments.steps, arguments.sampling};
}

Deployment deploy_for_bench(const Arguments& arguments) {
  const BenchRun largest = run_of(arguments, std::ranges::max(arguments.batches));
  EngineOptions options = largest.make_room(arguments.engine);
  options.prefix_cache = repeats_prompts(arguments);
  if (!is_given(arguments, "speculate")) options.speculate = 0;
  Deployment deployment = arguments.shape ? deploy(RandomShape{*arguments.shape}, options)
                                          : deploy(arguments.operands[0], options);
  largest.prepare(deployment);
  return deployment;
}

// That at least one of so many rows is expected to choose, if all are equally likely.
double experts_read(const ChosenExperts& experts, int rows) {
  const double passed_over = 1 - static_cast<double>(experts.chosen) / experts.count;
  return experts.count - (experts.count - experts.chosen) * std::pow(passed_over, rows - 1);
}

// In the last layer that has experts.
std::optional<double> experts_per_layer(const Plan& plan, int rows) {
  std::optional<double> count;
  for_each_linear(plan.layers(), [&](const Linear& linear) {
    if (linear.experts) count = experts_read(*linear.experts, rows);
  });
  return count;
}

// What a step must read at the least: each matrix that it uses once, its tokens' embeddings, and
// the keys and values that each layer's rows see halfway through a run. Recurrent states count
// as read and written, though a GPU defers some writes in a wide batch.
double bytes_per_step(const Deployment& deployment, const Arguments& arguments, int batch) {
  const double context = arguments.prompt_tokens + (arguments.steps + 1) / 2.0;
  const int float_bits = bits_of(deployment.config.dtype);
  const int cache_bits = deployment.config.fp8_cache ? bits_of(QuantType::kFp8) : float_bits;
  const Device* device = deployment.device.get();
  double bits = 0;
  const Overloaded bits_read{
      [&](const Linear& linear) {
        return bits_per_weight(linear.encoding.format, linear.inputs(), float_bits, device) *
               linear.inputs() * linear.outputs() *
               (linear.experts ? experts_read(*linear.experts, batch) : 1);
      },
      [&](const Attention& attention) {
        const double seen =
            attention.window > 0 ? std::min<double>(context, attention.window) : context;
        return 2 * seen * batch * attention.shape.kv_heads * attention.shape.head_size * cache_bits;
      },
      [&](const Embed& embed) {
        const int width = embed.tokens.columns();
        return bits_per_weight(embed.encoding.format, width, float_bits, device) * width * batch;
      },
      [&](const Recurrence& recurrence) {
        const DeltaShape& shape = recurrence.rule.shape;
        const double state = 1.0 * shape.key_size * shape.outputs() * bits_of(DType::kF32);
        return (2 * state + 1.0 * kConvolutionTaps * shape.channels() * float_bits) * batch;
      },
      [](const Route&) { return 0.0; },
      [](const Normalize&) { return 0.0; },
      [](const Sample&) { return 0.0; }};
  for (const Stage& stage : deployment.plan.stages) bits += std::visit(bits_read, stage);
  return bits / 8;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

struct Result {
  int batch;
  double first_token_ms;
  int cached_tokens;  // of the timed request's prompt
  double step_ms, fastest_step_ms, slowest_step_ms;
  double bytes_per_step;
  double bandwidth_share;
  std::optional<double> expected_experts;  // that a step reads in each layer

  double tokens_per_second() const { return batch * 1e3 / step_ms; }
};

Result measure(Engine& engine, const Deployment& deployment, const Arguments& arguments, int batch,
               double bandwidth) {
  const BenchRun bench = run_of(arguments, batch);
  const double bytes = bytes_per_step(deployment, arguments, batch);
  bench.run(engine, deployment.config, /*seed=*/0);  // to warm up
  std::vector<double> first_tokens, steps;
  int cached_tokens = 0;
  for (int run = 1; run <= arguments.runs; ++run) {
    const Completion timed =
        bench.run(engine, deployment.config, repeats_prompts(arguments) ? 0 : run);
    cached_tokens = timed.cached_tokens;
    first_tokens.push_back(timed.time_to_first_token * 1e3);
    const int count = arguments.steps - timed.speculated_tokens;
    steps.push_back((timed.total_time - timed.time_to_first_token) / count * 1e3);
  }
  return {
      .batch = batch,
      .first_token_ms = median(first_tokens),
      .cached_tokens = cached_tokens,
      .step_ms = median(steps),
      .fastest_step_ms = std::ranges::min(steps),
      .slowest_step_ms = std::ranges::max(steps),
      .bytes_per_step = bytes,
      .bandwidth_share = bytes / (median(steps) / 1e3) / bandwidth,
      .expected_experts = experts_per_layer(deployment.plan, batch),
  };
}

template <class... Cells>
std::string row_of(const Cells&... cells) {
  return (concat(std::setw(15), cells) + ...);
}

void print_heading(const Deployment& deployment, const Arguments& arguments, double bandwidth) {
  const EngineInfo& info = deployment.info;
  const auto size = [](size_t bytes) { return megabytes(static_cast<double>(bytes)); };
  print(concat("Layers: ", info.precision,
               info.group_size ? concat(" in groups of ", *info.group_size) : "", ", ",
               fixed(info.bits_per_weight, 2), " bits per weight, ", info.dtype, " activations, ",
               info.prefill, " prefill\n"));
  const size_t copy = info.prefill_weight_bytes;
  print(concat("Memory: weights ", size(info.weight_bytes),
               copy > 0 ? concat(" (", size(copy), " in a second copy for prompts)") : "",
               ", KV cache ", size(info.kv_cache_bytes), " in ", info.kv_cache_dtype, ", scratch ",
               size(info.scratch_bytes), "\nMeasured read bandwidth: ", fixed(bandwidth / 1e9, 1),
               " GB/s\nMedians of ", arguments.runs, " runs of a ",
               repeats_prompts(arguments) ? "cached " : "", arguments.prompt_tokens,
               "-token prompt and ", arguments.steps, " steps:\n"));
  if (info.drafter != "none") {
    print(concat("A step includes a draft by ", info.drafter, ", but counts as one token.\n"));
  }
  print(row_of("batch", "first token ms", "ms per step", "tokens/s", "read per step",
               "of bandwidth") +
        (experts_per_layer(deployment.plan, 1) ? "  experts a layer, if routing is even\n" : "\n"));
}

void print_result(const Result& result) {
  const std::optional<double> experts = result.expected_experts;
  print(row_of(result.batch, fixed(result.first_token_ms, 2), fixed(result.step_ms, 4),
               fixed(result.tokens_per_second(), 1), megabytes(result.bytes_per_step),
               fixed(result.bandwidth_share * 100, 1) + '%') +
        (experts ? row_of(fixed(*experts, 1)) : "") + '\n');
}

JsonOutput describe(const Result& result) {
  return {
      {"batch", result.batch},
      {"first_token_ms", result.first_token_ms},
      {"cached_tokens", result.cached_tokens},
      {"step_ms", result.step_ms},
      {"fastest_step_ms", result.fastest_step_ms},
      {"slowest_step_ms", result.slowest_step_ms},
      {"tokens_per_second", result.tokens_per_second()},
      {"bytes_per_step", result.bytes_per_step},
      {"bandwidth_share", result.bandwidth_share},
      {"expected_experts", or_null(result.expected_experts)},
  };
}

JsonOutput describe(const EngineInfo& info, const Arguments& arguments, double bandwidth) {
  return {
      {"random_weights", arguments.shape.has_value()},
      {"family", info.family},
      {"device", info.device},
      {"device_description", info.device_description},
      {"precision", info.precision},
      {"dtype", info.dtype},
      {"group_size", or_null(info.group_size)},
      {"bits_per_weight", info.bits_per_weight},
      {"prefill", info.prefill},
      {"kv_cache_dtype", info.kv_cache_dtype},
      {"drafter", info.drafter},
      {"weight_bytes", info.weight_bytes},
      {"prefill_weight_bytes", info.prefill_weight_bytes},
      {"kv_cache_bytes", info.kv_cache_bytes},
      {"scratch_bytes", info.scratch_bytes},
      {"bandwidth", bandwidth},
      {"prompt", arguments.prompt_tokens},
      {"prefix_cache", repeats_prompts(arguments)},
      {"steps", arguments.steps},
      {"runs", arguments.runs},
  };
}

}  // namespace

void run_bench(const Arguments& arguments) {
  if (!arguments.shape) expect_operands(arguments, {"MODEL or --shape"});
  if (arguments.engine.draft_model && !arguments.engine.speculate) {
    fail<std::invalid_argument>("bench times drafts of one length, so --draft-model needs ",
                                "--speculate with a number");
  }
  const Deployment deployment = deploy_for_bench(arguments);
  note_engine(deployment.info);
  const double bandwidth = deployment.device->measure_bandwidth();
  Engine engine(deployment);

  if (!arguments.json) print_heading(deployment, arguments, bandwidth);
  JsonOutput report = describe(engine.info(), arguments, bandwidth);
  for (const int batch : arguments.batches) {
    const Result result = measure(engine, deployment, arguments, batch, bandwidth);
    if (!arguments.json) print_result(result);
    report["results"].push_back(describe(result));
  }
  if (arguments.json) print_json(report);
}

}  // namespace warpfuse::cli
