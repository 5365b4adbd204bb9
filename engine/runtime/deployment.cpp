#include "runtime/deployment.h"

#include <algorithm>
#include <iomanip>
#include <utility>

#include "core/error.h"
#include "model/column_weights.h"
#include "runtime/options.h"
#include "runtime/page_pool.h"

namespace warpfuse {
namespace {

constexpr int kDefaultTokens = 32768;   // the most that max_context and the pool take unasked
constexpr int64_t kMaxPages = 1 << 23;  // keeps the pool's tokens within an int

// Enough rows to keep the matrix units busy, and few enough that running streams barely pause.
constexpr int kGpuRows = 2048;
constexpr int kCpuRows = 2 * kMinPromptRows;

bool is_gpu(const Device& device) { return device.name().starts_with("cuda"); }

DType precision_for(const Plan& plan, DType stored, bool on_gpu, const EngineOptions& options) {
  const bool quantized = layer_format(plan).quantized() || plan.head().encoding.format.quantized();
  return quantized ? choose_quantized_dtype(options, on_gpu)
                   : choose_precision(options, stored, on_gpu);
}

std::string_view name_of_weights(const Plan& plan, DType precision) {
  const WeightFormat format = layer_format(plan);
  return format.quantized() ? name_of(format.codes) : name_of(precision);
}

std::string_view name_of_prefill(const Plan& plan) {
  const Codes codes = prompt_codes(plan);
  return codes == Codes::kNone ? "exact" : name_of(codes);
}

size_t prompt_copy_bytes(const Device& device, Plan plan, const BackendConfig& config) {
  const size_t with_copies = device.memory_for(plan, config).weight_bytes;
  for (Stage& stage : plan.layers()) {
    auto* linear = std::get_if<Linear>(&stage);
    if (linear == nullptr || !linear->prompt_copy) continue;
    linear->prompt_copy.reset();
    linear->prompt_inputs = {};
  }
  return with_copies - device.memory_for(plan, config).weight_bytes;
}

bool is_widened(const Stage& stage) {
  const auto* linear = std::get_if<Linear>(&stage);
  return linear != nullptr && !linear->encoding.format.quantized() &&
         std::ranges::any_of(linear->parts, [](const Projection& part) {
           return part.weight.format().quantized();
         });
}

bool is_regrouped(const Stage& stage) {
  const auto* linear = std::get_if<Linear>(&stage);
  return linear != nullptr && linear->encoding.format.per_channel &&
         std::ranges::any_of(linear->parts, [&](const Projection& part) {
           return part.weight.format().codes == linear->encoding.format.codes &&
                  !linear->encoding.keeps(part.weight);
         });
}

// A recipe that keeps codes still widens those of parts that cannot share an encoding.
void warn_of_widening(const Plan& plan, DType precision, const EngineOptions& options) {
  const auto count = std::ranges::count_if(plan.layers(), is_widened);
  if (count == 0) return;
  warn(options,
       concat("the stored codes of ", count, " of the fused matrices (query, key and value, ",
              "or gate and up) are widened to ", name_of(precision), ", since their parts ",
              "differ in bits, group size or activation order. The layers take ", std::fixed,
              std::setprecision(2), bits_per_layer_weight(plan, bits_of(precision)),
              " bits a weight; for fewer, use a model that quantises those parts alike"));
}

// Prompts that share the weights of decode cannot multiply every kind of stored codes.
void warn_of_regrouping(const Plan& plan, const EngineOptions& options) {
  const auto count = std::ranges::count_if(plan.layers(), is_regrouped);
  if (count == 0) return;
  warn(options, concat("the stored codes of ", count, " matrices are quantised again with one ",
                       "scale per output, as prefill \"", name_of_prefill(plan), "\" needs, which ",
                       "adds to their error. To keep them, use prefill \"exact\""));
}

std::string bytes_text(double bytes) {
  return concat(std::fixed, std::setprecision(0), bytes, " bytes (", std::setprecision(2),
                bytes / 1e9, " GB)");
}

// Chooses the sizes of one model on one device.
class Budget {
 public:
  Budget(const Device& device, const Plan& plan, DType precision, const EngineOptions& options)
      : device_(device),
        plan_(plan),
        precision_(precision),
        fp8_cache_(choose_fp8_cache(options, precision, is_gpu(device))),
        options_(options),
        context_(
            options.max_context.value_or(std::min(plan.dimensions.max_positions, kDefaultTokens))),
        free_bytes_(device.free_bytes()) {}

  BackendConfig fit() const {
    const int64_t wanted = wanted_pages();
    const int64_t pages = options_.kv_cache_tokens ? wanted : shrink(wanted);
    const BackendConfig config = config_for(pages);
    if (pages > config.pages || device_.memory_for(plan_, config).total() > free_bytes_) {
      fail_to_fit(config, static_cast<double>(pages) / config.pages);
    }
    if (pages < wanted) warn_of_shrinking(config_for(wanted), config);
    return config;
  }

 private:
  int64_t wanted_pages() const {
    if (options_.kv_cache_tokens) return pages_for(*options_.kv_cache_tokens);
    const int64_t one_request = pages_for(context_);
    return std::max(one_request,
                    std::min<int64_t>(one_request * options_.max_batch, pages_for(kDefaultTokens)));
  }

  // A default leaves some memory to the driver and to the rest of the program.
  int64_t shrink(int64_t pages) const {
    const size_t allowance = free_bytes_ - std::min(free_bytes_ / 16, size_t{512} << 20);
    const int64_t fewest = options_.max_context ? pages_for(context_) : 1;
    while (pages > fewest && device_.memory_for(plan_, config_for(pages)).total() > allowance) {
      pages = std::max(fewest, pages * 7 / 8);
    }
    return pages;
  }

  BackendConfig config_for(int64_t wanted_pages) const {
    const auto pages = static_cast<int>(std::min(wanted_pages, kMaxPages));
    const int slots = std::min(options_.max_batch, pages);  // a request takes a page at least
    const bool context_follows_pool = !options_.max_context && !options_.kv_cache_tokens;
    return {
        .precision = precision_,
        .max_context = context_follows_pool ? std::min(context_, pages * kPageTokens) : context_,
        .slots = slots,
        .pages = pages,
        .max_rows = std::max(is_gpu(device_) ? kGpuRows : kCpuRows, slots + kMinPromptRows),
        .fp8_cache = fp8_cache_,
        .poll = options_.poll,
    };
  }

  // The pool that was asked for is `cache_scale` times the one in `config`.
  [[noreturn]] void fail_to_fit(const BackendConfig& config, double cache_scale) const {
    const MemoryUse memory = device_.memory_for(plan_, config);
    const size_t copy = prompt_copy_bytes(device_, plan_, config);
    const double cache = static_cast<double>(memory.kv_cache_bytes) * cache_scale;
    const auto rest = static_cast<double>(memory.weight_bytes + memory.scratch_bytes);
    std::string weights = concat(bytes_text(static_cast<double>(memory.weight_bytes - copy)),
                                 " in ", name_of_weights(plan_, precision_));
    std::string_view cure = "Use a smaller model or precision, or free some memory";
    if (copy > 0) {
      weights += concat(", their ", name_of_prefill(plan_), " copy for prompts ",
                        bytes_text(static_cast<double>(copy)));
      cure = "Use prefill \"exact\", which needs no copy, or a smaller model, or free some memory";
    }
    if (memory.weight_bytes < free_bytes_) {
      if (options_.max_context) cure = "Lower max_context, or leave it unset";
      if (options_.kv_cache_tokens) cure = "Lower kv_cache_tokens, or leave it unset";
    }
    fail<DeviceError>("not enough memory on ", device_.name(), ": ", bytes_text(cache + rest),
                      " are needed and ", bytes_text(static_cast<double>(free_bytes_)),
                      " are free. The weights take ", weights, " and the KV cache ",
                      bytes_text(cache), ". ", cure);
  }

  void warn_of_shrinking(const BackendConfig& from, const BackendConfig& to) const {
    std::string text = concat("to fit the ", bytes_text(static_cast<double>(free_bytes_)),
                              " free on ", device_.name());
    const auto mention = [&](std::string_view option, int before, int after) {
      if (after < before) text += concat(", ", option, " shrank from ", before, " to ", after);
    };
    mention("kv_cache_tokens", from.pages * kPageTokens, to.pages * kPageTokens);
    mention("max_context", from.max_context, to.max_context);
    mention("max_batch", from.slots, to.slots);
    warn(options_, text);
  }

  const Device& device_;
  const Plan& plan_;
  const DType precision_;
  const bool fp8_cache_;
  const EngineOptions& options_;
  const int context_;  // before any shrinking
  const size_t free_bytes_;
};

}  // namespace

Deployment deploy(const std::filesystem::path& model, const EngineOptions& options) {
  check_options(options);
  Checkpoint checkpoint = open_checkpoint(model);
  std::shared_ptr<const Tokenizer> tokenizer;
  // A link that leads nowhere counts as a file, so that a broken download is reported.
  const std::filesystem::path file = model_folder(model) / "tokenizer.json";
  if (exists(symlink_status(file))) tokenizer = std::make_shared<const Tokenizer>(file);
  return deploy(std::move(checkpoint), std::move(tokenizer), choose_device(options), options);
}

Deployment deploy(const RandomShape& shape, const EngineOptions& options) {
  check_options(options);
  Checkpoint checkpoint = random_checkpoint(shape.name);
  return deploy(std::move(checkpoint), nullptr, choose_device(options), options);
}

Deployment deploy(Checkpoint checkpoint, std::shared_ptr<const Tokenizer> tokenizer,
                  std::unique_ptr<Device> device, const EngineOptions& options) {
  check_options(options);
  const Dimensions& dimensions = checkpoint.spec.dimensions;
  if (options.max_context.value_or(0) > dimensions.max_positions) {
    fail<std::invalid_argument>("max_context is ", *options.max_context, ", but the model has ",
                                dimensions.max_positions,
                                " positions; lower it, or leave it unset");
  }
  Plan plan = make_plan(checkpoint.spec);
  const WeightRecipe recipe = choose_recipe(options, stored_layer_format(plan), *device);
  apply_recipe(recipe, plan);
  const WeightFormat format = layer_format(plan);
  const DType precision =
      precision_for(plan, checkpoint.spec.stored_dtype, is_gpu(*device), options);
  if (recipe.codes != Codes::kNone) warn_of_widening(plan, precision, options);
  warn_of_regrouping(plan, options);
  BackendConfig config = Budget(*device, plan, precision, options).fit();
  const MemoryUse memory = device->memory_for(plan, config);
  EngineInfo info{
      .device = device->name(),
      .device_description = device->description(),
      .family = checkpoint.family,
      .precision = std::string(name_of_weights(plan, precision)),
      .weight_bytes = memory.weight_bytes,
      .kv_cache_bytes = memory.kv_cache_bytes,
      .scratch_bytes = memory.scratch_bytes,
      .kv_cache_tokens = int64_t{config.pages} * kPageTokens,
      .max_context = config.max_context,
      .max_batch = config.slots,
      .vocab_size = dimensions.vocab_size,
      .has_tokenizer = tokenizer != nullptr,
      .dtype = std::string(name_of(precision)),
      .group_size = format.quantized() ? std::optional(format.group_size) : std::nullopt,
      .bits_per_weight = bits_per_layer_weight(plan, bits_of(precision)),
      .prefill = std::string(name_of_prefill(plan)),
      .prefill_weight_bytes = prompt_copy_bytes(*device, plan, config),
      .eos_token_ids = checkpoint.generation.eos_tokens,
      .kv_cache_dtype = std::string(config.fp8_cache ? "fp8" : name_of(precision)),
  };
  return {std::move(checkpoint),
          std::move(tokenizer),
          std::move(device),
          std::move(plan),
          std::move(config),
          std::move(info),
          options.threads.value_or(0),
          options.prefix_cache,
          options.speculate};
}

std::unique_ptr<Backend> load(const Deployment& deployment) {
  // On the CPU, the files and their packed copy would otherwise be in memory together.
  BackendConfig config = deployment.config;
  if (deployment.checkpoint.shed && !is_gpu(*deployment.device)) {
    config.poll = [&] {
      deployment.checkpoint.shed();
      if (deployment.config.poll) deployment.config.poll();
    };
  }
  Plan plan = deployment.plan;
  if (plan.head().encoding.format.quantized()) {
    ThreadPool pool(deployment.threads);
    weigh_columns(plan, pool, config.poll);
  }
  return deployment.device->load(plan, config);
}

}  // namespace warpfuse
