#include "cuda/runtime/cuda_device.h"

#include <algorithm>

#include "core/error.h"
#include "cuda/common/handles.h"
#include "cuda/gemm/gemm.h"
#include "cuda/runtime/backend.h"
#include "cuda/runtime/probe.h"
#include "cuda/runtime/resident_model.h"
#include "cuda/runtime/weights.h"

namespace warpfuse {
namespace cuda {
namespace {

constexpr int kOldestCapability = 8;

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

class CudaDevice final : public Device {
 public:
  CudaDevice(int index, const CudaOptions& options) : index_(index), options_(options) {
    if (const int count = count_gpus(); index < 0 || index >= count) {
      fail<DeviceError>("there is no device \"cuda:", index,
                        "\". Choose from \"cuda:0\" to \"cuda:", count - 1, '"');
    }
    check(cudaGetDeviceProperties(&gpu_, index), "reading the GPU's properties");
    if (gpu_.major < kOldestCapability || gpu_.cooperativeLaunch == 0) {
      fail<DeviceError>("the GPU is ", hardware(), ", and warpfuse needs sm_", kOldestCapability,
                        "0 (Ampere) or later with cooperative launch. Use the device \"cpu\"");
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
    options_.multiprocessors = at_most(options.multiprocessors, gpu_.multiProcessorCount);
    options_.shared_bytes = at_most(options.shared_bytes, gpu_.sharedMemPerBlockOptin);
  }

  std::string name() const override { return concat("cuda:", index_); }

  std::string description() const override {
    return concat(hardware(), ", ", gpu_.multiProcessorCount, " multiprocessors, kernels for sm_",
                  target_);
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

  bool holds(WeightFormat format, bool of_experts) const override {
    return cuda::holds(format, of_experts);
  }

  std::optional<double> own_bits(WeightFormat format) const override {
    const PackedMatrix block{nullptr, 1, 1, TileLayout::of(format, sizeof(uint16_t))};
    if (!block.layout.has_subscales()) return std::nullopt;
    return 8.0 * static_cast<double>(block.tile_bytes()) / kBlockElements;
  }

  double measure_bandwidth() const override {
    const DeviceScope scope(index_);
    return measure_read_bandwidth(std::min(size_t{4} << 30, free_bytes()),
                                  gpu_.multiProcessorCount);
  }

  int state_pages(const Plan& plan, const BackendConfig& config) const override {
    return PageLayout::state_pages(plan, config);
  }

  MemoryUse memory_for(const Plan& plan, const BackendConfig& config) const override {
    return ResidentModel::measure(plan, config);
  }

  std::unique_ptr<Backend> load(const Plan& plan, const BackendConfig& config) const override {
    const DeviceScope scope(index_);
    return load_backend(plan, config, index_, options_);
  }

 private:
  std::string hardware() const { return concat(gpu_.name, " (sm_", gpu_.major, gpu_.minor, ')'); }

  int index_;
  CudaOptions options_;
  cudaDeviceProp gpu_{};
  int target_ = 0;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Device> open_cuda_device(int index, const CudaOptions& options) {
  return std::make_unique<cuda::CudaDevice>(index, options);
}

}  // namespace warpfuse
