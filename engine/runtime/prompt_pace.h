// How many rows of a prompt a step can take without holding up the requests that share it.
#pragma once

#include <limits>
#include <vector>

#include "model/batch.h"
#include "model/plan.h"

namespace warpfuse {

// It counts multiply-adds, of which a row takes more the further into its sequence it lies.
class PromptPace {
 public:
  PromptPace() = default;  // sets no limit
  PromptPace(const Plan& plan, double step_work);

  int rows_at(int position, RowKind kind) const;

 private:
  struct Layer {
    int window;
    double position_work;  // for each position that a row sees
  };

  double step_work_ = std::numeric_limits<double>::infinity();
  double row_work_ = 1;
  std::vector<Layer> layers_;
};

}  // namespace warpfuse
