// Times the parts of a layer of prefill on a Hopper GPU, and prints each in microseconds.
//
//   time_prefill SHAPE bf16|fp8|int8 ROWS [PART ...]
//
// The shape must be a Llama's. Successive launches take different layers, so that no weights are
// found in the L2 cache.
#include <algorithm>
#include <cstdio>
#include <functional>
#include <string>

#include "checkpoint/checkpoint.h"
#include "core/error.h"
#include "cuda/gemm/gemm.h"
#include "cuda/prefill_rig.h"
#include "support/driver.h"

namespace warpfuse::test {
namespace {

using namespace cuda;

constexpr int kLayers = 4;
constexpr int kLayerOps = 5;
constexpr int kAttention = 1;
constexpr float kMilliseconds = 800;  // for each part: long enough for the clock to settle

Plan first_layers(ModelSpec& spec, std::string_view mode) {
  spec.layers.resize(kLayers);
  spec.dimensions.vocab_size = 1024;
  spec.token_embedding = spec.token_embedding.slice_rows(0, spec.dimensions.vocab_size);
  spec.head = {spec.token_embedding};
  const QuantType type = quant_type_named(mode).value_or(QuantType::kNone);
  return plan_for(spec, {.type = type, .prefill_type = type});
}

class Timer {
 public:
  Timer(const PrefillRig& rig, std::span<char*> wanted) : rig_(rig), wanted_(wanted) {}

  void time_all() const {
    rig_.run(rig_.ops());
    report_laps("block", [&] { rig_.run(rig_.ops().subspan(1)); });
    report("attention", [&](int layer) { rig_.run(ops_of(layer).subspan(kAttention, 1)); });
    time_linear("qkv", 0);
    time_linear("out", 2);
    time_linear("up", 3);
    time_linear("down", 4);
  }

 private:
  std::span<const PassOp> ops_of(int layer) const {
    return rig_.ops().subspan(1 + layer * kLayerOps, kLayerOps);
  }

  // All of it, then its GEMM alone, and then that with no epilogue but a 16-bit store.
  void time_linear(const std::string& name, int index) const {
    const auto whole = [&](int layer) { rig_.run(ops_of(layer).subspan(index, 1)); };
    whole(0);
    report(name, whole);
    report(name + "_gemm",
           [&](int layer) { launch_sm90_gemm(rig_.context(), ops_of(layer)[index], rig_.pass()); });
    const DeviceMemory outputs =
        allocate_device(size_t{4} * rig_.pass().row_count * ops_of(0)[index].linear.pairs());
    report(name + "_plain", [&](int layer) {
      PassOp op = ops_of(layer)[index];
      op.linear.epilogue = Epilogue::kStoreOperand;
      op.linear.output = outputs.get();
      launch_sm90_gemm(rig_.context(), op, rig_.pass());
    });
  }

  void report(const std::string& part, const std::function<void(int)>& launch) const {
    report_laps(part, [&] {
      for (int layer = 0; layer < kLayers; ++layer) launch(layer);
    });
  }

  // A lap takes each layer once.
  void report_laps(const std::string& part, const std::function<void()>& lap) const {
    if (!wanted_.empty() && std::ranges::count(wanted_, part) == 0) return;
    const int laps = 1 + static_cast<int>(kMilliseconds / milliseconds(lap, 1));
    milliseconds(lap, laps / 4);
    std::printf("%s %.1f\n", part.c_str(), milliseconds(lap, laps) * 1000 / (laps * kLayers));
  }

  float milliseconds(const std::function<void()>& lap, int laps) const {
    return time_launches(rig_.context().stream, [&] {
      for (int done = 0; done < laps; ++done) lap();
    });
  }

  const PrefillRig& rig_;
  std::span<char*> wanted_;
};

void run(std::span<char*> arguments) {
  if (arguments.size() < 4) {
    fail<std::invalid_argument>("usage: time_prefill SHAPE bf16|fp8|int8 ROWS [PART ...]");
  }
  Checkpoint checkpoint = random_checkpoint(arguments[1]);
  const PrefillRig rig(first_layers(checkpoint.spec, arguments[2]), DType::kBF16,
                       std::stoi(arguments[3]));
  if (!rig.context().sm90) fail<DeviceError>("this needs a Hopper GPU and a build for sm_90a");
  Timer(rig, arguments.subspan(4)).time_all();
}

}  // namespace
}  // namespace warpfuse::test

int main(int count, char** arguments) try {
  warpfuse::test::run({arguments, arguments + count});
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
