#include "runtime/budget.h"

#include <algorithm>
#include <cstdlib>
#include <iomanip>
#include <numeric>

#include "core/error.h"
#include "model/cache_groups.h"
#include "model/recipe.h"
#include "runtime/options.h"
#include "runtime/sequence_state.h"

namespace warpfuse {
namespace {

constexpr double kPoolShare = 0.85;     // of what is free after the load, for a pool that grows
constexpr int64_t kMaxPages = 1 << 23;  // keeps the pool's tokens within an int

// Enough rows to keep the matrix units busy, and few enough that a new request soon has its turn.
constexpr int kGpuRows = 2048;
constexpr int kCpuRows = 2 * kMinPromptRows;

std::string bytes_text(double bytes) {
  return concat(std::fixed, std::setprecision(0), bytes, " bytes (", std::setprecision(2),
                bytes / 1e9, " GB)");
}

// Chooses the sizes of one model on one device. A `length` is kv_cache_tokens in pages of tokens,
// each of which may take several pages of the pool.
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

  CacheSizes fit() const {
    const int64_t wanted = wanted_length();
    const int64_t length = options_.kv_cache_tokens ? wanted : shrink(wanted);
    BackendConfig config = config_for(length);
    const double pages = pages_needed(config, length);
    if (pages > config.pages || device_.memory_for(plan_, config).total() > free_bytes_) {
      fail_to_fit(config, pages / config.pages);
    }
    if (length < std::min<int64_t>(wanted, pages_for(kAmpleTokens))) {
      warn_of_shrinking(wanted, length);
    }
    add_slack(config, std::min(length, pages_for<int64_t>(config.max_context)));
    config.committed_pages = options_.kv_cache_tokens ? config.pages : 0;
    return {config, length * kPageTokens};
  }

 private:
  int64_t wanted_length() const {
    if (options_.kv_cache_tokens) return pages_for(*options_.kv_cache_tokens);
    return pages_for<int64_t>(context_) * options_.max_batch;
  }

  bool keeps_to_share(const BackendConfig& config) const {
    const MemoryUse memory = device_.memory_for(plan_, config);
    const double spare = static_cast<double>(free_bytes_) -
                         static_cast<double>(memory.weight_bytes + memory.scratch_bytes);
    return config.pages <= kMaxPages &&
           static_cast<double>(memory.kv_cache_bytes) <= kPoolShare * spare;
  }

  // The greatest length, up to `most`, that keeps to the pool's share.
  int64_t shrink(int64_t most) const {
    const auto fits = [&](int64_t length) {
      const BackendConfig config = config_for(length);
      return pages_needed(config, length) <= config.pages && keeps_to_share(config);
    };
    if (fits(most)) return most;
    int64_t fewest = options_.max_context ? pages_for(context_) : 1;
    while (most - fewest > 1) {
      const int64_t middle = std::midpoint(fewest, most);
      (fits(middle) ? fewest : most) = middle;
    }
    return fewest;
  }

  // Where memory allows, even a request that fills the pool takes whole steps and leaves snapshots.
  void add_slack(BackendConfig& config, int64_t longest) const {
    const auto add = [&](int64_t pages) {
      const BackendConfig larger = with_pages(config, config.pages + static_cast<int>(pages));
      if (keeps_to_share(larger)) config = larger;
    };
    add(pages_of_request(plan_, config, longest, config.max_rows) -
        pages_of_request(plan_, config, longest));
    for (int count = 0; options_.prefix_cache && count < RecurrentSlot::kMostSnapshots; ++count) {
      add(config.state_pages);
    }
  }

  // For requests that each fill the context, and one with the rest. It may exceed any integer.
  double pages_needed(const BackendConfig& config, int64_t length) const {
    const auto [whole, rest] = std::div(length, pages_for<int64_t>(config.max_context));
    const auto pages_of = [&](int64_t request) {
      return static_cast<double>(pages_of_request(plan_, config, request));
    };
    return static_cast<double>(whole) * pages_of(pages_for(config.max_context)) + pages_of(rest);
  }

  BackendConfig config_for(int64_t length) const {
    const bool context_follows_pool = !options_.max_context && !options_.kv_cache_tokens;
    const auto slots = static_cast<int>(std::min<int64_t>(options_.max_batch, length));
    BackendConfig config{
        .dtype = dtype_,
        .max_context = static_cast<int>(
            context_follows_pool ? std::min<int64_t>(context_, length * kPageTokens) : context_),
        .max_rows = std::max(device_.is_gpu() ? kGpuRows : kCpuRows, slots + kMinPromptRows),
        .fp8_cache = fp8_cache_,
        .poll = options_.poll,
    };
    config.state_pages = device_.state_pages(plan_, config);
    return with_pages(config,
                      static_cast<int>(std::min<double>(pages_needed(config, length), kMaxPages)));
  }

  BackendConfig with_pages(BackendConfig config, int pages) const {
    const int64_t requests = pages / pages_of_request(plan_, config, 1);
    config.slots = static_cast<int>(
        std::min<int64_t>({requests, options_.max_batch, config.max_rows - kMinPromptRows}));
    config.pages = pages;
    return config;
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
    std::string state;
    double least = static_cast<double>(memory.weight_bytes);
    if (config.state_pages > 0) {
      const double bytes =
          static_cast<double>(memory.kv_cache_bytes) / config.pages * config.state_pages;
      state = concat(", of which a request's recurrent state takes ", bytes_text(bytes));
      least += bytes;
    }
    if (least < static_cast<double>(free_bytes_)) {
      if (options_.max_context) cure = "Lower max_context, or leave it unset";
      if (options_.kv_cache_tokens) cure = "Lower kv_cache_tokens, or leave it unset";
    }
    fail<DeviceError>("not enough memory on ", device_.name(), ": ", bytes_text(cache + rest),
                      " are needed and ", bytes_text(static_cast<double>(free_bytes_)),
                      " are free. The weights take ", weights, " and the KV cache ",
                      bytes_text(cache), state, ". ", cure);
  }

  void warn_of_shrinking(int64_t wanted, int64_t length) const {
    const BackendConfig from = config_for(wanted), to = config_for(length);
    std::string text = concat("to fit the ", bytes_text(static_cast<double>(free_bytes_)),
                              " free on ", device_.name());
    const auto mention = [&](std::string_view option, int64_t before, int64_t after) {
      if (after < before) text += concat(", ", option, " shrank from ", before, " to ", after);
    };
    mention("kv_cache_tokens", wanted * kPageTokens, length * kPageTokens);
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

CacheSizes fit_to_memory(const Device& device, const Plan& plan, DType dtype,
                         const EngineOptions& options) {
  return Budget(device, plan, dtype, options).fit();
}

std::vector<int> windows_of(const Plan& plan, int max_context) {
  std::vector<int> windows;
  const CacheGroups groups = group_caches(plan, max_context);
  for (const CacheGroup& group : groups.groups) windows.push_back(group.window);
  return windows;
}

// The first group counts in full, since a hit in the prefix cache needs all of it.
int64_t pages_of_request(const Plan& plan, const BackendConfig& config, int64_t length, int rows) {
  if (length == 0) return 0;
  const std::vector<int> windows = windows_of(plan, config.max_context);
  int64_t pages = config.state_pages + length;
  for (const int window : std::span(windows).subspan(1)) {
    pages += window > 0 ? std::min<int64_t>(length, window_pages(window, rows)) : length;
  }
  return pages;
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
