// Moves the codes and scales of a quantised matrix into its panels, and back.
#pragma once

#include "cpu/packed_matrix.h"

namespace warpfuse::cpu {

// `source` has all of a panel's rows.
void pack_codes(CodedRows source, const PackedMatrix& panel);

// Gives the group of one row that starts at `column`.
void unpack_group(const PackedMatrix& matrix, int row, int column, CodedRows to);

}  // namespace warpfuse::cpu
