// The limits that docs/models.md states. A file beyond one is refused before it costs memory.
#include "checkpoint/quantized/quantized_tensors.h"
#include "core/json.h"
#include "core/json_parser.h"
#include "model_folder.h"
#include "support/memory_cap.h"

namespace warpfuse {
namespace {

using testing::HasSubstr;

std::string repeated(std::string unit, size_t count) {
  const size_t size = unit.size() * count;
  while (unit.size() < size) unit += unit;
  return unit.substr(0, size);
}

// `count` members, each with a key of its own.
std::string numbered_members(int count, std::string_view value) {
  std::string members;
  for (int index = 0; index < count; ++index) {
    members.append(index == 0 ? "\"" : ",\"").append(std::to_string(index)).append("\":");
    members.append(value);
  }
  return members;
}

class Limits : public ModelFolderTest {
 protected:
  // The cap counts mapped files too.
  std::string capped_error(int megabytes = 32) const {
    const test::MemoryCap cap(megabytes);
    return open_error();
  }

  void write_header(const std::string& members) const {
    write("model.safetensors", pack_file('{' + members + '}', ""));
  }
};

TEST_F(Limits, AModelWithinThemOpensUnderTheCap) { EXPECT_EQ(capped_error(), "no error"); }

TEST_F(Limits, AHeaderOrAJsonFileOfTooManyBytesIsNotCopied) {
  constexpr uint64_t kBytes = Json::kMaxBytes + 1;
  const std::string size(reinterpret_cast<const char*>(&kBytes), sizeof kBytes);
  std::filesystem::resize_file(write("model.safetensors", size + '{'), size.size() + kBytes);
  EXPECT_THAT(capped_error(128),
              HasSubstr("header of 100000001 bytes, and the limit is 100000000"));
  std::filesystem::resize_file(folder_ / "config.json", kBytes);
  EXPECT_THAT(capped_error(), HasSubstr("config.json has 100000001 bytes, but at most 100000000"));
}

TEST_F(Limits, DeepOrCrowdedJsonBuildsNoTree) {
  write_header("\"a\":" + std::string(2'000'000, '['));
  EXPECT_THAT(capped_error(), HasSubstr("nests more than 64 levels"));
  write_header("\"a\":[" + repeated("0,", Json::kMaxValues - 1) + "0]");
  EXPECT_THAT(capped_error(), HasSubstr("holds 5000001 values, but at most 5000000"));
}

TEST_F(Limits, BareFloatWordsDoNotMultiplyTheText) {
  write_header("\"a\":" + repeated("NaN", 2'000'000));
  EXPECT_THAT(capped_error(), HasSubstr("is not valid JSON"));
}

TEST_F(Limits, TooManyTensorsAreRefusedInAHeaderAndInAnIndex) {
  write_header(numbered_members(kMaxTensors + 1, R"({"shape":[0],"data_offsets":[0,0]})"));
  EXPECT_THAT(capped_error(48), HasSubstr("has 500001 entries, but at most 500000 tensors"));
  remove("model.safetensors");
  write("model.safetensors.index.json",
        R"({"weight_map":{)" + numbered_members(kMaxTensors + 1, "0") + "}}");
  EXPECT_THAT(capped_error(), HasSubstr("index.json has 500001 entries"));
}

TEST_F(Limits, ATensorHasFewDimensions) {
  TestTensors tensors = llama_tensors();
  tensors["unused"] = {std::vector<int64_t>(kMaxDimensions, 1)};
  write("model.safetensors", pack_tensors(tensors));
  EXPECT_EQ(capped_error(), "no error");
  tensors["unused"].shape.push_back(1);
  write("model.safetensors", pack_tensors(tensors));
  EXPECT_THAT(capped_error(), HasSubstr("which has 17 sizes, but at most 16"));
}

TEST_F(Limits, NoSizeInAConfigAllocatesBeforeATensorBearsItOut) {
  for (const char* key : {"vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers",
                          "num_attention_heads"}) {
    const int most = std::string_view(key) == "num_attention_heads" ? kMaxHeads : kMaxSize;
    configure(concat('"', key, "\": ", most));
    EXPECT_THAT(capped_error(), HasSubstr("use the config.json that came with these weights"));
    configure(concat('"', key, "\": ", most + 1));
    EXPECT_THAT(capped_error(), HasSubstr(concat(most + 1, ", but must be from 1 to ", most)));
  }
}

TEST_F(Limits, AProductOfSizesCannotOutgrowAQuantisedMatrix) {
  TestTensors tensors = llama_tensors();
  tensors["model.layers.0.self_attn.q_proj.qweight"] = {{1, 1}, "I32"};
  write("model.safetensors", pack_tensors(tensors));
  configure(R"("num_attention_heads": 65536, "head_dim": 256,
               "quantization_config": {"quant_method": "gptq", "bits": 8})");
  EXPECT_THAT(capped_error(), HasSubstr("16777216 by 8, but a quantised matrix has at most"));
}

TEST_F(Limits, SchemesCountOnlyWhereTheyDiffer) {
  const auto schemes_with = [&](const std::string& overrides) {
    configure(R"("quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 32,
                                         "dynamic": {)" +
              overrides + "}}");
    return read_schemes(Json::read(folder_ / "config.json"), folder_).size();
  };
  EXPECT_EQ(schemes_with(numbered_members(200, R"({"bits": 8})")), 2);
  std::string sizes = R"("-:none": {})";
  for (size_t count = 2; count <= kMaxSchemes; ++count) {
    sizes += concat(",\"", count, R"(": {"group_size": )", 32 * count, '}');
  }
  EXPECT_EQ(schemes_with(sizes), kMaxSchemes);
  EXPECT_THAT(error_of([&] { schemes_with(sizes + R"(, "more": {"bits": 8})"); }),
              HasSubstr("in more than 64 ways"));
}

TEST(Json, ItemsHoldNoCopyOfALongKey) {
  const std::string key(100'000, 'k');
  const Json json = Json::parse("{\"" + key + "\": [" + repeated("0,", 9'999) + "1]}", "a.json");
  const test::MemoryCap cap(32);
  EXPECT_THAT(json[key].items().back().describe(), testing::EndsWith("k[9999]\" is 1"));
}

TEST(Json, AnOutlineCountsWhatTheTreeWouldHold) {
  const JsonOutline outline = outline_json(R"({"a,[": [1, [ ], {"b": "\",{"}], "c": { }})");
  EXPECT_EQ(outline.depth, 3);
  EXPECT_EQ(outline.values, 6);
  EXPECT_EQ(outline.members, 2);
}

}  // namespace
}  // namespace warpfuse
