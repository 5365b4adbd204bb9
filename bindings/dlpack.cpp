// Reading a DLPack capsule. It is left unconsumed, so it keeps its array alive and then frees it.
#include <pybind11/stl.h>

#include <cstdint>
#include <vector>

#include "bindings/bindings.h"
#include "core/error.h"

namespace py = pybind11;

namespace warpfuse {
namespace {

// The protocol's binary interface, the same from version 0.2 to every 1.x.
struct PackedTensor {
  std::byte* data;
  int32_t device_type;
  int32_t device_index;
  int32_t axes;
  uint8_t type_code;
  uint8_t type_bits;
  uint16_t type_lanes;
  const int64_t* shape;
  const int64_t* strides;  // in elements; null if it is row-major
  uint64_t byte_offset;
};

struct VersionedTensor {
  static constexpr uint64_t kReadOnly = 1;
  static constexpr uint64_t kCopied = 2;

  uint32_t major_version;
  uint32_t minor_version;
  void* owner;
  void (*release)(VersionedTensor*);
  uint64_t flags;
  PackedTensor tensor;
};

struct ArrayView {
  uintptr_t address;
  int device_type, device_index;
  std::string dtype;
  std::vector<int64_t> shape, strides;
  bool writable;
};

std::string dtype_of(const PackedTensor& tensor) {
  constexpr const char* kKinds[] = {"int", "uint", "float", "handle", "bfloat", "complex"};
  constexpr int kBool = 6;
  if (tensor.type_code == kBool) return "bool";
  const char* kind = tensor.type_code < kBool ? kKinds[tensor.type_code] : "minifloat";
  const std::string name = kind + std::to_string(tensor.type_bits);
  return tensor.type_lanes == 1 ? name : concat(name, "x", tensor.type_lanes);
}

ArrayView view_of(const PackedTensor& tensor, bool writable) {
  std::vector<int64_t> strides(tensor.axes, 1);
  for (int axis = tensor.axes - 1; axis > 0; --axis) {
    strides[axis - 1] = strides[axis] * tensor.shape[axis];
  }
  if (tensor.strides != nullptr) strides.assign(tensor.strides, tensor.strides + tensor.axes);
  return {.address = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset,
          .device_type = tensor.device_type,
          .device_index = tensor.device_index,
          .dtype = dtype_of(tensor),
          .shape = {tensor.shape, tensor.shape + tensor.axes},
          .strides = std::move(strides),
          .writable = writable};
}

ArrayView read_capsule(const py::capsule& capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {
    return view_of(*capsule.get_pointer<PackedTensor>(), /*writable=*/true);
  }
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned") != 0) {
    const auto& exported = *capsule.get_pointer<VersionedTensor>();
    constexpr uint64_t kNotWritable = VersionedTensor::kReadOnly | VersionedTensor::kCopied;
    if (exported.major_version == 1) {
      return view_of(exported.tensor, (exported.flags & kNotWritable) == 0);
    }
  }
  throw py::buffer_error("it gave no unused DLPack capsule of version 0 or 1");
}

}  // namespace

void bind_dlpack(py::module_& module) {
  py::class_<ArrayView>(module, "ArrayView")
      .def(py::init(&read_capsule))
      .def_readonly("address", &ArrayView::address)
      .def_readonly("device_type", &ArrayView::device_type)
      .def_readonly("device_index", &ArrayView::device_index)
      .def_readonly("dtype", &ArrayView::dtype)
      .def_readonly("shape", &ArrayView::shape)
      .def_readonly("strides", &ArrayView::strides)
      .def_readonly("writable", &ArrayView::writable);
}

}  // namespace warpfuse
