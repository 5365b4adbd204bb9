#include "runtime/deployment.h"

#include <algorithm>
#include <chrono>
#include <iomanip>
#include <utility>

#include "checkpoint/adapter/adapter.h"
#include "checkpoint/drafters/drafters.h"
#include "core/error.h"
#include "cuda/runtime/cuda_device.h"
#include "model/cache_scales.h"
#include "model/column_weights.h"
#include "runtime/budget.h"
#include "runtime/options.h"

namespace warpfuse {
namespace {

bool is_requantized(const Stage& stage) {
  const auto* linear = std::get_if<Linear>(&stage);
  return linear != nullptr && linear->encoding.format.per_channel &&
         std::ranges::any_of(linear->parts, [&](const Projection& part) {
           return part.weight.format().type == linear->encoding.format.type &&
                  !linear->encoding.keeps(part.weight);
         });
}

// Prompts that share the weights of decode cannot multiply every stored format.
void warn_of_requantizing(const Plan& plan, const EngineOptions& options) {
  const auto count = std::ranges::count_if(plan.layers(), is_requantized);
  if (count == 0) return;
  warn(options, concat(count, " quantised matrices are quantised again per channel, as prefill \"",
                       name_of_prefill(plan),
                       "\" needs, which adds to their error. To keep them, use prefill \"exact\""));
}

// LongRoPE's long table costs accuracy on short texts, so only a context that needs it selects it.
void choose_rope(ModelSpec& spec, std::optional<int> max_context) {
  if (max_context.value_or(0) <= spec.dimensions.max_positions) return;
  if (spec.long_rope) {
    spec.ropes = {spec.long_rope->rope};
    spec.dimensions.max_positions = spec.long_rope->max_positions;
  }
  if (max_context > spec.dimensions.max_positions) {
    fail<std::invalid_argument>("max_context is ", *max_context, ", but the model has ",
                                spec.dimensions.max_positions,
                                " positions; lower it, or leave it unset");
  }
}

float rounded_to(DType dtype, float value) {
  if (dtype == DType::kF32) return value;
  return dtype == DType::kF16 ? f16_to_float(float_to_f16(value))
                              : bf16_to_float(float_to_bf16(value));
}

Plan with_drafter(Plan plan, const DrafterSpec& drafter, WeightRecipe recipe, DType dtype) {
  if (dtype == DType::kF32 && recipe.device->is_gpu()) recipe.type = QuantType::kNone;
  add_drafter(drafter, recipe, plan);
  return plan;
}

// Nobody asked for the head. So a model runs without one that is damaged or was not downloaded, or
// that would leave it short of memory.
void try_mtp_head(Checkpoint& checkpoint, Plan& plan, const WeightRecipe& recipe, DType dtype,
                  const EngineOptions& options) {
  EngineOptions quiet = options;
  quiet.warn = [](const std::string& /*text*/) {};
  const auto ample_context = [&](const Plan& each) {
    return std::min(fit_to_memory(*recipe.device, each, dtype, quiet).config.max_context,
                    kAmpleTokens);
  };
  const int without = ample_context(plan);
  std::string problem = "does not fit in memory";
  try {
    DrafterSpec head = checkpoint.read_mtp_head();
    if (Plan drafting = with_drafter(plan, head, recipe, dtype);
        ample_context(drafting) >= without) {
      checkpoint.drafter = std::move(head);
      plan = std::move(drafting);
      return;
    }
  } catch (const ModelError& error) {
    problem = concat("is unusable: ", error.what());
  } catch (const DeviceError& error) {
    problem = concat("does not fit: ", error.what());
  }
  warn(options, "drafts come from lookup, since the MTP head " + problem);
}

std::string name_of_drafter(const std::optional<DrafterSpec>& drafter,
                            const EngineOptions& options) {
  if (!drafter) return options.speculate == 0 ? "none" : "lookup";
  return std::visit(
      Overloaded{[](const DraftModel&) { return "model"; }, [](const MtpHead&) { return "mtp"; },
                 [](const DFlashHead& head) { return head.markov_head ? "dspark" : "dflash"; }},
      drafter->kind);
}

// All of the files would otherwise end up in the process's memory, on the CPU beside their packed
// copy. A GPU's load polls for each small tensor, which is too often to walk every mapping.
std::function<void()> poll_and_shed(const Deployment& deployment) {
  const std::chrono::milliseconds pause(deployment.device->is_gpu() ? 250 : 0);
  const auto due = std::make_shared<std::chrono::steady_clock::time_point>();
  return [&deployment, pause, due] {
    if (std::chrono::steady_clock::now() >= *due) {
      deployment.checkpoint.shed();
      *due = std::chrono::steady_clock::now() + pause;
    }
    if (deployment.config.poll) deployment.config.poll();
  };
}

}  // namespace

Deployment deploy(const std::filesystem::path& model, const EngineOptions& options) {
  check_options(options);
  const ModelPaths paths = find_base(model, options.adapter);
  const HeldType held{requested_weight_dtype(options),
                      options.device != "cpu" && nvidia_gpu_present()};
  Checkpoint checkpoint = paths.adapter
                              ? open_adapted(paths.base, *paths.adapter, held,
                                             [&](const std::string& text) { warn(options, text); })
                              : open_checkpoint(model);
  std::shared_ptr<const Tokenizer> tokenizer = paths.open_tokenizer();
  if (const auto eos = tokenizer ? tokenizer->eos_token() : std::nullopt) {
    checkpoint.add_eos_token(*eos);
  }
  if (options.draft_model && options.speculate != 0) {
    open_drafter(*options.draft_model, tokenizer.get(), checkpoint);
  }
  return deploy(std::move(checkpoint), std::move(tokenizer), choose_device(options), options);
}

Deployment deploy(const RandomShape& shape, const EngineOptions& options) {
  check_options(options);
  if (options.adapter) {
    fail<std::invalid_argument>("a random shape takes no adapter; give the adapter's base model");
  }
  Checkpoint checkpoint = random_checkpoint(shape.name);
  if (options.draft_model && options.speculate != 0) {
    add_random_drafter(*options.draft_model, checkpoint);
  }
  return deploy(std::move(checkpoint), nullptr, choose_device(options), options);
}

Deployment deploy(Checkpoint checkpoint, std::shared_ptr<const Tokenizer> tokenizer,
                  std::unique_ptr<Device> device, const EngineOptions& options) {
  check_options(options);
  choose_rope(checkpoint.spec, options.max_context);
  Plan plan = make_plan(checkpoint.spec);
  Plan whole = plan;
  if (checkpoint.drafter) add_drafter(*checkpoint.drafter, {}, whole);
  device = device_for(whole, std::move(device), options);
  const WeightRecipe recipe = choose_recipe(options, stored_layer_format(plan), *device);
  apply_recipe(recipe, plan);
  const WeightFormat format = layer_format(plan);
  const bool quantized = format.quantized() || plan.head().encoding.format.quantized();
  const DType dtype = choose_dtype(options, checkpoint, quantized, *device);
  if (checkpoint.spec.rounds_embedding_scale) {
    plan.embed().scale = rounded_to(dtype, plan.embed().scale);
  }
  warn_of_requantizing(plan, options);
  const std::string precision(name_of_weights(plan, dtype));
  const double bits_per_weight = bits_per_layer_weight(plan, bits_of(dtype), device.get());
  if (checkpoint.drafter) {
    plan = with_drafter(std::move(plan), *checkpoint.drafter, recipe, dtype);
  } else if (checkpoint.read_mtp_head && options.speculate != 0) {
    try_mtp_head(checkpoint, plan, recipe, dtype, options);
  }
  auto [config, kv_cache_tokens] = fit_to_memory(*device, plan, dtype, options);
  const MemoryUse memory = device->memory_for(plan, config);
  EngineInfo info{
      .device = device->name(),
      .device_description = device->description(),
      .family = checkpoint.family,
      .precision = precision,
      .weight_bytes = memory.weight_bytes,
      .kv_cache_bytes = memory.kv_cache_bytes,
      .scratch_bytes = memory.scratch_bytes,
      .kv_cache_tokens = kv_cache_tokens,
      .max_context = config.max_context,
      .max_batch = config.slots,
      .vocab_size = plan.dimensions.vocab_size,
      .has_tokenizer = tokenizer != nullptr,
      .dtype = std::string(name_of(dtype)),
      .group_size = format.quantized() ? std::optional(format.group_size) : std::nullopt,
      .bits_per_weight = bits_per_weight,
      .prefill = std::string(name_of_prefill(plan)),
      .prefill_weight_bytes = prompt_copy_bytes(*device, plan, config),
      .eos_token_ids = checkpoint.generation.eos_tokens,
      .kv_cache_dtype = std::string(config.fp8_cache ? "fp8" : name_of(dtype)),
      .drafter = name_of_drafter(checkpoint.drafter, options),
  };
  PromptPace pace(plan, device->prompt_work_per_step());
  return {std::move(checkpoint),       std::move(tokenizer),
          std::move(device),           std::move(plan),
          std::move(config),           std::move(info),
          options.threads.value_or(0), options.prefix_cache,
          options.speculate,           std::move(pace)};
}

std::unique_ptr<Backend> load(const Deployment& deployment) {
  BackendConfig config = deployment.config;
  if (deployment.checkpoint.shed) config.poll = poll_and_shed(deployment);
  Plan plan = deployment.plan;
  if (plan.head().encoding.format.quantized() || !plan.drafter.empty()) {
    ThreadPool pool(deployment.threads);
    weigh_columns(plan, pool, config.poll);
  }
  if (config.fp8_cache) {
    ThreadPool pool(deployment.threads);
    const std::optional<DrafterSpec>& drafter = deployment.checkpoint.drafter;
    scale_fp8_cache(deployment.checkpoint.spec, plan, pool, drafter ? &drafter->model : nullptr);
  }
  std::unique_ptr<Backend> backend = deployment.device->load(plan, config);
  if (deployment.checkpoint.shed) deployment.checkpoint.shed();
  deployment.checkpoint.check_unchanged();
  return backend;
}

}  // namespace warpfuse
