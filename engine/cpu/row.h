// One token of a batch.
#pragma once

#include <cstdint>

#include "model/batch.h"

namespace warpfuse::cpu {

struct Row {
  int32_t token;
  int position;
  const int32_t* pages;
  RowKind kind = RowKind::kPrompt;
};

}  // namespace warpfuse::cpu
