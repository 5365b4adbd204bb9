// What the machine and the environment say about GPUs, without starting CUDA.
#include <cstdlib>
#include <filesystem>
#include <stdexcept>
#include <string_view>

#include "core/error.h"
#include "cuda/runtime/cuda_device.h"

namespace warpfuse {

bool nvidia_gpu_present() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && (*visible == '\0' || std::string_view(visible) == "-1")) return false;
  std::error_code ignored;
  return std::filesystem::exists("/dev/nvidiactl", ignored) ||
         std::filesystem::exists("/usr/lib/wsl/lib/libcuda.so.1", ignored);
}

CudaOptions CudaOptions::from_environment() {
  CudaOptions options;
  const char* per_stage = std::getenv("WARPFUSE_LAUNCH_PER_STAGE");
  options.launch_per_stage = per_stage != nullptr && std::string_view(per_stage) == "1";
  if (const char* seconds = std::getenv("WARPFUSE_SPIN_SECONDS")) {
    char* end = nullptr;
    options.spin_seconds = std::strtod(seconds, &end);
    const bool in_range = options.spin_seconds > 0 && options.spin_seconds <= 1e6;
    if (*end != '\0' || !in_range) {
      fail<std::invalid_argument>("WARPFUSE_SPIN_SECONDS is \"", seconds,
                                  "\". Unset it, or give a number above 0 and at most 1000000");
    }
  }
  return options;
}

}  // namespace warpfuse
