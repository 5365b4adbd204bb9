#include <cstdlib>
#include <filesystem>
#include <string_view>

#include "cuda/cuda_device.h"

namespace warpfuse {

bool nvidia_gpu_present() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && (*visible == '\0' || std::string_view(visible) == "-1")) return false;
  std::error_code ignored;
  return std::filesystem::exists("/dev/nvidiactl", ignored) ||
         std::filesystem::exists("/usr/lib/wsl/lib/libcuda.so.1", ignored);
}

}  // namespace warpfuse
