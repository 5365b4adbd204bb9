#include "cuda/common/tensor_map.h"

#include "core/error.h"
#include "cuda/common/handles.h"

namespace warpfuse::cuda {
namespace {

CUtensorMap encode(const TensorShape& shape, CUtensorMapDataType type, CUtensorMapSwizzle swizzle) {
  static const auto encoder = WARPFUSE_DRIVER(cuTensorMapEncodeTiled);
  constexpr std::array<uint32_t, 4> kDense{1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encoder(&map, type, shape.axes(), const_cast<void*>(shape.data), shape.sizes.data(),
              shape.strides.data(), shape.box.data(), kDense.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
              swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    fail<DeviceError>("the driver refused a tensor map, with error ", static_cast<int>(status));
  return map;
}

}  // namespace

CUtensorMap map_swizzled(const TensorShape& shape) {
  return encode(shape, CU_TENSOR_MAP_DATA_TYPE_UINT16, CU_TENSOR_MAP_SWIZZLE_128B);
}

CUtensorMap map_plain(const TensorShape& shape) {
  return encode(shape, CU_TENSOR_MAP_DATA_TYPE_UINT64, CU_TENSOR_MAP_SWIZZLE_NONE);
}

}  // namespace warpfuse::cuda
