// Seeded quantised matrices in memory, as a published checkpoint would give them.
#pragma once

#include <cstdint>
#include <vector>

#include "quant/matrix.h"

namespace warpfuse::test {

// Every finite code and every zero occurs, and scales have both signs where they can. The weights'
// root mean square is about 1 / √columns. No quantiser has a hand in it.
Matrix random_codes(const StoredCodes::Header& header, uint64_t seed);

// A permutation of 0 to count - 1.
std::vector<int32_t> random_order(int count, uint64_t seed);

}  // namespace warpfuse::test
