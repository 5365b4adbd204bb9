// How a quantised checkpoint declares that its activations are quantised too.
#include <cmath>

#include "quantized_folder.h"

namespace warpfuse::quantized_test {
namespace {

using testing::HasSubstr;

TEST_F(Quantized, InputsAreDeclaredOnlyInTheWeightsOwnCodes) {
  const auto declared = [&](const Specimen& specimen) { return open(specimen).declared_inputs(); };
  EXPECT_EQ(declared(w8a8(R"({"num_bits": 8})")), (RowQuantizer{QuantType::kInt8, 0.25F}));
  for (const char* inputs :
       {R"({"dynamic": true})", R"({"dynamic": "local"})", R"({"strategy": "token"})"}) {
    EXPECT_EQ(declared(w8a8(inputs)), RowQuantizer{QuantType::kInt8}) << inputs;
  }
  for (const char* inputs : {"null", R"({"num_bits": 4})", R"({"type": "float"})",
                             R"({"dynamic": true, "symmetric": false})",
                             R"({"dynamic": true, "strategy": "group", "group_size": 128})"}) {
    EXPECT_EQ(declared(w8a8(inputs)), RowQuantizer{}) << inputs;
  }
  Specimen w4a8 = packed();
  w4a8.settings = compressed("pack-quantized", R"("num_bits": 4, "group_size": 64)", "{}");
  EXPECT_EQ(declared(w4a8), RowQuantizer{});
  EXPECT_EQ(declared(gptq(8)), RowQuantizer{});

  Specimen floats = fp8();
  floats.tensors["input_scale"] = filled(1, 1, "BF16", float_to_bf16(3));
  EXPECT_EQ(declared(floats), RowQuantizer{}) << "its inputs have a scale for each block";
  floats.settings += R"(, "activation_scheme": "static")";
  EXPECT_EQ(declared(floats), (RowQuantizer{QuantType::kFp8, 3}));
}

TEST_F(Quantized, AStaticScaleMustBeSingleAndWithoutAZeroPointToBeUsed) {
  Specimen specimen = w8a8(R"({"symmetric": false})");
  for (const auto& [zero, scale] : {std::pair<int8_t, float>{0, 0.25F}, {-3, 0}}) {
    specimen.tensors["input_zero_point"] = filled(1, 1, "I8", zero);
    EXPECT_EQ(open(specimen).declared_inputs(),
              (zero == 0 ? RowQuantizer{QuantType::kInt8, scale} : RowQuantizer{}));
  }
  specimen = w8a8("{}");
  specimen.tensors["input_scale"] = filled(1, kColumns, "F32", 0.25F);
  EXPECT_EQ(open(specimen).declared_inputs(), RowQuantizer{});
  specimen.tensors.erase("input_scale");
  EXPECT_EQ(open(specimen).declared_inputs(), RowQuantizer{});
}

TEST_F(Quantized, AStaticScaleMustBeFiniteAndPositive) {
  Specimen specimen = w8a8("{}");
  for (const float scale : {0.F, -1.F, 1e-42F, INFINITY, NAN}) {
    specimen.tensors["input_scale"] = filled(1, 1, "F32", scale);
    EXPECT_THAT(read_error(specimen), HasSubstr(concat(R"(input_scale" holds )", scale)));
  }
  specimen.tensors["input_scale"] = {{1}, "U8"};
  EXPECT_THAT(read_error(specimen), HasSubstr(R"(input_scale" has the type U8)"));
}

TEST_F(Quantized, InputsStayExactIfAnotherSchemeThatFitsLeavesThemSo) {
  Specimen specimen = w8a8("{}");
  specimen.settings += R"(, "config_groups": {
      "a": {"weights": {"strategy": "channel"}, "input_activations": {"dynamic": true}},
      "b": {"weights": {"strategy": "channel"}}})";
  EXPECT_EQ(open(specimen).declared_inputs(), RowQuantizer{});
}

}  // namespace
}  // namespace warpfuse::quantized_test
