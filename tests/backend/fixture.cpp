#include "backend/fixture.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <iterator>
#include <limits>
#include <numeric>

#include "core/error.h"
#include "cpu/cpu_device.h"
#include "cuda/runtime/cuda_device.h"

namespace warpfuse::test {
namespace {

BackendConfig config_for(DType dtype) {
  return {
      .dtype = dtype, .max_context = kMaxContext, .slots = kSlots, .pages = 64, .max_rows = 640};
}

// Logits have a standard deviation of about 1. In 16 bits a back end may round both operands of
// every product, which moves the worst logit of these models by 4 to 17 units of roundoff. In FP32
// the order of the sums counts for more than that.
float tolerance_of(DType dtype) {
  if (dtype == DType::kF32) return 1e-4F;
  return 32 * (dtype == DType::kF16 ? 0x1p-11F : 0x1p-8F);
}

std::string describe(const Answer& answer) {
  return concat("slot ", answer.slot, " position ", answer.position, " (",
                answer.kind == RowKind::kPrompt ? "prompt" : "generated", ", batch of ",
                answer.batch_rows, ")");
}

// How one row's logits differ. A NaN is infinitely far from anything.
struct Gap {
  Gap(const Answer& actual, const Answer& expected) {
    for (size_t index = 0; index < actual.logits.size(); ++index) {
      float gap = std::abs(actual.logits[index] - expected.logits[index]);
      if (std::isnan(gap)) gap = std::numeric_limits<float>::infinity();
      mean += gap / static_cast<float>(actual.logits.size());
      if (gap <= largest) continue;
      largest = gap;
      token = index;
    }
  }

  float largest = 0;
  float mean = 0;
  size_t token = 0;
};

// Sums up the rows that fail: how many, which, and the first and the worst in detail.
testing::AssertionResult compare(const Answers& actual, const Answers& expected,
                                 const std::function<bool(size_t row)>& passes) {
  if (actual.empty() || actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " rows against " << expected.size();
  }
  std::vector<size_t> failed;
  for (size_t row = 0; row < actual.size(); ++row) {
    if (!passes(row)) failed.push_back(row);
  }
  if (failed.empty()) return testing::AssertionSuccess();

  const auto gap_of = [&](size_t row) { return Gap(actual[row], expected[row]); };
  const auto detail = [&](size_t row) {
    const Answer& got = actual[row];
    const Answer& wanted = expected[row];
    const Gap gap = gap_of(row);
    std::string text = describe(got) + ": ";
    if (!got.logits.empty()) {
      text +=
          concat("logit ", gap.token, " is ", got.logits[gap.token], " for ",
                 wanted.logits[gap.token], ", gap ", gap.largest, ", mean gap ", gap.mean, "; ");
    }
    return text + concat("token ", got.result.token, " for ", wanted.result.token, ", logprob ",
                         got.result.logprob, " for ", wanted.result.logprob,
                         got.result.finite ? "" : ", flagged as not finite");
  };
  const size_t worst =
      std::ranges::max(failed, {}, [&](size_t row) { return gap_of(row).largest; });
  const auto prompts =
      std::ranges::count(failed, RowKind::kPrompt, [&](size_t row) { return actual[row].kind; });
  auto failure = testing::AssertionFailure();
  failure << failed.size() << " of " << actual.size() << " rows differ, " << prompts
          << " of them prompt rows\n  first: " << detail(failed.front())
          << "\n  worst: " << detail(worst) << "\n  slot:position";
  for (size_t index = 0; index < std::min<size_t>(failed.size(), 12); ++index) {
    failure << " " << actual[failed[index]].slot << ":" << actual[failed[index]].position;
  }
  return failure << ", last " << describe(actual[failed.back()]);
}

std::vector<Target> with_models(const std::vector<Target>& targets,
                                const std::vector<std::string>& models) {
  std::vector<Target> all;
  for (const Target& target : targets) {
    for (const std::string& model : models) {
      if (target.device != "cpu" || !is_only_for_gpus(model))
        all.emplace_back(target).model = model;
    }
  }
  return all;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Target& target) {
  stream << target.device << "_" << name_of(target.dtype);
  return target.model.empty() ? stream : stream << "_" << target.model;
}

std::vector<Target> targets() {
  std::vector<Target> all;
  for (const char* device : {"cpu", "cuda"}) {
    for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
      all.push_back({device, dtype});
    }
  }
  return all;
}

std::vector<Target> targets_with_models() { return with_models(targets(), model_names()); }

std::vector<Target> quantized_targets() {
  std::vector<Target> all = targets();
  std::erase_if(all, [](const Target& target) {
    return target.dtype == (target.device == "cpu" ? DType::kBF16 : DType::kF32);
  });
  return all;
}

std::vector<Target> targets_with_quantized_models() {
  return with_models(quantized_targets(), quantized_model_names());
}

std::vector<Target> targets_with_quantized_prompts() {
  return with_models(quantized_targets(), quantized_prompt_model_names());
}

std::vector<Target> fp8_cache_targets() {
  std::vector<Target> all = quantized_targets();
  for (Target& target : all) target.fp8_cache = true;
  return all;
}

std::vector<Target> fp8_cache_targets_with_models() {
  return with_models(fp8_cache_targets(),
                     {"gpt2", "head80", "oddwidths", "qwen2", "qwen3", "largeheads", "qwen35",
                      "deltaodd", "gemma4", "gemma4e2b", "sinks"});
}

std::vector<Target> targets_with_mixtures() {
  std::vector<Target> all = with_models(targets(), mixture_names());
  std::ranges::copy(with_models(quantized_targets(), quantized_mixture_names()),
                    std::back_inserter(all));
  return all;
}

std::vector<Target> recurrent_targets() {
  std::vector<Target> all;
  for (const auto& some : {targets_with_models(), targets_with_quantized_models(),
                           targets_with_quantized_prompts(), fp8_cache_targets_with_models()}) {
    std::ranges::copy_if(some, std::back_inserter(all), [](const Target& target) {
      return recipe_of(target.model).delta.value_heads > 0;
    });
  }
  return all;
}

std::string name_with_cache(const testing::TestParamInfo<Target>& test) {
  return testing::PrintToString(test.param) + (test.param.fp8_cache ? "_fp8cache" : "");
}

Driver load_reference(const ModelSpec& spec, const WeightRecipe& weights) {
  return load_reference(plan_for(spec, weights));
}

Driver load_reference(const Plan& plan) {
  return {*open_cpu_device(0, cpu::kReferenceKernels), plan, config_for(DType::kF32)};
}

Driver load_twin(const ModelSpec& spec, const BackendConfig& config) {
  return {*open_cpu_device(0, cpu::kReferenceKernels), spec, config};
}

void BackendTest::SetUp() {
  const bool on_gpu = GetParam().device == "cuda";
  // A GPU that is present but unusable fails the test.
  if (on_gpu && !nvidia_gpu_present()) GTEST_SKIP() << "needs an NVIDIA GPU";
  device_ = on_gpu ? open_cuda_device(0) : open_cpu_device(0);
  if (GetParam().dtype == DType::kBF16 && !device_->has_bf16()) GTEST_SKIP() << "needs BF16";
}

void ModelTest::SetUp() {
  BackendTest::SetUp();
  if (IsSkipped() || weights_of(GetParam().model).prefill_type == QuantType::kNone) return;
  if (!device().quantizes_inputs())
    GTEST_SKIP() << "prompts cannot quantise their inputs on " << device().description();
}

BackendConfig BackendTest::config() const {
  BackendConfig config = config_for(GetParam().dtype);
  config.fp8_cache = GetParam().fp8_cache;
  return config;
}

testing::AssertionResult BackendTest::near(const Answers& actual, const Answers& reference) const {
  const float tolerance = tolerance_of(GetParam().dtype);
  float largest = 0;
  auto result = compare(actual, reference, [&](size_t row) {
    const float gap = Gap(actual[row], reference[row]).largest;
    largest = std::max(largest, gap);
    return gap <= tolerance && actual[row].result.finite;
  });
  RecordProperty("share_of_tolerance", concat(largest / tolerance));
  return result << "\n  tolerance " << tolerance;
}

const ModelSpec& ModelTest::model() {
  static std::map<std::string, ModelSpec> models;
  const std::string& name = GetParam().model;
  if (!models.contains(name)) models[name] = random_model(recipe_of(name));
  return models[name];
}

const Plan& ModelTest::plan() const {
  static std::map<std::string, Plan> plans;
  WeightRecipe weights = weights_of(GetParam().model);
  weights.device = &device();
  const std::string key = GetParam().device + GetParam().model;
  if (!plans.contains(key)) plans[key] = plan_for(model(), weights);
  return plans[key];
}

testing::AssertionResult identical(const Answers& actual, const Answers& expected) {
  return compare(actual, expected, [&](size_t row) {
    const Answer& got = actual[row];
    const Answer& wanted = expected[row];
    return std::ranges::equal(std::as_bytes(std::span(got.logits)),
                              std::as_bytes(std::span(wanted.logits))) &&
           got.result.finite && got.result.token == wanted.result.token &&
           got.result.logprob == wanted.result.logprob;
  });
}

Distance::Distance(const Answers& left, const Answers& right) {
  for (size_t row = 0; row < left.size(); ++row) {
    const std::vector<float>& logits = left[row].logits;
    const double squares =
        std::inner_product(logits.begin(), logits.end(), right.at(row).logits.begin(), 0.0,
                           std::plus(), [](double a, double b) { return (a - b) * (a - b); });
    const double mean_square = squares / static_cast<double>(logits.size());
    worst_row = std::isnan(mean_square) ? HUGE_VAL : std::max(worst_row, std::sqrt(mean_square));
    overall += mean_square;
  }
  overall = std::sqrt(overall / static_cast<double>(left.size()));
}

void expect_within_noise(const RoundedAndNot& actual, const RoundedAndNot& reference) {
  const Distance noise(reference.rounded, reference.unrounded);
  const Distance rounding(actual.unrounded, reference.unrounded);
  const Distance gap(actual.rounded, reference.rounded);
  testing::Test::RecordProperty("gap_to_noise", concat(gap.overall / noise.overall));
  ASSERT_GT(noise.overall, 0x1p-9) << "the reference does not round";
  EXPECT_LE(gap.overall, 1.5 * (noise.overall + rounding.overall));
  EXPECT_LE(gap.worst_row, 1.5 * (noise.worst_row + rounding.worst_row));

  const Distance own_noise(actual.rounded, actual.unrounded);
  EXPECT_GE(own_noise.overall, noise.overall / 1.5) << "this back end does not round alike";
  EXPECT_LE(own_noise.overall, 1.5 * (noise.overall + rounding.overall));
}

Feed next_rows(const Driver& driver, int slot, RowKind kind, int count, Ask ask) {
  // Token 0 stays out, for tests that spoil its embedding.
  std::vector<int32_t> tokens =
      random_tokens(driver.position(slot) + count, driver.vocab_size() - 1, slot);
  tokens.erase(tokens.begin(), tokens.end() - count);
  for (int32_t& token : tokens) ++token;
  return {slot, kind, tokens, ask};
}

std::vector<std::vector<int>> prompt_cuts(const Driver& driver) {
  if (driver.recurrent()) return {{128, 128, 74}, {64, 192, 64, 10}};
  return {{128, 128, 74}, {1, 2, 61, 63, 2, 150, 50, 1}};
}

Answers in_steps(Driver& driver, int context, RowKind kind, const std::vector<int>& sizes) {
  driver.open(0);
  if (context > 0) driver.step({prompt(driver, 0, context, Ask::kNothing)});
  Answers answers;
  for (const int rows : sizes) append(answers, driver.step({next_rows(driver, 0, kind, rows)}));
  return answers;
}

void append(Answers& all, Answers more) { std::ranges::move(more, std::back_inserter(all)); }

Answers of_slot(const Answers& answers, int slot) {
  Answers some;
  std::ranges::copy_if(answers, std::back_inserter(some),
                       [&](const Answer& answer) { return answer.slot == slot; });
  return some;
}

}  // namespace warpfuse::test
