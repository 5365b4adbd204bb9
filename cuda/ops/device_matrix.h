// A caller's matrix in the engine's layout.
#pragma once

#include "cuda/ops/context.h"
#include "cuda/ops/gpu.h"

namespace warpfuse::cuda {

// Does not own its memory.
struct DeviceMatrix {
  PackedMatrix packed;  // has zeros up to whole blocks on both sides
  int outputs, inputs;
  DType dtype;  // of the elements, unless they are codes
  WeightFormat format;

  // Without memory.
  static DeviceMatrix of(int outputs, int inputs, DType dtype, WeightFormat format);

  size_t bytes() const { return packed.tiles * packed.tile_bytes(); }

  // Takes bytes() of memory, and packs values that are on the GPU into it.
  void fill(const OpsContext& context, void* memory, const TensorView& values);
  void fill(const OpsContext& context, void* memory, CodedRows codes);
};

class ResidentMatrix final : public ops::GpuWeights {
 public:
  ResidentMatrix(const OpsContext& context, const ops::Cpu& cpu, const ops::Weights& weights);
  ResidentMatrix(const ResidentMatrix&) = delete;
  ResidentMatrix& operator=(const ResidentMatrix&) = delete;
  ~ResidentMatrix() override;

  static const ResidentMatrix& of(const ops::GpuWeights& weights) {
    return static_cast<const ResidentMatrix&>(weights);
  }

  size_t bytes() const override { return matrix_.bytes(); }
  const DeviceMatrix& matrix() const { return matrix_; }

  ops::Weights download(const OpsContext& context, const ops::Cpu& cpu) const;

 private:
  int index_;  // of its GPU
  DeviceMatrix matrix_;
  DeviceMemory memory_;
};

}  // namespace warpfuse::cuda
