#include "runtime/options.h"

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <initializer_list>
#include <optional>
#include <stdexcept>

#include "core/error.h"
#include "core/join.h"
#include "cpu/cpu_device.h"
#include "cuda/runtime/cuda_device.h"
#include "model/fp16_range.h"

namespace warpfuse {
namespace {

using std::invalid_argument;
using Names = std::initializer_list<std::string_view>;

constexpr int kMaxBatch = 4096;
constexpr int kMaxThreads = 1024;

void check_choice(std::string_view option, std::string_view value, Names choices) {
  if (std::ranges::count(choices, value) > 0) return;
  fail<invalid_argument>(option, " \"", value, "\" is unknown; use \"", join(choices, "\" or \""),
                         '"');
}

void check_count(std::string_view option, std::optional<int64_t> value,
                 std::optional<int64_t> most = {}) {
  if (!value) return;
  if (*value < 1) fail<invalid_argument>(option, " must be 1 or more, but is ", *value);
  if (most && *value > *most) {
    fail<invalid_argument>(option, " must be at most ", *most, ", but is ", *value);
  }
}

std::optional<DType> dtype_named(std::string_view name) {
  if (name == "fp32" || name == "float32") return DType::kF32;
  if (name == "fp16" || name == "float16") return DType::kF16;
  if (name == "bf16" || name == "bfloat16") return DType::kBF16;
  return std::nullopt;
}

void check_group_size(int size, std::string_view precision, std::string_view prefill) {
  if (quant_type_named(prefill) && (precision == prefill || precision == "auto")) {
    fail<invalid_argument>("group_size conflicts with prefill \"", prefill, "\" at precision \"",
                           precision, "\", since W8A8 prefill needs per-channel weights; ",
                           "leave group_size unset, or use prefill \"exact\"");
  }
  const std::optional<QuantType> type = quant_type_named(precision);
  if (!type) {
    fail<invalid_argument>(
        "group_size needs precision \"int8\", \"fp8\" or \"int4\", but that is \"", precision,
        "\"; set one of those, or leave group_size unset");
  }
  const bool takes_32 = traits_of(*type).smallest_group <= 32;
  if (size == 64 || size == 128 || (size == 32 && takes_32)) return;
  fail<invalid_argument>("group_size must be ", takes_32 ? "32, " : "", "64 or 128 in ", precision,
                         ", but is ", size);
}

// Unset, the checkpoint decides. Whoever asks for FP32 activations does not mean 8-bit ones.
std::optional<QuantType> choose_prefill_type(const EngineOptions& options, const Device& device) {
  const std::optional<QuantType> type = quant_type_named(options.prefill);
  if (type && !device.quantizes_inputs()) {
    fail<DeviceError>("prefill \"", options.prefill, "\" needs a Hopper GPU (H100 or H200) and a ",
                      "build for sm_90a, but ", device.name(), " is ", device.description(),
                      "; use prefill \"exact\", or device \"cpu\"");
  }
  if (type) return type;
  const bool follows_checkpoint = options.prefill == "auto" &&
                                  dtype_named(options.dtype) != DType::kF32 &&
                                  device.quantizes_inputs();
  return follows_checkpoint ? std::nullopt : std::optional(QuantType::kNone);
}

}  // namespace

std::optional<int> gpu_index(std::string_view device) {
  constexpr std::string_view kPrefix = "cuda:";
  if (device == "cuda") return 0;
  if (!device.starts_with(kPrefix)) return std::nullopt;
  int index = 0;
  const char* last = device.data() + device.size();
  const auto [end, error] = std::from_chars(device.data() + kPrefix.size(), last, index);
  if (error != std::errc() || end != last || index < 0) return std::nullopt;
  return index;
}

void check_options(const EngineOptions& options) {
  if (options.device != "auto" && options.device != "cpu" && !gpu_index(options.device)) {
    fail<invalid_argument>("device \"", options.device, "\" is unknown; use \"auto\", \"cpu\", ",
                           "\"cuda\", or a GPU's number as in \"cuda:0\"");
  }
  if (!dtype_named(options.precision)) {
    check_choice("precision", options.precision,
                 {"auto", "fp32", "fp16", "bf16", "int8", "fp8", "int4"});
  }
  if (!dtype_named(options.dtype))
    check_choice("dtype", options.dtype, {"auto", "fp32", "fp16", "bf16"});
  check_choice("prefill", options.prefill, {"auto", "exact", "fp8", "int8"});
  check_choice("kv_cache_dtype", options.kv_cache_dtype, {"auto", "fp8"});
  if (dtype_named(options.precision) && options.dtype != "auto" &&
      dtype_named(options.precision) != dtype_named(options.dtype)) {
    fail<invalid_argument>("dtype \"", options.dtype, "\" conflicts with precision \"",
                           options.precision, "\", since unquantised weights compute in their own ",
                           "type; set only one of the two");
  }
  if (options.group_size) check_group_size(*options.group_size, options.precision, options.prefill);
  check_count("max_context", options.max_context);
  check_count("max_batch", options.max_batch, kMaxBatch);
  check_count("kv_cache_tokens", options.kv_cache_tokens);
  check_count("threads", options.threads, kMaxThreads);
  if (const int tokens = options.speculate.value_or(0); tokens < 0 || tokens > kMaxDraftTokens) {
    fail<invalid_argument>("speculate must be from 0 to ", kMaxDraftTokens, ", but is ", tokens);
  }
}

std::unique_ptr<Device> choose_device(const EngineOptions& options) {
  if (const auto index = gpu_index(options.device)) return open_cuda_device(*index);
  if (options.device == "auto" && nvidia_gpu_present()) {
    try {
      return open_cuda_device(0);
    } catch (const DeviceError& error) {
      warn(options, concat("running on the CPU, since the GPU is unusable: ", error.what()));
    }
  }
  return open_cpu_device(options.threads.value_or(0));
}

std::unique_ptr<Device> device_for(const Plan& plan, std::unique_ptr<Device> device,
                                   const EngineOptions& options) {
  const BackendConfig config{
      .dtype =
          dtype_named(options.precision).value_or(dtype_named(options.dtype).value_or(DType::kF16)),
      .fp8_cache = options.kv_cache_dtype == "fp8"};
  const std::optional<std::string> missing = device->lacks(plan, config);
  if (!missing || options.device != "auto") return device;
  warn(options, concat("running on the CPU, since the GPU cannot run ", *missing));
  return open_cpu_device(options.threads.value_or(0));
}

WeightRecipe choose_recipe(const EngineOptions& options, WeightFormat stored,
                           const Device& device) {
  const std::optional<QuantType> prefill = choose_prefill_type(options, device);
  if (options.precision == "auto") {
    // Weights in the prompts' type spare a second copy.
    return {.type = stored.quantized() ? std::nullopt : quant_type_named(options.prefill),
            .prefill_type = prefill,
            .device = &device};
  }
  const QuantType type = quant_type_named(options.precision).value_or(QuantType::kNone);
  if (type == stored.type && options.group_size && options.group_size != stored.group_size) {
    fail<invalid_argument>("group_size is ", *options.group_size, ", but the model's layers are ",
                           "already ", name_of(type), " in groups of ", stored.group_size,
                           "; leave it unset, or load the unquantised model");
  }
  return {type, options.group_size, prefill, &device};
}

std::optional<DType> requested_weight_dtype(const EngineOptions& options) {
  if (options.precision != "auto") return dtype_named(options.precision).value_or(DType::kF32);
  return quant_type_named(options.prefill) ? DType::kF32 : dtype_named(options.dtype);
}

DType choose_dtype(const EngineOptions& options, const Checkpoint& checkpoint, bool quantized,
                   const Device& device) {
  const ModelSpec& spec = checkpoint.spec;
  const bool on_gpu = device.is_gpu();
  std::optional<DType> dtype = dtype_named(options.precision);
  if (!dtype) dtype = dtype_named(options.dtype);
  if (!dtype) {
    if (!quantized && !on_gpu && spec.stored_dtype == DType::kF32) return DType::kF32;
    if (!device.has_bf16()) return DType::kF16;  // in which an overflow is an error
    return spec.overflows_fp16
               ? DType::kBF16
               : safe_16_bit_dtype(spec, options.threads.value_or(0), checkpoint.shed);
  }
  if (dtype == DType::kBF16 && !device.has_bf16()) {
    fail<invalid_argument>(device.description(), " cannot compute in \"bf16\"; use \"fp16\" or ",
                           "\"auto\", or device \"cpu\"");
  }
  if (!on_gpu || dtype != DType::kF32) return *dtype;
  if (quantized) {
    fail<invalid_argument>("dtype \"fp32\" with quantised weights runs only on the CPU; use dtype ",
                           "\"fp16\" or \"bf16\", device \"cpu\", or precision \"fp32\"");
  }
  if (quant_type_named(options.prefill)) {
    fail<invalid_argument>("prefill \"", options.prefill,
                           "\" with precision \"fp32\" runs only on the CPU; ",
                           "use another precision, device \"cpu\", or prefill \"exact\"");
  }
  return *dtype;
}

bool choose_fp8_cache(const EngineOptions& options, DType dtype, bool on_gpu) {
  const bool fp8 = options.kv_cache_dtype == "fp8";
  if (fp8 && on_gpu && dtype == DType::kF32) {
    fail<invalid_argument>("kv_cache_dtype \"fp8\" with precision \"fp32\" runs only on the CPU; ",
                           "use another precision, device \"cpu\", or kv_cache_dtype \"auto\"");
  }
  return fp8;
}

void warn(const EngineOptions& options, const std::string& text) {
  if (options.warn) return options.warn(text);
  std::fprintf(stderr, "warpfuse: warning: %s\n", text.c_str());
}

}  // namespace warpfuse
