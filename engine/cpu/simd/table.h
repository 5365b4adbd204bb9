// All kernels, for the instruction set of the file that includes this. See simd/prelude.h.
#pragma once

#include "cpu/simd/attention.h"
#include "cpu/simd/attention_gradients.h"
#include "cpu/simd/conversion.h"
#include "cpu/simd/delta_rule.h"
#include "cpu/simd/norm.h"
#include "cpu/simd/product.h"
#include "cpu/simd/sampling.h"
#include "cpu/simd/softmax.h"

namespace warpfuse::cpu {
namespace {

constexpr Kernels table_named(const char* name) {
  return {
      .name = name,
      .widen_row = widen_row,
      .narrow_row = narrow_row,
      .normalize = normalize,
      .activate_row = activate_row,
      .softmax = softmax,
      .gate_row = gate_row,
      .cap_row = cap_row,
      .prepare = prepare,
      .multiply = multiply,
      .append = append,
      .attend = attend,
      .add_gradients = add_gradients,
      .apply_delta_rule = apply_delta_rule,
      .find_peak = find_peak,
      .find_at_least = find_at_least,
      .sum_exponentials = sum_exponentials,
      .fill_masses = fill_masses,
      .cutoff = cutoff_by_radix,
      .gumbel_max = gumbel_max,
  };
}

}  // namespace
}  // namespace warpfuse::cpu
