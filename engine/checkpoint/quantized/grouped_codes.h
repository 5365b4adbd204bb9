// What all layouts share: a weight is scale × (code - zero), with one of each for a block.
#pragma once

#include <cstdint>
#include <memory>

#include "checkpoint/quantized/scales.h"
#include "checkpoint/quantized/stored_module.h"
#include "quant/matrix.h"

namespace warpfuse {

// Views the module's tensors. A layout adds where its codes and zeros lie.
class GroupedCodes : public StoredCodes {
 public:
  explicit GroupedCodes(const StoredModule& module);

  void read(int first_row, int count, CodedRows to) const final;

  // Completes the format. It reads the zeros, which only a layout that is constructed can give.
  void detect_per_channel();

 protected:
  int rows() const { return header().rows; }
  int columns() const { return header().columns; }
  int bits() const { return bits_of(header().format.type); }
  int codes_per_word() const { return 32 / bits(); }
  const uint8_t* codes() const { return codes_; }

 private:
  // Gives [row][input], a byte each. Integer codes and their zeros are unsigned.
  virtual void unpack(int first_row, int count, uint8_t* to) const = 0;
  virtual int zero(int block, int group) const = 0;

  void sort_inputs(int count, uint8_t* codes) const;
  void read_scales(int first_row, int count, GroupScale* to) const;

  const uint8_t* codes_;
  Scales scales_;
  int block_rows_;
  int group_size_;  // the file's, which may span several of the format's
};

// A Layout's `open`.
template <class Reader, auto... kArguments>
std::shared_ptr<const StoredCodes> open_as(const StoredModule& module) {
  const auto reader = std::make_shared<Reader>(module, kArguments...);
  reader->detect_per_channel();
  return reader;
}

}  // namespace warpfuse
