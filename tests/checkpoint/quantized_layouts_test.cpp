// Quantised layouts at the level of bytes. tests/python/test_published*.py compare whole models.
#include "quantized_folder.h"

namespace warpfuse::quantized_test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

TEST_F(Quantized, AnySliceOfRowsReadsAsItDoesInTheWhole) {
  for (const Specimen& specimen : specimens()) {
    const Matrix matrix = open(specimen);
    const Rows whole(matrix);
    const int groups = matrix.format().groups(kColumns);
    for (const auto& [first, count] : {std::pair{3, 2}, {7, 131}, {47, 18}, {kRows - 1, 1}}) {
      const Rows slice(matrix.slice_rows(first, count));
      EXPECT_TRUE(std::equal(slice.codes.begin(), slice.codes.end(),
                             whole.codes.begin() + first * kColumns))
          << specimen.settings;
      EXPECT_TRUE(std::equal(slice.scales.begin(), slice.scales.end(),
                             whole.scales.begin() + first * groups))
          << specimen.settings;
    }
  }
}

TEST_F(Quantized, AwqInterleavesTheOutputsInAWord) {
  Specimen specimen = awq();
  specimen.tensors["qweight"] = filled(kColumns, ceil_div(kRows, 8), "I32", 0x75316420);
  specimen.tensors["qzeros"] = filled(kGroups, ceil_div(kRows, 8), "I32", 0x75316420);
  const Matrix matrix = open(specimen);
  for (int row = 0; row < 16; ++row) {
    const Rows rows(matrix.slice_rows(row, 1));
    EXPECT_THAT(rows.codes, Each(row % 8));
    EXPECT_EQ(rows.scales[0].zero(), row % 8 * traits_of(QuantType::kInt4).zero_steps);
  }
}

TEST_F(Quantized, AZeroOfNoughtBorrowsFromTheNextInGptqVersion1) {
  Specimen specimen = gptq();
  specimen.tensors["qzeros"] =
      filled(kGroups, ceil_div(kRows, 8), "I32", 0x0f008305U - 0x11111111U);
  const Rows rows(open(specimen));
  std::vector<int> zeros;
  for (int row = 0; row < 8; ++row) zeros.push_back(rows.scales[row * kGroups].zero() / 16);
  EXPECT_THAT(zeros, ElementsAre(5, 0, 3, 8, 0, 0, 15, 0));
}

TEST_F(Quantized, GroupsOfMinusOneMeanPlainOrderOnlyInCompressedTensors) {
  const TestTensor unset{{kColumns}, "I32", bytes_of(std::vector<int32_t>(kColumns, -1))};
  Specimen specimen = packed();
  specimen.tensors["weight_g_idx"] = unset;
  EXPECT_THAT(open(specimen).input_order(), IsEmpty());
  set_element(specimen.tensors["weight_g_idx"], kColumns - 1, int32_t{2});
  EXPECT_THAT(read_error(specimen), HasSubstr("in group -1"));
  specimen = gptq();
  specimen.tensors["g_idx"] = unset;
  EXPECT_THAT(read_error(specimen), HasSubstr("in group -1"));
}

TEST_F(Quantized, OnlyScatteredGroupsGiveAnInputOrder) {
  Specimen specimen = gptq();
  const Matrix scattered = open(specimen);
  ASSERT_EQ(scattered.input_order().size(), kColumns);
  for (int column = 0; column < kColumns; ++column) {
    EXPECT_EQ(scattered.input_order()[column] * 7 % kColumns / 64, column / 64);
  }
  specimen.tensors["g_idx"] = input_groups(false);
  EXPECT_THAT(open(specimen).input_order(), IsEmpty());
  specimen.tensors.erase("g_idx");
  specimen.settings += R"(, "static_groups": true)";
  EXPECT_THAT(open(specimen).input_order(), IsEmpty());
}

TEST_F(Quantized, TheFormatsGroupDividesTheFilesOrSpansTheRow) {
  for (const auto& [stored, held] :
       {std::pair{32, 32}, {96, 32}, {128, 128}, {1024, 512}, {170, 512}, {-1, 512}}) {
    Specimen specimen = awq();
    specimen.settings += concat(R"(, "group_size": )", stored);
    const int groups = stored < 0 ? 1 : ceil_div(kColumns, stored);
    specimen.tensors["qzeros"] = noise(groups, ceil_div(kRows, 8), "I32");
    specimen.tensors["scales"] = {{groups, kRows}};
    EXPECT_EQ(open(specimen).format(), (WeightFormat{QuantType::kInt4, held})) << stored;
  }
  Specimen specimen = awq();
  specimen.settings += R"(, "group_size": 150)";  // which spans only the model's width
  EXPECT_THAT(read_error(specimen), HasSubstr(R"(group_size" is 150, which is not supported)"));
}

TEST_F(Quantized, BytesWithOneScaleForARowAndMiddleZerosArePerChannel) {
  const auto per_channel = [&](const Specimen& specimen) {
    return open(specimen).format().per_channel;
  };
  EXPECT_TRUE(per_channel(w8a8("null")));
  Specimen asymmetric = signed_bytes();
  asymmetric.tensors["weight_zero_point"] = filled(kRows, 1, "I8", int8_t{0});
  EXPECT_TRUE(per_channel(asymmetric));
  set_element(asymmetric.tensors["weight_zero_point"], kRows - 1, int8_t{1});
  EXPECT_FALSE(per_channel(asymmetric));

  Specimen floats = fp8();
  EXPECT_FALSE(per_channel(floats));
  floats.settings += R"(, "weight_block_size": null)";
  floats.tensors["weight_scale_inv"] = {{1}};
  EXPECT_TRUE(per_channel(floats));
}

TEST_F(Quantized, TheStoredTypeIsThatOfTheOtherMatrices) {
  others_["model.embed_tokens.weight"].dtype = "F32";
  open(gptq());
  EXPECT_EQ(spec_.stored_dtype, DType::kBF16);
}

TEST_F(Quantized, StoredZerosCountWhateverTheConfigSays) {
  Specimen specimen = packed();
  const Rows declared(open(specimen));
  specimen.settings = compressed("pack-quantized", R"("num_bits": 4, "group_size": 64)");
  EXPECT_EQ(Rows(open(specimen)).scales, declared.scales);
}

}  // namespace
}  // namespace warpfuse::quantized_test
