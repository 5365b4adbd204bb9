// What the values of EngineOptions mean.
#pragma once

#include <warpfuse/engine.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/checkpoint.h"
#include "core/dtype.h"
#include "model/backend.h"
#include "model/recipe.h"

namespace warpfuse {

// Of the devices "cuda" and "cuda:N"; empty for any other.
std::optional<int> gpu_index(std::string_view device);

// Refuses whatever is wrong for every model and machine. The other calls rely on it.
void check_options(const EngineOptions& options);

std::unique_ptr<Device> choose_device(const EngineOptions& options);

// With the device "auto", the CPU takes the place of a GPU that cannot run this plan.
std::unique_ptr<Device> device_for(const Plan& plan, std::unique_ptr<Device> device,
                                   const EngineOptions& options);

// `stored` is the format of the checkpoint's layers.
WeightRecipe choose_recipe(const EngineOptions& options, WeightFormat stored, const Device& device);

// The type that the layers' weights are rounded to: FP32 if they are to be quantised, and unset if
// that is left to the checkpoint.
std::optional<DType> requested_weight_dtype(const EngineOptions& options);

// BackendConfig::dtype. `quantized` says that some weights are. It may read a checkpoint in FP32.
DType choose_dtype(const EngineOptions& options, const Checkpoint& checkpoint, bool quantized,
                   const Device& device);

// BackendConfig::fp8_cache, beside that type.
bool choose_fp8_cache(const EngineOptions& options, DType dtype, bool on_gpu);

void warn(const EngineOptions& options, const std::string& text);

}  // namespace warpfuse
