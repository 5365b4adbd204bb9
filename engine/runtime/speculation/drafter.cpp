#include "runtime/speculation/drafter.h"

#include <array>

namespace warpfuse {
namespace {

constexpr auto kDraftedRows = [] {
  std::array<int32_t, kDecodeRows> tokens{kSampledToken};
  for (int index = 0; index < kMaxDraftTokens; ++index) tokens[1 + index] = drafted_token(index);
  return tokens;
}();

double bits_read(const Plan& plan) {
  double bits = 0;
  for_each_linear(plan.stages, [&](const Linear& stage) {
    bits += bits_per_weight(stage.encoding.format, stage.inputs(), 16) * stage.inputs() *
            stage.outputs() * (stage.experts ? stage.experts->chosen : 1);
  });
  return bits;
}

}  // namespace

std::span<const int32_t> Drafter::rows(int /*slot*/, const Request& /*request*/, int guesses) {
  return std::span(kDraftedRows).first(1 + guesses);
}

std::unique_ptr<Drafter> make_drafter(const DrafterSpec* spec, const Plan& plan,
                                      const BackendConfig& config) {
  if (spec == nullptr) return make_lookup_drafter(config);
  return std::visit(
      Overloaded{[&](const DraftModel&) { return make_model_drafter(plan, config); },
                 [&](const MtpHead&) { return make_mtp_drafter(plan, config); },
                 [&](const DFlashHead& head) { return make_dflash_drafter(head, plan); }},
      spec->kind);
}

double share_of_weights(const Plan& model, int plan) {
  return plan < std::ssize(model.drafter) ? bits_read(model.drafter[plan]) / bits_read(model) : 0;
}

}  // namespace warpfuse
