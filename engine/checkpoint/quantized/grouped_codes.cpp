#include "checkpoint/quantized/grouped_codes.h"

#include <algorithm>
#include <vector>

#include "checkpoint/quantized/declared_inputs.h"
#include "checkpoint/quantized/input_order.h"

namespace warpfuse {
namespace {

// Enough to use a whole cache line of a transposed layout, and few enough to stay in the cache.
constexpr int kRowsAtOnce = 128;

}  // namespace

GroupedCodes::GroupedCodes(const StoredModule& module)
    : StoredCodes({module.rows, module.columns, module.scheme.format(module.columns),
                   read_input_order(module), read_declared_inputs(module)}),
      codes_(module.codes()),
      scales_(module),
      block_rows_(module.scheme.block_rows),
      group_size_(module.scheme.group_size) {}

void GroupedCodes::read(int first_row, int count, CodedRows to) const {
  const int64_t groups = header().format.groups(columns());
  for (int done = 0; done < count; done += kRowsAtOnce) {
    const int some = std::min(kRowsAtOnce, count - done);
    uint8_t* codes = to.codes + int64_t{done} * columns();
    unpack(first_row + done, some, codes);
    if (!header().input_order.empty()) sort_inputs(some, codes);
    read_scales(first_row + done, some, to.scales + done * groups);
  }
}

void GroupedCodes::detect_per_channel() {
  const WeightFormat format = header().format;
  if (bits() != 8 || format.group_size != kLargestGroup || group_size_ < columns()) return;
  const int blocks = ceil_div(rows(), block_rows_);
  for (int block = 0; format.type == QuantType::kInt8 && block < blocks; ++block) {
    if (zero(block, 0) != kMiddleCode) return;
  }
  mark_per_channel();
}

void GroupedCodes::sort_inputs(int count, uint8_t* codes) const {
  const std::span<const int32_t> order = header().input_order;
  std::vector<uint8_t> copy(order.size());
  const uint8_t* unsorted = copy.data();
  for (int row = 0; row < count; ++row) {
    std::copy_n(codes, copy.size(), copy.begin());
    for (const int32_t input : order) *codes++ = unsorted[input];
  }
}

void GroupedCodes::read_scales(int first_row, int count, GroupScale* to) const {
  const WeightFormat format = header().format;
  const int64_t groups = format.groups(columns());
  const int64_t repeats = group_size_ >= columns() ? groups : group_size_ / format.group_size;
  const int zero_steps = traits_of(format.type).zero_steps;
  for (int group = 0; group * repeats < groups; ++group) {
    const int64_t first = group * repeats;
    for (int row = 0; row < count; ++row) {
      const int block = (first_row + row) / block_rows_;
      std::fill_n(to + row * groups + first, std::min(repeats, groups - first),
                  GroupScale::of(scales_.at(block, group), zero(block, group) * zero_steps));
    }
  }
}

}  // namespace warpfuse
