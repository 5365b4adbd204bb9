// What engine options resolve to, and which are refused.
#include "runtime/options.h"

#include <gmock/gmock.h>

#include "core/error.h"
#include "cuda/runtime/cuda_device.h"
#include "expectations.h"
#include "fake_device.h"
#include "support/memory_cap.h"
#include "support/random_model.h"

namespace warpfuse {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

TEST(EngineOptions, BadValuesAreRefusedByNameBeforeTheModelIsOpened) {
  const auto refused = [](const EngineOptions& options, std::initializer_list<const char*> words) {
    expect_error([&] { Engine("no such folder", options); }, words);
  };
  for (const char* device : {"gpu", "cuda:", "cuda:-1", "cuda:0x", "CPU", ""}) {
    refused({.device = device}, {"device", "cuda:0"});
  }
  refused({.precision = "int2"}, {"precision \"int2\" is unknown", "\"int4\""});
  refused({.group_size = 64}, {"group_size needs precision", "\"auto\""});
  refused({.precision = "fp16", .group_size = 64}, {"group_size needs precision", "\"fp16\""});
  refused({.precision = "fp8", .group_size = 32}, {"group_size must be 64 or 128", "is 32"});
  for (const int size : {0, -64, 16, 96, 256}) {
    refused({.precision = "int4", .group_size = size}, {"group_size must be 32, 64 or 128"});
  }
  refused({.precision = "half"}, {"precision \"half\" is unknown"});
  refused({.dtype = "int8"}, {"dtype \"int8\""});
  refused({.precision = "fp16", .dtype = "bf16"}, {"dtype", "conflicts", "precision"});
  refused({.prefill = "int4"}, {"prefill \"int4\" is unknown", "\"int8\""});
  for (const char* precision : {"auto", "fp8"}) {
    refused({.precision = precision, .prefill = "fp8", .group_size = 128},
            {"group_size conflicts with prefill \"fp8\""});
  }
  refused({.kv_cache_dtype = "int8"}, {"kv_cache_dtype \"int8\" is unknown", "\"fp8\""});
  refused({.max_context = 0}, {"max_context"});
  refused({.max_batch = -1}, {"max_batch"});
  refused({.kv_cache_tokens = 0}, {"kv_cache_tokens"});
  refused({.threads = 0}, {"threads"});
  refused({.threads = 1'000'000}, {"threads"});
}

TEST(EngineOptions, AGpuThatWasAskedForIsNeverReplacedByTheCpu) {
  EXPECT_THROW(choose_device({.device = "cuda:999"}), DeviceError);
}

TEST(EngineOptions, AutoWarnsExactlyWhenItPassesOverACudaGpu) {
  int warnings = 0;
  const auto device = choose_device({.warn = [&](const std::string&) { ++warnings; }});
  EXPECT_EQ(warnings, nvidia_gpu_present() && device->name() == "cpu" ? 1 : 0);
}

TEST(EngineOptions, AutoPrecisionKeepsWhatIsStoredExceptFp32OnAGpu) {
  const auto precision = [](const char* device, DType stored, const EngineOptions& options = {}) {
    return FakeModel{.device_name = device, .stored_dtype = stored}
        .deployment(options)
        .info.precision;
  };
  EXPECT_EQ(precision("cpu", DType::kF32), "fp32");
  EXPECT_EQ(precision("cpu", DType::kBF16), "bf16");
  EXPECT_EQ(precision("cuda:0", DType::kF32), "fp16");
  EXPECT_EQ(precision("cuda:0", DType::kBF16), "bf16");
  EXPECT_EQ(precision("cuda:0", DType::kF16, {.precision = "fp32"}), "fp32");
  EXPECT_EQ(precision("cuda:0", DType::kF32, {.dtype = "bf16"}), "bf16");
}

TEST(EngineOptions, AGpuWithoutBf16RunsSuchACheckpointInFp16) {
  FakeModel model{.device_name = "cuda:0", .has_bf16 = false, .stored_dtype = DType::kBF16};
  EXPECT_EQ(model.deployment({}).info.precision, "fp16");
  EXPECT_EQ(model.deployment({.precision = "int4"}).info.dtype, "fp16");
  expect_error([&] { model.deployment({.precision = "bf16"}); }, {"cannot compute", "\"fp16\""});
}

TEST(EngineOptions, AutoLeavesAGpuThatCannotRunTheModelAndSaysWhy) {
  FakeModel model{.device_name = "cuda:0", .lacks = "a recurrent model"};
  std::string warning;
  EngineOptions options{.warn = [&](const std::string& text) { warning = text; }};
  EXPECT_EQ(device_for({}, model.device(), options)->name(), "cpu");
  EXPECT_THAT(warning, testing::HasSubstr("cannot run a recurrent model"));
  options.device = "cuda";
  EXPECT_EQ(device_for({}, model.device(), options)->name(), "cuda:0");
}

// What a small model, whose layers are stored like this, would be loaded as.
EngineInfo info_of(WeightFormat stored, const EngineOptions& options, const char* device = "cpu") {
  FakeModel model{.device_name = device};
  const test::Recipe recipe{.stored = DType::kBF16, .codings = {{stored}}};
  return deploy({.spec = test::random_model(recipe)}, nullptr, model.device(), options).info;
}

std::string weights_of(WeightFormat stored, const EngineOptions& options) {
  const EngineInfo info = info_of(stored, options);
  return concat(info.precision, '/', info.group_size.value_or(0), ' ', info.bits_per_weight, ' ',
                info.dtype);
}

constexpr WeightFormat kStoredInt4{QuantType::kInt4, 32};

TEST(EngineOptions, TypesMayBeSpeltAsInPyTorch) {
  EXPECT_EQ(weights_of({}, {.precision = "float16"}), "fp16/0 16 fp16");
  EXPECT_EQ(weights_of({}, {.precision = "bf16", .dtype = "bfloat16"}), "bf16/0 16 bf16");
  EXPECT_EQ(weights_of(kStoredInt4, {.dtype = "float32"}), "int4/32 5 fp32");
}

TEST(EngineOptions, AutoChoosesFp16OnlyWhereThatCannotOverflow) {
  const auto dtype = [](DType stored, float largest_gain, const char* precision) {
    ModelSpec spec = test::random_model({.stored = stored});
    spec.stored_dtype = stored;
    test::set_element(spec.layers.back().mlp_norm.gain, 0, 0, largest_gain);
    FakeModel model{.device_name = "cuda:0"};
    return deploy({.spec = spec}, nullptr, model.device(), {.precision = precision}).info.dtype;
  };
  for (const char* precision : {"auto", "int8", "int4"}) {
    EXPECT_EQ(dtype(DType::kF16, 1, precision), "fp16");
    EXPECT_EQ(dtype(DType::kBF16, 1, precision), "bf16");
    EXPECT_EQ(dtype(DType::kF32, 1, precision), "fp16");
    EXPECT_EQ(dtype(DType::kF32, 3e4F, precision), "bf16");
  }
}

TEST(EngineOptions, QuantisedWeightsComputeInTheStoredTypeUnlessToldOtherwise) {
  EXPECT_EQ(weights_of({}, {}), "bf16/0 16 bf16");
  EXPECT_EQ(weights_of({}, {.precision = "int8", .group_size = 32}), "int8/32 9 bf16");
  EXPECT_EQ(weights_of({}, {.precision = "fp8", .dtype = "fp16", .group_size = 64}),
            "fp8/64 8.5 fp16");
  EXPECT_EQ(weights_of(kStoredInt4, {}), "int4/32 5 bf16");
  EXPECT_EQ(weights_of(kStoredInt4, {.dtype = "fp32"}), "int4/32 5 fp32");
}

TEST(EngineOptions, StoredCodesAreKeptReplacedOrDequantised) {
  EXPECT_EQ(weights_of(kStoredInt4, {.precision = "int4"}), "int4/32 5 bf16");
  EXPECT_EQ(weights_of(kStoredInt4, {.precision = "int4", .group_size = 32}), "int4/32 5 bf16");
  EXPECT_EQ(weights_of(kStoredInt4, {.precision = "int8", .group_size = 64}), "int8/64 8.5 bf16");
  EXPECT_EQ(weights_of(kStoredInt4, {.precision = "fp32"}), "fp32/0 32 fp32");
  expect_error([] { info_of(kStoredInt4, {.precision = "int4", .group_size = 64}); },
               {"group_size is 64", "int4 in groups of 32"});
}

TEST(EngineOptions, PartsThatDisagreeKeepTheirBits) {
  test::Recipe recipe{.codings = std::vector<test::Coding>(7, {kStoredInt4})};
  recipe.codings[2] = {{QuantType::kInt8, 32}};
  FakeModel model;
  const EngineOptions options{.warn = [](const std::string& text) { ADD_FAILURE() << text; }};
  // The values are 32 of a layer's 576 rows of 64 weights.
  EXPECT_DOUBLE_EQ(deploy({.spec = test::random_model(recipe)}, nullptr, model.device(), options)
                       .info.bits_per_weight,
                   5 + 4 * 32 / 576.0);
}

TEST(EngineOptions, QuantisingStoredCodesAgainForPromptsIsWarnedOf) {
  const auto warnings = [](WeightFormat stored, const char* prefill) {
    std::vector<std::string> heard;
    FakeModel model;
    deploy({.spec = test::random_model({.codings = {{stored}}})}, nullptr, model.device(),
           {.prefill = prefill, .warn = [&](const auto& text) { heard.push_back(text); }});
    return heard;
  };
  EXPECT_THAT(warnings({QuantType::kInt8, 32}, "int8"),
              ElementsAre(HasSubstr("8 quantised matrices")));
  EXPECT_THAT(warnings({QuantType::kInt8, 32}, "exact"), ElementsAre());
  EXPECT_THAT(warnings({QuantType::kInt8, kLargestGroup, true}, "int8"), ElementsAre());
  EXPECT_THAT(warnings(kStoredInt4, "int8"), ElementsAre());
}

TEST(PublicStructs, MembersKeepTheirPlacesInAggregateInitialisation) {
  const EngineOptions options{"cpu", "fp16", "fp16", "exact", "auto", 128, 4, 256, 2, {}, {}};
  EXPECT_EQ(options.threads, 2);
  const EngineInfo info{"cpu", "", "llama", "fp16", 1, 2, 3, 256, 128, 4, 300, true};
  EXPECT_EQ(info.vocab_size, 300);
}

TEST(EngineOptions, AGpuRunsFp32OnlyWithUnquantisedWeights) {
  expect_error([] { info_of({}, {.precision = "int8", .dtype = "fp32"}, "cuda:0"); },
               {"only on the CPU"});
  expect_error([] { info_of(kStoredInt4, {.dtype = "fp32"}, "cuda:0"); }, {"only on the CPU"});
  EXPECT_EQ(info_of(kStoredInt4, {.precision = "fp32"}, "cuda:0").dtype, "fp32");
}

TEST(EngineOptions, TheCacheFollowsTheActivationsUnlessItIsFp8) {
  FakeModel model{.stored_dtype = DType::kBF16};
  const Deployment usual = model.deployment();
  EXPECT_FALSE(usual.config.fp8_cache);
  EXPECT_EQ(usual.info.kv_cache_dtype, "bf16");
  const Deployment narrow = model.deployment({.kv_cache_dtype = "fp8"});
  EXPECT_TRUE(narrow.config.fp8_cache);
  EXPECT_EQ(narrow.info.kv_cache_dtype, "fp8");
  EXPECT_EQ(narrow.info.dtype, "bf16");
}

TEST(EngineOptions, AGpuHasAnFp8CacheOnlyWith16BitActivations) {
  const EngineOptions fp32{.precision = "fp32", .kv_cache_dtype = "fp8"};
  expect_error([&] { info_of({}, fp32, "cuda:0"); }, {"kv_cache_dtype \"fp8\"", "only on the CPU"});
  EXPECT_EQ(info_of({}, fp32, "cpu").kv_cache_dtype, "fp8");
  EXPECT_EQ(info_of(kStoredInt4, {.kv_cache_dtype = "fp8"}, "cuda:0").kv_cache_dtype, "fp8");
}

TEST(Loading, ShedsTheFilesAtEachPollOnTheCpuAndSeldomOnAGpu) {
  const auto sheds_on = [](const char* device) {
    FakeModel model{.device_name = device, .polls = 1000};
    int polls = 0;
    int sheds = 0;
    Deployment deployment = model.deployment({.poll = [&] { ++polls; }});
    deployment.checkpoint.shed = [&] { ++sheds; };
    load(deployment);
    EXPECT_EQ(polls, model.polls);
    return sheds;
  };
  EXPECT_GE(sheds_on("cpu"), 1000);
  EXPECT_THAT(sheds_on("cuda:0"), AllOf(testing::Ge(2), testing::Lt(100)));
}

class Prefill : public testing::Test {
 protected:
  static constexpr test::Coding kFloats{};
  static constexpr test::Coding kInt4{kStoredInt4};
  static constexpr test::Coding kDeclared{.format = {QuantType::kFp8, 128},
                                          .declared_inputs = {QuantType::kFp8}};

  // The precision, the prefill and how many of the 8 Linears have a copy.
  std::string chosen(const test::Coding& stored, const EngineOptions& options) {
    const test::Recipe recipe{.stored = DType::kBF16, .codings = {stored}};
    const EngineInfo info =
        deploy({.spec = test::random_model(recipe)}, nullptr, model_.device(), options).info;
    EXPECT_EQ(info.weight_bytes - info.prefill_weight_bytes, FakeModel::kWeightBytes);
    return concat(info.precision, ' ', info.prefill, ' ',
                  info.prefill_weight_bytes / FakeModel::kCopyBytes);
  }

  FakeModel model_{.device_name = "cuda:0"};
};

TEST_F(Prefill, AutoFollowsTheCheckpointWhileItsCodesAreKept) {
  EXPECT_EQ(chosen(kFloats, {.precision = "fp8"}), "fp8 exact 0");
  EXPECT_EQ(chosen(kDeclared, {}), "fp8 fp8 0");
  EXPECT_EQ(chosen(kDeclared, {.precision = "fp8"}), "fp8 fp8 0");
  EXPECT_EQ(chosen(kDeclared, {.precision = "bf16"}), "bf16 exact 0");
  EXPECT_EQ(chosen(kDeclared, {.prefill = "exact"}), "fp8 exact 0");
}

TEST_F(Prefill, OnlyWeightsOfAnotherPrecisionGetACopy) {
  EXPECT_EQ(chosen(kFloats, {.prefill = "int8"}), "int8 int8 0");
  EXPECT_EQ(chosen(kDeclared, {.prefill = "fp8"}), "fp8 fp8 0");
  EXPECT_EQ(chosen(kInt4, {.precision = "fp8", .prefill = "fp8"}), "fp8 fp8 0");
  EXPECT_EQ(chosen(kInt4, {.prefill = "fp8"}), "int4 fp8 8");
  EXPECT_EQ(chosen(kDeclared, {.prefill = "int8"}), "fp8 int8 8");
  EXPECT_EQ(chosen(kFloats, {.precision = "bf16", .prefill = "int8"}), "bf16 int8 8");
  EXPECT_EQ(chosen(kFloats, {.precision = "int4", .prefill = "fp8", .group_size = 32}),
            "int4 fp8 8");
}

TEST_F(Prefill, Fp32IsExactUnlessAskedOnTheCpu) {
  const EngineOptions asked{.precision = "fp32", .prefill = "fp8"};
  expect_error([&] { chosen(kFloats, asked); }, {"prefill \"fp8\"", "only on the CPU"});
  model_.device_name = "cpu";
  EXPECT_EQ(chosen(kFloats, asked), "fp32 fp8 8");
  EXPECT_EQ(chosen(kDeclared, {.dtype = "fp32"}), "fp8 exact 0");
}

TEST_F(Prefill, AnOlderGpuIsExactOrSaysWhatItLacks) {
  model_.quantizes_inputs = false;
  EXPECT_EQ(chosen(kDeclared, {}), "fp8 exact 0");
  expect_error<DeviceError>([&] { chosen(kDeclared, {.prefill = "fp8"}); },
                            {"Hopper", "sm_90a", "cuda:0 is a fake", "use prefill \"exact\""});
}

TEST_F(Prefill, ACopyThatDoesNotFitIsNamed) {
  model_.free_bytes = FakeModel::kWeightBytes;
  expect_error<DeviceError>(
      [&] { chosen(kInt4, {.prefill = "fp8"}); },
      {"take 1000000 bytes", "fp8 copy for prompts 8000 bytes", "Use prefill \"exact\""});
}

class Sizes : public testing::Test {
 protected:
  EngineInfo info(EngineOptions options = {}) {
    options.warn = [&](const std::string& text) { warnings_.push_back(text); };
    return model_.deployment(options).info;
  }

  void leave_room_for(size_t pages) {
    model_.free_bytes = FakeModel::kWeightBytes + pages * FakeModel::kPageBytes;
  }

  FakeModel model_;
  std::vector<std::string> warnings_;
};

TEST_F(Sizes, DefaultsFollowTheModelAndEachOther) {
  EXPECT_EQ(info().max_context, FakeModel::kMaxPositions);
  EXPECT_EQ(info().kv_cache_tokens, 256 * FakeModel::kMaxPositions);
  EXPECT_EQ(info().max_batch, 256);
  EXPECT_EQ(info({.max_context = 256, .max_batch = 3}).kv_cache_tokens, 768);
  EXPECT_EQ(info({.max_context = 10}).max_batch, 256);
  EXPECT_EQ(info({.kv_cache_tokens = 129}).kv_cache_tokens, 256);
  EXPECT_TRUE(warnings_.empty());
  expect_error([&] { info({.max_context = 4097}); }, {"max_context", "4096"});
}

TEST_F(Sizes, OnlyAnExplicitPoolIsCommittedAndItHasRoomForEveryLayer) {
  model_.windows = {100, 100, 0};
  EXPECT_EQ(model_.deployment().config.committed_pages, 0);
  const Deployment given = model_.deployment({.kv_cache_tokens = 5 * kPageTokens});
  EXPECT_EQ(given.config.committed_pages, 5 + 2 * 4);
  EXPECT_EQ(given.config.pages, 5 + 2 * 4);
  EXPECT_EQ(given.info.kv_cache_tokens, 5 * kPageTokens);
}

TEST_F(Sizes, AWindowCountsOnlyWhatItHolds) {
  model_.windows = {100, 100, 0};
  constexpr int kContext = FakeModel::kMaxPositions;
  constexpr int kPages = 32 + 2 * 3;  // a window, a page of rows, and a page that they straddle
  constexpr int kWholeStep = 2;
  EXPECT_EQ(model_.deployment({.kv_cache_tokens = kContext}).config.pages, kPages + kWholeStep);
  EXPECT_EQ(model_.deployment({.kv_cache_tokens = 2 * kContext}).config.pages,
            2 * kPages + kWholeStep);
  leave_room_for(kPages * 100 / 85 + 1);
  EXPECT_EQ(info().max_context, kContext);
  EXPECT_EQ(info().kv_cache_tokens, kContext);
}

TEST_F(Sizes, ThePoolHasAStateForEachWholeContextAndAFewSnapshots) {
  model_.state_pages = 20;
  const auto pages = [&](const EngineOptions& options) {
    return model_.deployment(options).config.pages;
  };
  EXPECT_EQ(pages({.prefix_cache = false}), 256 * (32 + 20));
  EXPECT_EQ(info().kv_cache_tokens, 256 * FakeModel::kMaxPositions);
  EXPECT_EQ(info().max_batch, 256);
  EXPECT_EQ(pages({.kv_cache_tokens = 640, .prefix_cache = false}), 5 + 20);
  EXPECT_EQ(pages({.kv_cache_tokens = 640}), 5 + 20 + 3 * 20);
  leave_room_for(25);
  EXPECT_EQ(pages({.kv_cache_tokens = 640}), 5 + 20);
}

TEST_F(Sizes, TheContextLeavesRoomForAState) {
  model_.state_pages = 20;
  leave_room_for(36);
  EXPECT_EQ(info().max_context, 10 * kPageTokens);
  EXPECT_EQ(info().max_batch, 1);
  leave_room_for(20);
  expect_error<DeviceError>([&] { info({.max_context = 100}); },
                            {"recurrent state takes 200000 bytes", "smaller model"});
}

TEST_F(Sizes, TheContextIsTheModelsOrWhatFits) {
  const auto context = [&](size_t pages) {
    leave_room_for(pages);
    Checkpoint checkpoint;
    checkpoint.spec.dimensions = {.vocab_size = 300, .max_positions = 1 << 17};
    const EngineOptions options{.warn = [](const std::string& text) { ADD_FAILURE() << text; }};
    return deploy(std::move(checkpoint), nullptr, model_.device(), options).info.max_context;
  };
  EXPECT_EQ(context(5000), 1 << 17);
  EXPECT_EQ(context(1001), 850 * kPageTokens);
}

TEST_F(Sizes, ThePoolKeepsToItsShareAndSaysSoIfThatIsLittle) {
  leave_room_for(1001);
  EXPECT_EQ(info().kv_cache_tokens, 850 * kPageTokens);
  EXPECT_TRUE(warnings_.empty());
  leave_room_for(101);
  const EngineInfo fitted = info();
  EXPECT_EQ(fitted.kv_cache_tokens, 85 * kPageTokens);
  EXPECT_EQ(fitted.max_context, FakeModel::kMaxPositions);
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("kv_cache_tokens shrank from 1048576 to 10880")));
}

TEST_F(Sizes, TheContextAndTheBatchFollowThePoolDown) {
  leave_room_for(20);
  const EngineInfo fitted = info();
  EXPECT_EQ(fitted.max_context, fitted.kv_cache_tokens);
  EXPECT_EQ(fitted.max_batch, fitted.kv_cache_tokens / kPageTokens);
  EXPECT_THAT(warnings_,
              ElementsAre(AllOf(HasSubstr("max_context shrank"), HasSubstr("max_batch shrank"))));
}

// Takes a GPU's steps, and lays its memory out as the CPU does.
class SmallCard : public Device {
 public:
  std::string name() const override { return "cuda:0"; }
  std::string description() const override { return ""; }
  size_t free_bytes() const override { return 24'000'000'000; }
  bool asynchronous() const override { return true; }
  double measure_bandwidth() const override { return 1; }
  int state_pages(const Plan& plan, const BackendConfig& config) const override {
    return cpu_->state_pages(plan, config);
  }
  MemoryUse memory_for(const Plan& plan, const BackendConfig& config) const override {
    return cpu_->memory_for(plan, config);
  }
  std::unique_ptr<Backend> load(const Plan& /*plan*/,
                                const BackendConfig& /*config*/) const override {
    return nullptr;
  }

 private:
  std::unique_ptr<Device> cpu_ = choose_device({.device = "cpu", .threads = 1});
};

TEST_F(Sizes, LargeModelsInInt4HaveLongContextsIn24GB) {
  for (const auto& [shape, context] : {std::pair{"qwen3.5-27b", 65536}, {"gemma-4-31b", 32768}}) {
    const EngineInfo fitted = deploy(random_checkpoint(shape), nullptr,
                                     std::make_unique<SmallCard>(), {.precision = "int4"})
                                  .info;
    EXPECT_GE(fitted.max_context, context) << shape;
  }
}

TEST_F(Sizes, ThePoolOnTheCpuKeepsWithinALimitOnTheAddressSpace) {
  const ModelSpec spec = test::random_model({});
  const test::MemoryCap cap(200);
  const Deployment deployment =
      deploy({.spec = spec}, nullptr, choose_device({.device = "cpu"}), {});
  EXPECT_LT(deployment.info.kv_cache_bytes, 200 << 20);
}

TEST_F(Sizes, ExplicitValuesThatDoNotFitReportBytesNeededAndFree) {
  leave_room_for(20);
  EXPECT_EQ(info({.kv_cache_tokens = 20 * kPageTokens}).kv_cache_tokens, 20 * kPageTokens);
  expect_error<DeviceError>([&] { info({.kv_cache_tokens = 21 * kPageTokens}); },
                            {"1210000 bytes", "1200000 bytes", "Lower kv_cache_tokens"});
  expect_error<DeviceError>([&] { info({.max_context = 4096}); },
                            {"1320000 bytes", "Lower max_context"});
  expect_error<DeviceError>([&] { info({.kv_cache_tokens = 128'000'000'000}); },
                            {"10000001000000 bytes"});
  model_.free_bytes = 1000;
  expect_error<DeviceError>([&] { info(); }, {"1000 bytes", "smaller model"});
}

}  // namespace
}  // namespace warpfuse
