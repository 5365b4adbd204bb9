#include "cuda/runtime/cuda_device.h"

#include <algorithm>

#include "core/error.h"
#include "cuda/common/handles.h"
#include "cuda/common/limits.h"
#include "cuda/decode/shared_layout.h"
#include "cuda/gemm/gemm.h"
#include "cuda/runtime/backend.h"
#include "cuda/runtime/probe.h"
#include "cuda/runtime/resident_model.h"
#include "cuda/runtime/weights.h"

namespace warpfuse {
namespace cuda {
namespace {

constexpr int kOldestCapability = 75;

std::string version_text(int version) { return concat(version / 1000, '.', version % 1000 / 10); }

int count_gpus() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  const std::string needed = concat("a driver for CUDA ", CUDART_VERSION / 1000, ".0 or later");
  if (driver == 0) {
    fail<DeviceError>("no NVIDIA driver was found. Install ", needed,
                      ", or use the device \"cpu\"");
  }
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    fail<DeviceError>("the NVIDIA driver supports CUDA ", version_text(driver),
                      ", and this build needs ", needed,
                      ". Update the driver, or rebuild warpfuse with an older CUDA toolkit");
  }
  if (status == cudaErrorNoDevice) {
    fail<DeviceError>(
        "the NVIDIA driver sees no GPU. Check CUDA_VISIBLE_DEVICES, or use the device \"cpu\"");
  }
  if (status == cudaErrorInitializationError) {
    fail<DeviceError>(
        "CUDA could not start. It cannot in a process that was forked after its parent used CUDA: "
        "start workers with the \"spawn\" method");
  }
  check(status, "looking for GPUs");
  return count;
}

// FP32 takes plain kernels, which have no such limits.
std::optional<std::string> missing_on_sm75(const Plan& model, const BackendConfig& config) {
  if (config.dtype == DType::kF32) return std::nullopt;
  if (config.dtype == DType::kBF16) return "a model in bf16";
  if (config.fp8_cache) return "a KV cache in fp8";
  constexpr DecodeLimits kLimits = DecodeLimits::of(/*sm75=*/true);
  constexpr int kLargestHead = kLimits.head_chunks * kBlockColumns;
  std::optional<std::string> missing;
  for_each_plan(model, [&](const Plan& plan) {
    for (const Stage& stage : plan.stages) {
      if (std::holds_alternative<Route>(stage)) missing = "a mixture of experts";
      if (std::holds_alternative<Recurrence>(stage)) missing = "a recurrent model";
      const auto* attention = std::get_if<Attention>(&stage);
      if (attention == nullptr) continue;
      if (attention->shape.head_size > kLargestHead)
        missing = concat("a model with heads larger than ", kLargestHead);
      if (attention->block_size > kLimits.batch_rows)
        missing = concat("a drafter with blocks larger than ", kLimits.batch_rows);
    }
  });
  return missing;
}

class CudaDevice final : public Device {
 public:
  CudaDevice(int index, const CudaOptions& options) : index_(index), options_(options) {
    if (const int count = count_gpus(); index < 0 || index >= count) {
      fail<DeviceError>("there is no device \"cuda:", index,
                        "\". Choose from \"cuda:0\" to \"cuda:", count - 1, '"');
    }
    check(cudaGetDeviceProperties(&gpu_, index), "reading the GPU's properties");
    if (10 * gpu_.major + gpu_.minor < kOldestCapability || gpu_.cooperativeLaunch == 0) {
      fail<DeviceError>("the GPU is ", hardware(), ", and warpfuse needs sm_", kOldestCapability,
                        " (Turing) or later with cooperative launch. Use the device \"cpu\"");
    }
    const DeviceScope scope(index_);
    check(scope.status(), "starting the GPU");
    const cudaError_t status = load_probe(target_);
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion) {
      cudaGetLastError();
      fail<DeviceError>("this warpfuse has no code that the driver can run on ", hardware(),
                        ". Reinstall it from source on this machine");
    }
    check(status, "starting the GPU");

    const auto at_most = [](auto wish, auto limit) {
      return wish > 0 ? std::min(wish, limit) : limit;
    };
    multiprocessors_ = count_multiprocessors();
    options_.multiprocessors = at_most(options.multiprocessors, multiprocessors_);
    options_.shared_bytes = at_most(options.shared_bytes, most_shared_bytes());
  }

  std::string name() const override { return concat("cuda:", index_); }

  std::string description() const override {
    return concat(hardware(), ", ", multiprocessors_, " multiprocessors, kernels for sm_", target_);
  }

  size_t free_bytes() const override {
    const DeviceScope scope(index_);
    return free_device_bytes();
  }

  bool asynchronous() const override { return true; }

  bool quantizes_inputs() const override {
    const DeviceScope scope(index_);
    return has_sm90_kernels(make_stream().get());
  }

  bool has_bf16() const override { return target_ >= 80; }

  std::optional<std::string> lacks(const Plan& plan, const BackendConfig& config) const override {
    return target_ >= 80 ? std::nullopt : missing_on_sm75(plan, config);
  }

  bool holds(WeightFormat format) const override { return cuda::holds(format); }

  std::optional<double> own_bits(WeightFormat format) const override {
    const PackedMatrix block{nullptr, 1, 1, TileLayout::of(format, sizeof(uint16_t))};
    if (!block.layout.has_subscales()) return std::nullopt;
    return 8.0 * static_cast<double>(block.tile_bytes()) / kBlockElements;
  }

  double measure_bandwidth() const override {
    const DeviceScope scope(index_);
    return measure_read_bandwidth(std::min(size_t{4} << 30, free_bytes()), multiprocessors_);
  }

  int state_pages(const Plan& plan, const BackendConfig& config) const override {
    return PageLayout::state_pages(plan, config);
  }

  MemoryUse memory_for(const Plan& plan, const BackendConfig& config) const override {
    expect_to_run(plan, config);
    return ResidentModel::measure(plan, config);
  }

  std::unique_ptr<Backend> load(const Plan& plan, const BackendConfig& config) const override {
    expect_to_run(plan, config);
    const DeviceScope scope(index_);
    return load_backend(plan, config, index_, options_);
  }

 private:
  void expect_to_run(const Plan& plan, const BackendConfig& config) const {
    if (const std::optional<std::string> missing = lacks(plan, config)) {
      fail<DeviceError>(hardware(), " cannot run ", *missing,
                        ". Use the device \"cpu\", or the precision \"fp32\"");
    }
  }

  std::string hardware() const { return concat(gpu_.name, " (sm_", gpu_.major, gpu_.minor, ')'); }

  int index_;
  CudaOptions options_;
  cudaDeviceProp gpu_{};
  int multiprocessors_ = 0;
  int target_ = 0;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Device> open_cuda_device(int index, const CudaOptions& options) {
  return std::make_unique<cuda::CudaDevice>(index, options);
}

}  // namespace warpfuse
