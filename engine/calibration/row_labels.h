// Which stored tensor each row of a Linear comes from, however its family cuts or reorders them.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/stored_tensors.h"

namespace warpfuse::calibration {

// A family that reads from here gets, for each matrix but the head, rows that start with their own
// number in place of their weights.
class RowLabels final : public StoredTensors {
 public:
  struct Stored {
    std::string name;  // of the tensor, which may be a stack of such matrices
    Matrix weight;
  };
  struct Origin {
    const Stored* matrix;
    int row;
  };

  using StoredTensors::StoredTensors;

  Matrix adapted(const std::string& module, Matrix weight) override;
  std::vector<Matrix> matrices(const MatrixStack& stack) override;

  // `part` is made of the matrices that those gave.
  Origin origin_of(const Matrix& part, int row = 0) const;

 private:
  Matrix label(Stored stored);

  std::map<uint32_t, Stored> by_first_label_;
  uint32_t next_label_ = 0;
};

}  // namespace warpfuse::calibration
