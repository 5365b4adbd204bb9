// The types of a GGUF file's tensors, and their conversion to the engine's formats without loss.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "quant/matrix.h"

namespace warpfuse::gguf {

struct StoredMatrix {
  Matrix matrix;
  size_t bytes = 0;
};

// The rows at the start of `data`, of the type that the format numbers `type`. A ModelError starts
// with `description`, and is thrown for a type that is not read and for too little data.
StoredMatrix view_rows(uint32_t type, std::span<const std::byte> data, int rows, int columns,
                       const std::string& description);

}  // namespace warpfuse::gguf
