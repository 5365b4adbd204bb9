// The arithmetic of the Sample stage, which every back end shares.
//
//   1. score = penalise(logit + bias). If the temperature is 0 or the best score is not
//      finite, that score wins at once.
//   2. Top-k keeps a token if fewer than k scores are strictly higher, so ties stay together.
//   3. Top-p keeps a token if the strictly higher scores hold less than p of the mass that top-k
//      left. The best score always stays. Masses are integers, so sums have no order.
//   4. Min-p keeps a token if its tempered score is at least log(min_p).
//   5. The draw is the kept token with the highest tempered score plus Gumbel noise.
//
// Wherever a best token is taken, the lowest id wins a tie.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/math.h"

namespace warpfuse {

inline constexpr int kMaxTopLogprobs = 20;

// A request's options with every default resolved. As initialised, all are off.
struct SamplerSettings {
  float temperature = 0;  // 0, or a normal positive number
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  uint64_t seed = 0;
  int logprobs = -1;  // how many alternatives to report; -1 skips log-probabilities altogether

  WARPFUSE_HOST_DEVICE bool penalises() const {
    return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0;
  }
};

struct TokenBias {
  int32_t token = 0;
  float bias = 0;  // finite, or minus infinity to ban the token
};

// A sequence's use of one token: how often it was sampled, and this bit if the prompt has it.
inline constexpr uint32_t kInPrompt = 1U << 31;

WARPFUSE_HOST_DEVICE float penalise(float score, uint32_t use, const SamplerSettings& settings) {
  if (use == 0) return score;
  score = score > 0 ? score / settings.repetition_penalty : score * settings.repetition_penalty;
  const uint32_t count = use & ~kInPrompt;
  if (count == 0) return score;
  return score -
         fmaf(static_cast<float>(count), settings.frequency_penalty, settings.presence_penalty);
}

// At most 0. Subtracting first keeps a tiny temperature from overflowing.
WARPFUSE_HOST_DEVICE float temper(float score, float best_score, float temperature) {
  return (score - best_score) / temperature;
}

// Unnormalised probability in fixed point. A vocabulary of 2^23 tokens still sums within 64 bits.
inline constexpr float kUnitMass = 0x1p40F;

WARPFUSE_HOST_DEVICE uint64_t mass_of(float tempered) {
  return static_cast<uint64_t>(expf(tempered) * kUnitMass);
}

// Top-p keeps a token if the higher scores weigh less than this.
WARPFUSE_HOST_DEVICE uint64_t top_p_limit(float top_p, uint64_t total_mass) {
  return static_cast<uint64_t>(fmax(ceil(top_p * static_cast<double>(total_mass)), 1.0));
}

// Keys the noise of one draw. `position` is that of the row whose logits are sampled.
WARPFUSE_HOST_DEVICE uint64_t draw_key(uint64_t seed, int position) {
  return mix_bits(mix_bits(seed) + static_cast<uint64_t>(position));
}

WARPFUSE_HOST_DEVICE uint64_t noise_bits(uint64_t key, uint64_t token) {
  return mix_bits(key ^ mix_bits(token));
}

// A draw is won by large noise, which comes from a uniform number near 0. Floats are dense there,
// so even a token of probability 1e-10 is drawn at its true rate.
WARPFUSE_HOST_DEVICE float gumbel_noise(uint64_t key, int token) {
  const uint64_t bits = noise_bits(key, token);
  const float uniform = fminf(static_cast<float>(bits | 1U) * 0x1p-64F, 0x1.fffffep-1F);
  return -logf(-log1pf(-uniform));
}

}  // namespace warpfuse
