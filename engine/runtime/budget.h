// Fitting a model's KV cache, context and batch to the memory of a device.
#pragma once

#include <vector>

#include "model/backend.h"
#include "warpfuse/engine.h"

namespace warpfuse {

// A step has at least this many rows left for prompts, however many requests are decoding.
inline constexpr int kMinPromptRows = 128;

inline constexpr int kAmpleTokens = 32768;  // a pool that memory holds to less is warned of

struct CacheSizes {
  BackendConfig config;
  // One request of this many tokens fits, or if that is more, so many tokens in whole contexts.
  int64_t kv_cache_tokens = 0;
};

// Sizes that the options leave unset are what fits, with a warning if that is little. Throws
// DeviceError if even the least does not.
CacheSizes fit_to_memory(const Device& device, const Plan& plan, DType dtype,
                         const EngineOptions& options);

// Of each cache group.
std::vector<int> windows_of(const Plan& plan, int max_context);

// What the pool needs for one request of `length` pages of tokens, its state included, to take
// steps of `rows`. Where pages are short, it gets by with the default.
int64_t pages_of_request(const Plan& plan, const BackendConfig& config, int64_t length,
                         int rows = kPageTokens);

// Of the matrices that are held a second time, for prompts.
size_t prompt_copy_bytes(const Device& device, Plan plan, const BackendConfig& config);

}  // namespace warpfuse
