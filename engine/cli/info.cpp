// The info command.
#include <algorithm>
#include <iomanip>

#include "cli/commands.h"
#include "cli/console.h"
#include "cli/json_output.h"
#include "core/error.h"
#include "core/join.h"
#include "cpu/cpu_device.h"
#include "cuda/runtime/cuda_device.h"
#include "runtime/deployment.h"
#include "runtime/options.h"

namespace warpfuse::cli {
namespace {

// Named values, printed as JSON or a line each.
class Facts {
 public:
  void add(const std::string& name, JsonOutput value, std::string_view shown) {
    json_[name] = std::move(value);
    lines_ += concat(std::left, std::setw(22), name, shown, '\n');
  }

  template <class Value>
  void add(const std::string& name, const Value& value) {
    add(name, value, concat(std::boolalpha, value));
  }

  void add_bytes(const std::string& name, size_t bytes) {
    add(name, bytes, concat(bytes, " (", megabytes(static_cast<double>(bytes)), ')'));
  }

  void show(bool as_json) const { as_json ? print_json(json_) : print(lines_); }

 private:
  JsonOutput json_;
  std::string lines_;
};

void add_machine(Facts& facts, const EngineOptions& options) {
  check_options(options);
  facts.add("cpu", open_cpu_device(options.threads.value_or(0))->description());
  try {
    const auto gpu = open_cuda_device(gpu_index(options.device).value_or(0));
    facts.add("gpu", gpu->description());
    facts.add_bytes("gpu_free_bytes", gpu->free_bytes());
  } catch (const DeviceError& error) {
    if (gpu_index(options.device)) throw;
    facts.add("gpu_problem", std::string_view(error.what()));
  }
  facts.add("shapes", shape_names(), join(shape_names(), " "));
}

// The elements of the matrices, with one that serves twice counted once. Of the experts, a token
// uses only those that it chooses.
void add_parameters(Facts& facts, const Plan& plan) {
  int64_t total = 0;
  int64_t idle = 0;
  ChosenExperts experts;
  for (const Stage& stage : plan.stages) {
    if (const auto* embed = std::get_if<Embed>(&stage)) {
      total += int64_t{embed->tokens.rows()} * embed->tokens.columns() +
               embed->positions.rows * embed->positions.columns;
    }
  }
  for_each_linear(plan.stages, [&](const Linear& stage) {
    const Matrix* previous = nullptr;
    for (const Projection& part : stage.parts) {
      const bool repeats = stage.tied || (previous != nullptr && previous->same_view(part.weight));
      total += repeats ? 0 : int64_t{part.weight.rows()} * stage.inputs();
      previous = &part.weight;
    }
    if (!stage.experts) return;
    experts = *stage.experts;
    idle += int64_t{experts.count - experts.chosen} * stage.outputs() * stage.inputs();
  });
  facts.add("experts", experts.count);
  facts.add("chosen_experts", experts.chosen);
  facts.add("parameters", total);
  facts.add("active_parameters", total - idle);
}

void add_model(Facts& facts, const Deployment& deployment) {
  const EngineInfo& info = deployment.info;
  const ModelSpec& spec = deployment.checkpoint.spec;
  facts.add("family", info.family);
  facts.add("layers", static_cast<int>(spec.layers.size()));
  const auto add_count = [&](const std::string& name, auto has_it) {
    facts.add(name, static_cast<int>(std::ranges::count_if(spec.layers, has_it)));
  };
  add_count("windowed_layers", [](const LayerSpec& layer) { return layer.window > 0; });
  add_count("recurrent_layers",
            [](const LayerSpec& layer) { return layer.linear_attention.has_value(); });
  add_count("shared_cache_layers",
            [](const LayerSpec& layer) { return layer.cache_of.has_value(); });
  add_parameters(facts, make_plan(spec));
  facts.add("hidden_size", spec.dimensions.hidden_size);
  const std::vector<HeadShape> caches = deployment.plan.caches();
  const HeadShape first = caches.empty() ? HeadShape{} : caches.front();
  facts.add("heads", first.heads);
  facts.add("kv_heads", first.kv_heads);
  facts.add("vocab_size", info.vocab_size);
  facts.add("has_tokenizer", info.has_tokenizer);
  facts.add("device", info.device);
  facts.add("device_description", info.device_description);
  facts.add("precision", info.precision);
  facts.add("dtype", info.dtype);
  facts.add("group_size", or_null(info.group_size),
            info.group_size ? concat(*info.group_size) : "none");
  facts.add("bits_per_weight", info.bits_per_weight, fixed(info.bits_per_weight, 2));
  facts.add("prefill", info.prefill);
  facts.add("drafter", info.drafter);
  facts.add("kv_cache_dtype", info.kv_cache_dtype);
  facts.add("max_context", info.max_context);
  facts.add("max_batch", info.max_batch);
  facts.add("kv_cache_tokens", info.kv_cache_tokens);
  facts.add_bytes("weight_bytes", info.weight_bytes);
  facts.add_bytes("prefill_weight_bytes", info.prefill_weight_bytes);
  facts.add_bytes("kv_cache_bytes", info.kv_cache_bytes);
  facts.add_bytes("scratch_bytes", info.scratch_bytes);
}

}  // namespace

void run_info(const Arguments& arguments) {
  Facts facts;
  facts.add("version", version());
  if (arguments.shape) {
    add_model(facts, deploy(RandomShape{*arguments.shape}, arguments.engine));
  } else if (arguments.operands.empty()) {
    add_machine(facts, arguments.engine);
  } else {
    expect_operands(arguments, {"MODEL"});
    add_model(facts, deploy(arguments.operands[0], arguments.engine));
  }
  facts.show(arguments.json);
}

}  // namespace warpfuse::cli
