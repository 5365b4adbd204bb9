// Quantised layouts at the level of bytes. tests/python/test_published*.py compare whole models.
#include <cmath>
#include <cstring>

#include "core/error.h"
#include "core/math.h"
#include "model_folder.h"

namespace warpfuse {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// The matrix under test is layer 0's down_proj. Neither size fills its last word or group.
constexpr int kRows = 139;
constexpr int kColumns = 165;
constexpr int kGroups = 3;  // of 64
const std::string kModule = "model.layers.0.mlp.down_proj.";

template <class Element>
std::string bytes_of(const std::vector<Element>& elements) {
  return {reinterpret_cast<const char*>(elements.data()), elements.size() * sizeof(Element)};
}

template <class Element>
TestTensor filled(int64_t rows, int64_t columns, std::string type, Element value) {
  return {{rows, columns}, std::move(type), bytes_of(std::vector(rows * columns, value))};
}

// No byte is an FP8 NaN.
TestTensor noise(int64_t rows, int64_t columns, const std::string& type) {
  std::string bytes(rows * columns * (type == "I32" ? 4 : 1), 0);
  for (size_t index = 0; index < bytes.size(); ++index) {
    bytes[index] = static_cast<char>(mix_bits(index) & 0xbf);
  }
  return {{rows, columns}, type, bytes};
}

template <class Element>
void set_element(TestTensor& tensor, size_t index, Element value) {
  std::memcpy(&tensor.bytes[index * sizeof value], &value, sizeof value);
}

TestTensor input_groups(bool scattered) {
  std::vector<int32_t> groups(kColumns);
  for (int input = 0; input < kColumns; ++input) {
    groups[input] = (scattered ? input * 7 % kColumns : input) / 64;
  }
  return {{kColumns}, "I32", bytes_of(groups)};
}

std::string compressed(std::string_view format, std::string_view weights,
                       std::string_view inputs = "null") {
  return concat(R"("quant_method": "compressed-tensors", "format": ")", format,
                R"(", "config_groups": {"a": {"weights": {)", weights,
                R"(}, "input_activations": )", inputs, "}}");
}

struct Specimen {
  std::string settings;  // the members of quantization_config
  TestTensors tensors;   // within the module
};

Specimen gptq(int bits = 4) {
  return {concat(R"("quant_method": "gptq", "group_size": 64, "desc_act": true, "bits": )", bits),
          {{"qweight", noise(ceil_div(kColumns, 32 / bits), kRows, "I32")},
           {"qzeros", noise(kGroups, ceil_div(kRows, 32 / bits), "I32")},
           {"scales", {{kGroups, kRows}, "F16"}},
           {"g_idx", input_groups(true)}}};
}

Specimen awq() {
  return {R"("quant_method": "awq", "bits": 4, "group_size": 64)",
          {{"qweight", noise(kColumns, ceil_div(kRows, 8), "I32")},
           {"qzeros", noise(kGroups, ceil_div(kRows, 8), "I32")},
           {"scales", {{kGroups, kRows}, "F16"}}}};
}

Specimen packed() {
  return {compressed("pack-quantized",
                     R"("num_bits": 4, "group_size": 64, "symmetric": false, "actorder": "group")"),
          {{"weight_packed", noise(kRows, ceil_div(kColumns, 8), "I32")},
           {"weight_zero_point", noise(ceil_div(kRows, 8), kGroups, "I32")},
           {"weight_scale", {{kRows, kGroups}, "BF16"}},
           {"weight_g_idx", input_groups(true)}}};
}

Specimen signed_bytes() {
  return {compressed("int-quantized", R"("strategy": "channel", "symmetric": false)"),
          {{"weight", noise(kRows, kColumns, "I8")},
           {"weight_zero_point", noise(kRows, 1, "I8")},
           {"weight_scale", {{kRows, 1}}}}};
}

Specimen fp8() {
  return {R"("quant_method": "fp8", "weight_block_size": [48, 64])",
          {{"weight", noise(kRows, kColumns, "F8_E4M3")}, {"weight_scale_inv", {{3, kGroups}}}}};
}

// `inputs` is the JSON of input_activations.
Specimen w8a8(std::string_view inputs) {
  return {compressed("int-quantized", R"("strategy": "channel")", inputs),
          {{"weight", noise(kRows, kColumns, "I8")},
           {"weight_scale", {{kRows, 1}}},
           {"input_scale", filled(1, 1, "F32", 0.25F)}}};
}

std::vector<Specimen> specimens() {
  return {gptq(4), gptq(8), awq(), packed(), signed_bytes(), fp8()};
}

// The rest of a Llama of one layer.
TestTensors other_tensors() {
  TestTensors tensors;
  const auto add = [&](const std::string& module, std::vector<int64_t> shape) {
    tensors[module + ".weight"] = {std::move(shape), "BF16"};
  };
  add("model.embed_tokens", {11, kRows});
  add("model.norm", {kRows});
  add("lm_head", {11, kRows});
  const std::string layer = "model.layers.0.";
  add(layer + "input_layernorm", {kRows});
  add(layer + "self_attn.q_proj", {16, kRows});
  add(layer + "self_attn.k_proj", {8, kRows});
  add(layer + "self_attn.v_proj", {8, kRows});
  add(layer + "self_attn.o_proj", {kRows, 16});
  add(layer + "post_attention_layernorm", {kRows});
  add(layer + "mlp.gate_proj", {kColumns, kRows});
  add(layer + "mlp.up_proj", {kColumns, kRows});
  return tensors;
}

struct Rows {
  explicit Rows(const Matrix& matrix)
      : codes(static_cast<size_t>(matrix.rows()) * kColumns),
        scales(static_cast<size_t>(matrix.rows()) * matrix.format().groups(kColumns)) {
    matrix.read_codes({codes.data(), scales.data()});
  }

  std::vector<uint8_t> codes;
  std::vector<GroupScale> scales;
};

class Quantized : public ModelFolderTest {
 protected:
  // Lives until the next is opened.
  Matrix open(const Specimen& specimen) {
    TestTensors tensors = others_;
    for (const auto& [name, tensor] : specimen.tensors) tensors[kModule + name] = tensor;
    write("model.safetensors", pack_tensors(tensors));
    declare(specimen.settings);
    spec_ = open_checkpoint(folder_).spec;
    return spec_.layers[0].down.weight;
  }

  std::string read_error(const Specimen& specimen) {
    return error_of([&] { const Rows rows(open(specimen)); });
  }

  std::string config_error(std::string_view settings) const {
    declare(settings);
    return error_of([&] { check_config(folder_ / "config.json"); });
  }

  void declare(std::string_view settings) const {
    configure(concat(R"("num_hidden_layers": 1, "hidden_size": )", kRows,
                     R"(, "intermediate_size": )", kColumns, R"(, "quantization_config": {)",
                     settings, "}"));
  }

  TestTensors others_ = other_tensors();
  ModelSpec spec_;
};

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

TEST_F(Quantized, TheStoredTypeIsThatOfTheOtherMatrices) {
  others_["model.embed_tokens.weight"].dtype = "F32";
  open(gptq());
  EXPECT_EQ(spec_.stored_dtype, DType::kBF16);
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

TEST_F(Quantized, StoredZerosCountWhateverTheConfigSays) {
  Specimen specimen = packed();
  const Rows declared(open(specimen));
  specimen.settings = compressed("pack-quantized", R"("num_bits": 4, "group_size": 64)");
  EXPECT_EQ(Rows(open(specimen)).scales, declared.scales);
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
}  // namespace warpfuse
