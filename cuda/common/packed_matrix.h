// A matrix in device memory, and where its codes and scales lie if it is quantised.
// A quantised tile is a run of groups, each with its scales for the tile's 16 outputs and then its
// blocks of codes. Groups of half a block lie in twos: both sets of scales, and then the block.
// MXFP4's scales are bytes, of which each pair of outputs has a word: [half of the block][output].
// With subscales every block has a set of words that hold those, and then a set of its group's
// scales, or two for groups of half a block.
//
// A block's codes lie as the MMA's A operand wants them: word w of lane l is word 32w + l. Codes of
// 2, 5 or 6 bits lie as those of 4 do, and then come one or two words of any high bits.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <iterator>

#include "cuda/common/layout.h"
#include "quant/format.h"

namespace warpfuse::cuda {

inline constexpr int kScaleSetBytes = kBlockRows * sizeof(GroupScale);

// A stored type is one that only a checkpoint brings: the engine never quantises to it. Every
// kernel takes floats and kQuantTypes, and these flags say which stored types it adds.
enum StoredTypes : unsigned {
  kSubscaled = 1U << 0,    // GGUF's K-quants, and NVFP4
  kMicroscaled = 1U << 1,  // MXFP4
  kAllStored = kSubscaled | kMicroscaled,
};

WARPFUSE_HOST_DEVICE constexpr bool is_among(QuantType type, unsigned stored_types) {
  const QuantTraits traits = traits_of(type);
  if (traits.subgroup == 0)
    return traits.scales == ScaleKind::kGroup || (stored_types & kMicroscaled) != 0;
  return (stored_types & kSubscaled) != 0;
}

// The bits that a code takes in a block.
WARPFUSE_HOST_DEVICE constexpr int packed_bits(QuantType type) {
  return bits_of(type) < 4 ? 4 : bits_of(type);
}

// The subscales that one output has in a block. They share a word equally.
WARPFUSE_HOST_DEVICE constexpr int block_subscales(QuantType type) {
  return kBlockColumns / traits_of(type).subgroup * traits_of(type).subscales();
}

// Of the types with subscales, only this one's kernels take groups of half a block, since their
// second scale costs time. It holds GGUF's Q4_1 as well as its Q5_1.
inline constexpr QuantType kTypeOfHalfGroups = QuantType::kQ5K;

// The most sets of scales that a block has. A type with subscales always has so many, except that
// kTypeOfHalfGroups has two where a group spans the block.
WARPFUSE_HOST_DEVICE constexpr int most_scale_sets(QuantType type) {
  return type == kTypeOfHalfGroups ? 3 : 2;
}

// As Device::holds().
constexpr bool holds(WeightFormat format) {
  const int subgroup = traits_of(format.type).subgroup;
  return subgroup == 0 || format.group_size >= kBlockColumns ||
         subgroup == traits_of(kTypeOfHalfGroups).subgroup;
}

// By a comparison, where the traits would be a table in global memory.
WARPFUSE_HOST_DEVICE constexpr bool is_stored_type(QuantType type) {
  return type > QuantType::kInt4;
}
static_assert(static_cast<int>(QuantType::kInt4) == 3 && std::size(kQuantTypes) == 3,
              "with_packed_type() lists them");

template <unsigned kStored, class Visitor>
struct StoredTypeVisitor {
  Visitor& visit;

  WARPFUSE_DISPATCH
  template <QuantType kType>
  WARPFUSE_HOST_DEVICE void operator()() const {
    if constexpr (is_stored_type(kType) && is_among(kType, kStored))
      return visit.template operator()<kType>();
    __builtin_unreachable();
  }
};

// As with_quant_type(), for floats, kQuantTypes and the stored types in kStored.
WARPFUSE_DISPATCH
template <unsigned kStored = 0, class Visitor>
WARPFUSE_HOST_DEVICE void with_packed_type(QuantType type, Visitor visit) {
  if constexpr (kStored != 0) {
    if (is_stored_type(type))
      return with_quant_type(type, StoredTypeVisitor<kStored, Visitor>{visit});
  }
  switch (type) {
    case QuantType::kNone:
      return visit.template operator()<QuantType::kNone>();
    case QuantType::kInt8:
      return visit.template operator()<QuantType::kInt8>();
    case QuantType::kFp8:
      return visit.template operator()<QuantType::kFp8>();
    case QuantType::kInt4:
      return visit.template operator()<QuantType::kInt4>();
    default:
      __builtin_unreachable();
  }
}

// An MMA's operand holds a type's levels divided by this power of two, as dequantize.cuh makes
// them.
WARPFUSE_HOST_DEVICE constexpr float level_divisor(QuantType type, bool in_fp16) {
  switch (traits_of(type).kind) {
    case CodeKind::kInteger:
      return in_fp16 ? 512 : 64;
    case CodeKind::kE4m3:
      return in_fp16 ? 256 : 1;
    case CodeKind::kNone:
    case CodeKind::kE2m1:
      return 1;
  }
  __builtin_unreachable();
}

WARPFUSE_HOST_DEVICE constexpr bool has_minima(QuantType type) {
  return traits_of(type).scales == ScaleKind::kAffine;
}

WARPFUSE_HOST_DEVICE constexpr int middle_code(QuantType type) { return 1 << (bits_of(type) - 1); }

// The zero point of an integer type with subscales.
WARPFUSE_HOST_DEVICE constexpr int zero_code(QuantType type) {
  return has_minima(type) ? 0 : middle_code(type);
}

// Offsets count bytes from the start of a tile, or of any group.
struct TileLayout {
  QuantType type;
  uint8_t group_shift;   // log2 of a group's blocks
  uint16_t scale_bytes;  // ahead of them
  int block_bytes;

  // `float_bytes` is the size of an element that is not quantised.
  static TileLayout of(WeightFormat format, size_t float_bytes) {
    if (!format.quantized())
      return {QuantType::kNone, 0, 0, static_cast<int>(kBlockElements * float_bytes)};
    if (traits_of(format.type).subgroup > 0) {
      const QuantType type = format.group_size < kBlockColumns ? kTypeOfHalfGroups : format.type;
      const int sets = 1 + ceil_div(kBlockColumns, format.group_size);
      return {type, 0, static_cast<uint16_t>(sets * kScaleSetBytes),
              kBlockElements * packed_bits(type) / 8};
    }
    const unsigned blocks = ceil_div(format.group_size, kBlockColumns);
    const int set_bytes = kBlockRows * traits_of(format.type).group_scale_bytes();
    return {format.type, static_cast<uint8_t>(std::countr_zero(blocks)),
            static_cast<uint16_t>(ceil_div(kBlockColumns, format.group_size) * set_bytes),
            kBlockElements * bits_of(format.type) / 8};
  }

  // For a type that is known only at run time, packed_bits() would read a table in global memory.
  WARPFUSE_HOST_DEVICE int bits() const { return block_bytes / (kBlockElements / 8); }
  WARPFUSE_HOST_DEVICE bool has_several_sets() const { return scale_bytes > kScaleSetBytes; }

  WARPFUSE_HOST_DEVICE bool has_subscales() const {
    return is_stored_type(type) && has_several_sets();
  }
  WARPFUSE_HOST_DEVICE int group_size() const {
    return scale_bytes == kScaleSetBytes ? kBlockColumns << group_shift : kBlockColumns / 2;
  }

  WARPFUSE_HOST_DEVICE int block_offset(int block) const {
    return block * block_bytes + ((block >> group_shift) + 1) * scale_bytes;
  }
  WARPFUSE_HOST_DEVICE int scales_offset(int block) const {
    return (block >> group_shift) * ((block_bytes << group_shift) + scale_bytes);
  }
  // These two count from the block's first set of scales: to its last set, and to a column's.
  WARPFUSE_HOST_DEVICE int last_set() const { return scale_bytes - kScaleSetBytes; }
  WARPFUSE_HOST_DEVICE int set_offset(int column) const {
    return column >= kBlockColumns / 2 ? last_set() : 0;
  }
  WARPFUSE_HOST_DEVICE int bytes(int blocks) const {
    return block_offset(blocks - 1) + block_bytes;
  }
};

struct CodePlace {
  uint32_t* word;
  int shift;  // in bits
};

struct PackedMatrix {
  void* data;
  int tiles;
  int blocks;  // per tile
  TileLayout layout;

  WARPFUSE_HOST_DEVICE int padded_inputs() const { return blocks * kBlockColumns; }
  WARPFUSE_HOST_DEVICE size_t tile_bytes() const { return layout.bytes(blocks); }
  WARPFUSE_HOST_DEVICE std::byte* tile(int index) const {
    return static_cast<std::byte*>(data) + index * tile_bytes();
  }

  WARPFUSE_HOST_DEVICE GroupScale* scale_of(unsigned output, unsigned input) const {
    std::byte* set = tile(output / kBlockRows) + layout.scales_offset(input / kBlockColumns) +
                     layout.set_offset(input % kBlockColumns);
    return reinterpret_cast<GroupScale*>(set) + output % kBlockRows;
  }

  // A type with subscales uses these two in place of scale_of().
  WARPFUSE_HOST_DEVICE uint32_t* subscales_of(unsigned output, unsigned input) const {
    std::byte* set = tile(output / kBlockRows) + layout.scales_offset(input / kBlockColumns);
    return reinterpret_cast<uint32_t*>(set) + output % kBlockRows;
  }
  WARPFUSE_HOST_DEVICE GroupScale* group_scale_of(unsigned output, unsigned input) const {
    return scale_of(output, input) + (input % kBlockColumns < kSmallestGroup ? kBlockRows : 0);
  }

  // In MXFP4.
  WARPFUSE_HOST_DEVICE uint8_t* e8m0_of(unsigned output, unsigned input) const {
    std::byte* words = tile(output / kBlockRows) + layout.scales_offset(input / kBlockColumns);
    const int half = input % kBlockColumns / kSmallestGroup;
    return reinterpret_cast<uint8_t*>(words) + output % kBlockRows / 2 * 4 + 2 * half + output % 2;
  }

  // In a step of 16 inputs, lane 4p + t has inputs 2t, 2t + 1, 2t + 8 and 2t + 9 of pair p. In
  // 8 bits each output has a word of them. In 4 bits they share one, with the even inputs in its
  // low half and the first output in the low nibbles.
  WARPFUSE_HOST_DEVICE CodePlace code_of(unsigned output, unsigned input) const {
    std::byte* block = tile(output / kBlockRows) + layout.block_offset(input / kBlockColumns);
    uint32_t* lane =
        reinterpret_cast<uint32_t*>(block) + output % kBlockRows / 2 * 4 + input % 8 / 2;
    const int step = input % kBlockColumns / 16;
    const int second = output % 2;
    const int odd = input % 2;
    const int right = input / 8 % 2;
    if (layout.bits() < 8) return {lane + 32 * step, 16 * odd + 8 * right + 4 * second};
    return {lane + 32 * (2 * step + second), 16 * right + 8 * odd};
  }

  // Of a code of 5 or 6 bits: in the same byte of its word as the low bits are of theirs.
  WARPFUSE_HOST_DEVICE CodePlace high_bits_of(unsigned output, unsigned input) const {
    const int step = input % kBlockColumns / 16;
    const int bit = (2 * step + output % 2) * (layout.bits() - 4);
    const auto [word, shift] = code_of(output, input);
    return {word + 32 * (kBlockSteps - step + bit / 8), shift / 8 * 8 + bit % 8};
  }

  // Only for kQuantTypes.
  WARPFUSE_HOST_DEVICE float dequantize(int output, int input) const {
    const auto [word, shift] = code_of(output, input);
    const GroupScale group = *scale_of(output, input);
    const uint32_t code = *word >> shift & ((1U << layout.bits()) - 1);
    float weight = 0;
    with_packed_type(layout.type,
                     [&]<QuantType kType>() { weight = weight_of(kType, code, group); });
    return weight;
  }
};

}  // namespace warpfuse::cuda
