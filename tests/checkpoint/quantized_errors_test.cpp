// Quantised checkpoints that are damaged, or in a layout that is not supported.
#include "quantized_folder.h"

namespace warpfuse::quantized_test {
namespace {

using testing::HasSubstr;

TEST_F(Quantized, SymmetricZerosOfTheOtherGptqVersionAreRefused) {
  const auto error = [&](int bits, uint32_t word, std::string_view settings) {
    Specimen specimen = gptq(bits);
    specimen.settings += concat(", ", settings);
    specimen.tensors["qzeros"] = filled(kGroups, ceil_div(kRows, 32 / bits), "I32", word);
    return read_error(specimen);
  };
  EXPECT_THAT(error(4, 0x88888888, R"("sym": true)"), HasSubstr(R"(format" to "gptq_v2")"));
  EXPECT_THAT(error(8, 0x7f7f7f7f, R"("format": "gptq_v2")"), HasSubstr(R"(format" to "gptq")"));
  EXPECT_EQ(error(4, 0x77777777, R"("sym": true)"), "no error");
  EXPECT_EQ(error(8, 0x80808080, R"("format": "gptq_v2")"), "no error");
  EXPECT_EQ(error(4, 0x88888888, R"("sym": false)"), "no error");
  EXPECT_EQ(error(4, 0x38888888, R"("sym": true)"), "no error");
}

TEST_F(Quantized, AMissingMisshapenOrMistypedTensorIsNamed) {
  for (const Specimen& specimen : specimens()) {
    for (const auto& [name, tensor] : specimen.tensors) {
      const auto expect_named = [&](const Specimen& broken, std::string_view problem) {
        EXPECT_THAT(read_error(broken), HasSubstr(concat(kModule, name, '"', problem)));
      };
      Specimen broken = specimen;
      broken.tensors[name].shape.back() += 1;
      expect_named(broken, " has the shape");
      broken.tensors[name] = {tensor.shape, "U8"};
      expect_named(broken, " has the type U8");
      broken.tensors[name] = {tensor.shape, tensor.dtype, "abcd"};
      expect_named(broken, " has 4 bytes");
      broken.tensors.erase(name);
      expect_named(broken, ", which config.json calls for");
    }
  }
}

TEST_F(Quantized, GroupsThatAreOutOfRangeOrUnevenAreRefused) {
  for (const auto& [group, message] :
       std::map<int32_t, std::string>{{-1, "puts input 5 in group -1, but the groups are 0 to 2"},
                                      {3, "puts input 5 in group 3"},
                                      {1, "more than 64 inputs in group 1"},
                                      {2, "more than 37 inputs in group 2"}}) {
    Specimen specimen = gptq();
    set_element(specimen.tensors["g_idx"], 5, group);
    EXPECT_THAT(read_error(specimen), HasSubstr(message));
  }
}

TEST_F(Quantized, ScalesThatAreNotFiniteAreRefused) {
  Specimen specimen = fp8();
  for (const uint32_t bits : {0x7f800000U, 0xff800000U, 0x7fffffffU, 0x7f7fffffU}) {
    specimen.tensors["weight_scale_inv"] = filled(3, kGroups, "F32", 1.0F);
    set_element(specimen.tensors["weight_scale_inv"], 8, bits);
    EXPECT_THAT(read_error(specimen), HasSubstr("at element 8, which cannot be a scale"));
  }
  specimen.tensors["weight_scale_inv"] = filled(3, kGroups, "F8_E8M0", uint8_t{0xff});
  EXPECT_THAT(read_error(specimen), HasSubstr("cannot be a scale"));
}

TEST_F(Quantized, Fp8NansAreRefused) {
  for (const uint8_t nan : {0x7f, 0xff}) {
    Specimen specimen = fp8();
    set_element(specimen.tensors["weight"], kRows * kColumns - 1, nan);
    EXPECT_THAT(read_error(specimen), HasSubstr(R"(weight" holds a NaN in row 138)"));
  }
}

TEST_F(Quantized, UnpackedZerosMustFitTheCodes) {
  Specimen specimen = packed();
  specimen.tensors["weight_zero_point"] = filled(kRows, kGroups, "I8", int8_t{-8});
  EXPECT_EQ(Rows(open(specimen)).scales.back().zero(), 0);
  set_element(specimen.tensors["weight_zero_point"], 9, int8_t{8});
  EXPECT_THAT(read_error(specimen), HasSubstr("holds 8, which does not fit 4 bits"));
}

TEST_F(Quantized, SchemesThatTheTensorsCannotTellApartAreRefused) {
  Specimen specimen = awq();
  specimen.settings += R"(, "group_size": 128, "dynamic": {".*up_proj": {"group_size": 96}})";
  specimen.tensors["qzeros"] = noise(2, ceil_div(kRows, 8), "I32");
  specimen.tensors["scales"] = {{2, kRows}};
  EXPECT_THAT(read_error(specimen), HasSubstr("as many scales as another"));
}

TEST_F(Quantized, AQuantisedEmbeddingIsRefused) {
  others_["model.embed_tokens.weight_scale"] = {{11, 1}};
  EXPECT_THAT(read_error(packed()), HasSubstr(R"(embedding "model.embed_tokens" is quantised)"));
}

TEST_F(Quantized, OtherLayoutsAreRefusedByTheConfigAlone) {
  const auto with = [](const Specimen& specimen, std::string_view settings) {
    return concat(specimen.settings, ", ", settings);
  };
  for (const auto& [settings, message] : std::map<std::string, std::string>{
           {R"("quant_method": "bitsandbytes")", R"("bitsandbytes", which is not supported)"},
           {R"("load_in_4bit": true)", R"(quant_method" is missing)"},
           {with(gptq(), R"("bits": 2)"), R"(bits" is 2)"},
           {with(gptq(), R"("dynamic": {"+:.*": {"bits": 3}})"), R"(bits" is 3)"},
           {with(gptq(), R"("group_size": 16)"), R"(group_size" is 16)"},
           {with(gptq(), R"("group_size": 0)"), R"(group_size" is 0)"},
           {with(gptq(), R"("checkpoint_format": "marlin")"), R"("marlin")"},
           {with(gptq(), R"("is_marlin_format": true)"), "is_marlin_format"},
           {with(gptq(), R"("pack_dtype": "int16")"), R"("int16")"},
           {with(gptq(), R"("rotation": "hadamard")"), R"("hadamard")"},
           {with(gptq(), R"("adapter": {"name": "lora"})"), R"(adapter" is)"},
           {with(packed(), R"("config_groups": {"W4A16": ["Linear"]})"), "a preset's name"},
           {with(awq(), R"("version": "GEMV")"), R"("GEMV")"},
           {with(awq(), R"("backend": "llm-awq")"), R"("llm-awq")"},
           {with(awq(), R"("bits": 8)"), R"(bits" is 8)"},
           {with(fp8(), R"("fmt": "e5m2")"), R"("e5m2")"},
           {with(fp8(), R"("weight_block_size": [1, 32])"), "a multiple of 64 columns"},
           {with(fp8(), R"("weight_block_size": [128])"), "a block's rows and columns"},
           {with(fp8(), R"("weight_scale_semantics": "inverse")"), R"("inverse")"},
           {with(packed(), R"("format": "mxfp8-quantized")"), R"("mxfp8-quantized")"},
           {compressed("nvfp4-pack-quantized", R"("group_size": 32)"), "groups have 16 columns"},
           {compressed("nvfp4-pack-quantized", R"("group_size": 16, "symmetric": false)"),
            "symmetric"},
           {compressed("nvfp4-pack-quantized", R"("group_size": 16, "actorder": "group")"),
            "actorder"},
           {with(packed(), R"("format": "dense")"), R"(format" is "dense")"},
           {with(packed(), R"("sparsity_config": {"format": "sparse-bitmask"})"), "bitmask"},
           {with(packed(), R"("transform_config": {"config_groups": {}})"), "transform_config"},
           {compressed("pack-quantized", R"("type": "float")"), R"(type" is "float")"},
           {compressed("int-quantized", R"("num_bits": 4)"), R"(num_bits" is 4)"},
           {compressed("int-quantized", R"("strategy": "tensor_group")"), R"("tensor_group")"},
           {compressed("int-quantized", R"("strategy": "group")"), R"(group_size" is missing)"},
           {compressed("int-quantized", R"("dynamic": true)"), R"(dynamic" is true)"},
           {compressed("naive-quantized", R"("type": "float", "symmetric": false)"), "symmetric"},
       }) {
    EXPECT_THAT(config_error(settings), HasSubstr(message));
  }
}

TEST_F(Quantized, SettingsThatLeaveTheLayoutAloneAreAllowed) {
  for (const std::string& settings : {
           packed().settings + R"(, "sparsity_config": {"format": "dense"})",
           gptq().settings + R"(, "dynamic": {"-:.*": {"bits": 16}}, "format": "GPTQ")",
           gptq().settings + R"(, "adapter": null)",
           std::string(R"("quant_method": "awq", "w_bit": 4, "zero_point": false)"),
           std::string(R"("quant_method": "compressed-tensors", "kv_cache_scheme": {})"),
       }) {
    EXPECT_EQ(config_error(settings), "no error");
  }
}

}  // namespace
}  // namespace warpfuse::quantized_test
