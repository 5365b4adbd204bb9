// Fitting a model's KV cache, context and batch to the memory of a device.
#pragma once

#include "model/backend.h"
#include "warpfuse/engine.h"

namespace warpfuse {

// A step has at least this many rows left for prompts, however many requests are decoding.
inline constexpr int kMinPromptRows = 128;

// Sizes that the options leave unset are what fits, with a warning if that is little. Throws
// DeviceError if even the least does not.
BackendConfig fit_to_memory(const Device& device, const Plan& plan, DType dtype,
                            const EngineOptions& options);

// Of the matrices that are held a second time, for prompts.
size_t prompt_copy_bytes(const Device& device, Plan plan, const BackendConfig& config);

}  // namespace warpfuse
