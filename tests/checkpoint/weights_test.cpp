// Safetensors files, and folders of them.
#include <warpfuse/engine.h>

#include <cmath>
#include <random>
#include <set>

#include "checkpoint/safetensors.h"
#include "core/error.h"
#include "model/plan.h"
#include "model_folder.h"

namespace warpfuse {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;

using Safetensors = ModelFolderTest;

TEST_F(Safetensors, EveryTypeIsReadAtEveryAlignment) {
  for (const std::string dtype : {"F32", "F16", "BF16"}) {
    for (int64_t padding = 0; padding < 4; ++padding) {
      const TestTensors tensors = {{"a mask", {{padding}, "BOOL"}}, {"w", {{3, 5}, dtype}}};
      const SafetensorsFile file(write("a.safetensors", pack_tensors(tensors)));
      const TensorView view = file.view("w", {3, 5});
      EXPECT_EQ(view.at(1, 0), 5);
      EXPECT_EQ(view.at(2, 4), 14);
      EXPECT_EQ(view.transposed().at(4, 1), 9);
    }
  }
}

TEST_F(Safetensors, ACutAnywhereIsCalledOne) {
  const std::string bytes = pack_tensors({{"w", {{2, 3}}}});
  for (size_t size = 0; size < bytes.size(); ++size) {
    write("model.safetensors", bytes.substr(0, size));
    EXPECT_THAT(open_error(), ContainsRegex("model.safetensors is cut off.*download")) << size;
  }
}

TEST_F(Safetensors, OtherFilesAreRecognised) {
  for (const std::string& bytes :
       {std::string("<!DOCTYPE html>"), std::string(100, '\0'), std::string(8, '\xFF') + "{}"}) {
    write("model.safetensors", bytes);
    EXPECT_THAT(open_error(), HasSubstr("model.safetensors is not a safetensors file"));
  }
}

TEST_F(Safetensors, ADamagedHeaderIsExplained) {
  const auto header_error = [&](std::string_view changes) {
    const std::string header =
        concat(R"({"v": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]},)",
               R"( "w": {"dtype": "F32", "shape": [2], "data_offsets": [4, 12], )", changes, "}}");
    const auto path = write("a.safetensors", pack_file(header, std::string(12, '\0')));
    return error_of([&] { SafetensorsFile(path).view("w", {2}); });
  };
  EXPECT_EQ(header_error(R"("unknown": 1)"), "no error");
  for (const auto& [changes, message] : std::map<std::string_view, std::string>{
           {R"("data_offsets": [12, 4])", "must be a start and an end"},
           {R"("data_offsets": [4])", "must be a start and an end"},
           {R"("data_offsets": [-4, 4])", "must not be negative"},
           {R"("data_offsets": [2, 10])", "tensors that overlap"},
           {R"("data_offsets": [4, 8])", "has 4 bytes, but its shape needs 8"},
           {R"("data_offsets": [4, 4000000000000])", "is cut off"},
           {R"("data_offsets": [4, 18446744073709551615])", "must be below 2^53"},
           {R"("shape": [4294967296, 4294967296, 2])", "has the shape [4294967296, "},
           {R"("shape": null)", R"("w.shape" is null, but must be a list)"},
           {R"("dtype": 4)", R"("w.dtype" is 4, but must be a string)"},
           {R"("dtype": "F8_E4M3")", R"("w" has the type F8_E4M3, which is not supported)"},
       }) {
    EXPECT_THAT(header_error(changes), HasSubstr(message));
  }
}

TEST_F(Safetensors, ChangedBytesGiveAModelErrorOrTensorsWithinTheFile) {
  const std::string bytes = pack_tensors({{"a", {{2, 3}}}, {"b", {{4}, "BF16"}}});
  constexpr std::string_view kAlphabet = "0123456789-,:\"[]{}e.\xFF";
  std::mt19937 random(1);
  int opened = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    std::string changed = bytes;
    changed[random() % changed.size()] = kAlphabet[random() % kAlphabet.size()];
    try {
      const SafetensorsFile file(write("a.safetensors", changed));
      size_t total = 0;
      for (const auto& [name, entry] : file.entries()) total += entry.bytes.size();
      EXPECT_LE(total, 32);
      ++opened;
    } catch (const ModelError& error) {
      EXPECT_THAT(error.what(), HasSubstr("a.safetensors"));
    }
  }
  EXPECT_GT(opened, 0);
  EXPECT_LT(opened, 1000);
}

class Folder : public ModelFolderTest {
 protected:
  // The head goes in the second shard, and the index says that it is in `head_shard`.
  void write_shards(std::string_view head_shard = "model-2-of-2.safetensors") const {
    TestTensors body = llama_tensors();
    TestTensors head;
    head.insert(body.extract("lm_head.weight"));
    remove("model.safetensors");
    write("model-1-of-2.safetensors", pack_tensors(body));
    write("model-2-of-2.safetensors", pack_tensors(head));
    std::string index = concat(R"({"weight_map": {"lm_head.weight": ")", head_shard, '"');
    for (const auto& [name, tensor] : body) {
      index += concat(",\"", name, R"(": "model-1-of-2.safetensors")");
    }
    write("model.safetensors.index.json", index + "}}");
  }

  Checkpoint open_tensors(const TestTensors& tensors) const {
    write("model.safetensors", pack_tensors(tensors));
    return open_checkpoint(folder_);
  }
};

TEST_F(Folder, TheWeightsAreThoseThatTransformersWouldLoad) {
  write_shards();
  write("consolidated.safetensors", "stray");
  EXPECT_EQ(open_checkpoint(folder_).spec.head.weight.floats().at(10, 7), 87);
  write("model.safetensors", "newer");
  EXPECT_THAT(open_error(), HasSubstr("model.safetensors is cut off"));

  std::filesystem::rename(folder_ / "model.safetensors.index.json",
                          folder_ / "tuned.safetensors.index.json");
  configure(R"("transformers_weights": "tuned.safetensors.index.json")");
  EXPECT_EQ(open_error(), "no error");
  for (const auto& [name, message] : std::map<std::string, std::string>{
           {"consolidated.safetensors", "consolidated.safetensors is cut off"},
           {"absent.safetensors", "absent.safetensors is missing"},
           {"../model.safetensors", "must name a file in the model's folder"},
           {"adapter_model.bin", "must name a .safetensors file"},
       }) {
    configure(concat(R"("transformers_weights": ")", name, '"'));
    EXPECT_THAT(open_error(), HasSubstr(message));
  }
}

TEST_F(Folder, AnAdapterIsNotPassedOffAsItsBaseModel) {
  write("adapter_config.json", "{}");
  EXPECT_THAT(open_error(), HasSubstr("adapter_config.json describes an adapter"));
  remove("adapter_config.json");

  for (const std::string name :
       {"model.layers.0.self_attn.q_proj.lora_A.default.weight",
        "model.embed_tokens.lora_embedding_B", "lm_head.modules_to_save.default.weight"}) {
    TestTensors tensors = llama_tensors();
    tensors[name] = {{2, 8}};
    EXPECT_THAT(error_of([&] { open_tensors(tensors); }),
                HasSubstr(name + "\" belongs to an adapter"));
  }
}

TEST_F(Folder, ModelOptsFileIsCheckedBeforeTheWeights) {
  const auto config_error = [&](std::string_view algorithm) {
    write("hf_quant_config.json", concat(R"({"quantization": {"quant_algo": )", algorithm, "}}"));
    return error_of([&] { check_config(folder_ / "config.json"); });
  };
  EXPECT_EQ(config_error("null"), "no error");
  const std::string refusal = R"(hf_quant_config.json: "quantization.quant_algo" is "NVFP4_AWQ")";
  EXPECT_EQ(config_error(R"("NVFP4")"), "no error");
  EXPECT_THAT(config_error(R"("NVFP4", "group_size": 32)"), HasSubstr(R"(group_size" is 32)"));
  EXPECT_THAT(config_error(R"("MIXED_PRECISION")"), HasSubstr("quantized_layers"));
  EXPECT_THAT(
      config_error(R"("MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}})"),
      HasSubstr(R"(quant_algo" is "MXFP8")"));
  EXPECT_THAT(config_error(R"("NVFP4_AWQ")"), HasSubstr(refusal));
  EXPECT_THAT(open_error(), HasSubstr(refusal));
}

TEST_F(Folder, WeightsThatAreCutOffDuringTheLoadAreAnError) {
  const auto cut = [&] { std::filesystem::resize_file(folder_ / "model.safetensors", 0); };
  EXPECT_THAT(error_of([&] { const Engine engine(folder_, {.device = "cpu", .poll = cut}); }),
              HasSubstr("model.safetensors changed or was cut off while it was being read"));
}

TEST_F(Folder, WhatShardsLackIsNamed) {
  write_shards("model-3-of-2.safetensors");
  EXPECT_THAT(open_error(), HasSubstr("model-3-of-2.safetensors is missing"));
  write_shards("model-1-of-2.safetensors");
  EXPECT_THAT(open_error(), HasSubstr(R"(1-of-2.safetensors lacks the tensor "lm_head.weight")"));
  EXPECT_THAT(error_of([&] { open_checkpoint(folder_ / "model-1-of-2.safetensors"); }),
              HasSubstr("give the folder that holds all the shards"));

  write("model.safetensors.index.json", "{}");
  EXPECT_THAT(open_error(), HasSubstr(R"("weight_map" is missing)"));
  remove("model.safetensors.index.json");
  EXPECT_THAT(open_error(), HasSubstr("has shards but no model.safetensors.index.json"));
}

TEST_F(Folder, AShardThatTheTextModelDoesNotReadMayBeAbsent) {
  write_shards(R"(model-2-of-2.safetensors", "model.visual.merger.weight": "absent.safetensors)");
  EXPECT_EQ(open_error(), "no error");
}

TEST_F(Folder, AnIndexCannotLeadOutOfIt) {
  const std::filesystem::path shard = "model-2-of-2.safetensors";
  for (const auto& path : {folder_ / shard, "a/../.." / folder_.filename() / shard}) {
    write_shards(path.string());
    EXPECT_THAT(open_error(), HasSubstr("must name a file in the model's folder"));
  }
}

TEST_F(Folder, WhatItHoldsInsteadOfWeightsIsExplained) {
  remove("model.safetensors");
  for (const auto& [name, message] : std::map<std::string, std::string>{
           {"pytorch_model.bin", "pytorch_model.bin is a PyTorch pickle.*save_pretrained"},
           {"model-q4.gguf", "model-q4.gguf does not start as a GGUF file"},
           {"tuned.safetensors", "if tuned.safetensors holds the model, give the path"},
           {"training_args.bin", "has no model.safetensors and no"},
       }) {
    write(name, "contents");
    EXPECT_THAT(open_error(), ContainsRegex(message));
    remove(name);
  }
}

TEST_F(Folder, APathThatIsNoModelIsExplained) {
  const auto path_error = [](const auto& path) { return error_of([&] { open_checkpoint(path); }); };
  EXPECT_THAT(path_error(folder_ / "absent"), HasSubstr("absent: No such file"));
  EXPECT_THAT(path_error(folder_ / "config.json"), HasSubstr("config.json is not a model"));
  EXPECT_THAT(path_error(write("a.gguf", "GGUF")), HasSubstr("a.gguf is cut off"));
  remove("config.json");
  EXPECT_THAT(open_error(), HasSubstr("config.json is missing"));
}

TEST_F(Folder, AFileFindsItsConfigBesideIt) {
  std::filesystem::rename(folder_ / "model.safetensors", folder_ / "tuned.safetensors");
  EXPECT_EQ(open_checkpoint(folder_ / "tuned.safetensors").family, "llama");
  EXPECT_EQ(model_folder(folder_ / "tuned.safetensors"), folder_);
  EXPECT_EQ(model_folder(folder_), folder_);
  EXPECT_EQ(model_folder("tuned.safetensors"), ".");
}

TEST_F(Folder, ATensorThatDisagreesWithTheConfigIsNamed) {
  configure(R"("intermediate_size": 6)");
  EXPECT_THAT(open_error(), HasSubstr(R"("model.layers.0.mlp.gate_proj.weight" has the shape )"
                                      "[5, 8], but config.json calls for [6, 8]"));
  configure(R"("num_hidden_layers": 8000000)");
  EXPECT_THAT(open_error(),
              HasSubstr(R"(lacks the tensor "model.layers.2.input_layernorm.weight)"));
}

TEST_F(Folder, ATiedHeadIsTheEmbeddingUnlessItDiffers) {
  EXPECT_FALSE(make_plan(open_checkpoint(folder_).spec).head().tied);
  configure(R"("tie_word_embeddings": true)");
  for (const std::string absent : {"neither", "lm_head.weight", "model.embed_tokens.weight"}) {
    TestTensors tensors = llama_tensors();
    tensors.erase(absent);
    EXPECT_TRUE(make_plan(open_tensors(tensors).spec).head().tied) << absent;
  }
  TestTensors tensors = llama_tensors();
  tensors["lm_head.weight"].dtype = "F16";
  EXPECT_FALSE(make_plan(open_tensors(tensors).spec).head().tied);
}

TEST_F(Folder, TheStoredTypeIsThatOfTheMatrices) {
  TestTensors tensors = llama_tensors();
  for (auto& [name, tensor] : tensors) {
    if (tensor.shape.size() == 2) tensor.dtype = "BF16";
  }
  EXPECT_EQ(open_tensors(tensors).spec.stored_dtype, DType::kBF16);
  tensors["model.layers.1.mlp.down_proj.weight"].dtype = "F16";
  EXPECT_EQ(open_tensors(tensors).spec.stored_dtype, DType::kF32);
}

}  // namespace
}  // namespace warpfuse
