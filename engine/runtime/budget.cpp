#include "runtime/budget.h"

#include <algorithm>
#include <iomanip>
#include <numeric>

#include "core/error.h"
#include "model/cache_groups.h"
#include "model/recipe.h"
#include "runtime/options.h"
#include "runtime/page_pool.h"

namespace warpfuse {
namespace {

constexpr double kPoolShare = 0.85;     // of what is free after the load, for a pool that grows
constexpr int kAmpleTokens = 32768;     // a pool that memory holds to less is warned of
constexpr int64_t kMaxPages = 1 << 23;  // keeps the pool's tokens within an int

// Enough rows to keep the matrix units busy, and few enough that a new request soon has its turn.
constexpr int kGpuRows = 2048;
constexpr int kCpuRows = 2 * kMinPromptRows;

std::string bytes_text(double bytes) {
  return concat(std::fixed, std::setprecision(0), bytes, " bytes (", std::setprecision(2),
                bytes / 1e9, " GB)");
}

// Chooses the sizes of one model on one device. It counts pages for each cache group.
class Budget {
 public:
  Budget(const Device& device, const Plan& plan, DType dtype, const EngineOptions& options)
      : device_(device),
        plan_(plan),
        dtype_(dtype),
        fp8_cache_(choose_fp8_cache(options, dtype, device.is_gpu())),
        options_(options),
        context_(options.max_context.value_or(plan.dimensions.max_positions)),
        free_bytes_(device.free_bytes()) {}

  BackendConfig fit() const {
    const int64_t wanted = wanted_pages();
    const int64_t pages = options_.kv_cache_tokens ? wanted : shrink(wanted);
    const BackendConfig config = config_for(pages);
    if (pages > pages_of(config) || device_.memory_for(plan_, config).total() > free_bytes_) {
      fail_to_fit(config, static_cast<double>(pages) / pages_of(config));
    }
    if (pages < std::min<int64_t>(wanted, pages_for(kAmpleTokens))) {
      warn_of_shrinking(config_for(wanted), config);
    }
    return config;
  }

 private:
  int64_t wanted_pages() const {
    if (options_.kv_cache_tokens) return pages_for(*options_.kv_cache_tokens);
    return pages_for<int64_t>(context_) * options_.max_batch;
  }

  // The most pages, up to `most`, that keep to the pool's share.
  int64_t shrink(int64_t most) const {
    const auto fits = [&](int64_t pages) {
      const BackendConfig config = config_for(pages);
      const MemoryUse memory = device_.memory_for(plan_, config);
      const double spare = static_cast<double>(free_bytes_) -
                           static_cast<double>(memory.weight_bytes + memory.scratch_bytes);
      return pages == pages_of(config) &&
             static_cast<double>(memory.kv_cache_bytes) <= kPoolShare * spare;
    };
    if (fits(most)) return most;
    int64_t fewest = options_.max_context ? pages_for(context_) : 1;
    while (most - fewest > 1) {
      const int64_t middle = std::midpoint(fewest, most);
      (fits(middle) ? fewest : most) = middle;
    }
    return fewest;
  }

  int pages_of(const BackendConfig& config) const {
    return config.pages / group_caches(plan_, config.max_context).count();
  }

  BackendConfig config_for(int64_t wanted_pages) const {
    const bool context_follows_pool = !options_.max_context && !options_.kv_cache_tokens;
    const auto context = static_cast<int>(
        context_follows_pool ? std::min<int64_t>(context_, wanted_pages * kPageTokens) : context_);
    const int groups = group_caches(plan_, context).count();
    const auto pages = static_cast<int>(std::min(wanted_pages, kMaxPages / groups));
    const int slots = std::min(options_.max_batch, pages);  // a request takes a page at least
    return {
        .dtype = dtype_,
        .max_context = context,
        .slots = slots,
        .pages = pages * groups,
        .committed_pages = options_.kv_cache_tokens ? pages * groups : 0,
        .max_rows = std::max(device_.is_gpu() ? kGpuRows : kCpuRows, slots + kMinPromptRows),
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
                                 " in ", name_of_weights(plan_, dtype_));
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
    mention("kv_cache_tokens", pages_of(from) * kPageTokens, pages_of(to) * kPageTokens);
    mention("max_context", from.max_context, to.max_context);
    mention("max_batch", from.slots, to.slots);
    warn(options_, text);
  }

  const Device& device_;
  const Plan& plan_;
  const DType dtype_;
  const bool fp8_cache_;
  const EngineOptions& options_;
  const int context_;  // before any shrinking
  const size_t free_bytes_;
};

}  // namespace

BackendConfig fit_to_memory(const Device& device, const Plan& plan, DType dtype,
                            const EngineOptions& options) {
  return Budget(device, plan, dtype, options).fit();
}

size_t prompt_copy_bytes(const Device& device, Plan plan, const BackendConfig& config) {
  const size_t with_copies = device.memory_for(plan, config).weight_bytes;
  for_each_linear(plan.layers(), [](Linear& stage) {
    if (stage.prefill_copy) stage.prefill_quantizer = {};
    stage.prefill_copy.reset();
  });
  return with_copies - device.memory_for(plan, config).weight_bytes;
}

}  // namespace warpfuse
