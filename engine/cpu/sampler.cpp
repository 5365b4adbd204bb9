#include "cpu/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace warpfuse::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

bool all_finite(std::span<const float> logits) {
  return std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); });
}

int32_t best_token(std::span<const float> scores) {
  return static_cast<int32_t>(std::ranges::max_element(scores) - scores.begin());
}

class LogSoftmax {
 public:
  explicit LogSoftmax(std::span<const float> logits) : peak_(std::ranges::max(logits)) {
    double total = 0;
    for (const float logit : logits) total += std::exp(logit - peak_);
    log_total_ = static_cast<float>(std::log(total));
  }

  float operator()(float logit) const { return logit - peak_ - log_total_; }

 private:
  float peak_;
  float log_total_;
};

// Fills `top`, best first, by insertion: after the first few tokens hardly any gets in.
void find_top(std::span<const float> logits, const LogSoftmax& logprob_of,
              std::span<TokenLogprob> top) {
  size_t found = 0;
  for (size_t token = 0; token < logits.size(); ++token) {
    size_t place = found;
    for (; place > 0 && logits[token] > logits[top[place - 1].token]; --place) {
      if (place < top.size()) top[place] = top[place - 1];
    }
    if (place < top.size()) top[place] = {static_cast<int32_t>(token), logprob_of(logits[token])};
    found = std::min(found + 1, top.size());
  }
}

// The tokens with a score of at least `lowest`.
template <class Weigh>
std::span<Candidate> gather(std::span<const float> scores, float lowest, const Weigh& weight_of,
                            std::span<Candidate> room) {
  size_t count = 0;
  for (const float score : scores) {
    if (score >= lowest) room[count++] = {score, weight_of(score)};
  }
  return room.first(count);
}

int32_t race(std::span<const float> scores, float best, float lowest,
             const SamplerSettings& settings, int position) {
  const uint64_t key = draw_key(settings.seed, position);
  const float lowest_tempered = std::log(settings.min_p);
  int32_t winner = 0;
  float highest = -kInfinity;
  for (int32_t token = 0; token < std::ssize(scores); ++token) {
    if (scores[token] < lowest) continue;
    const float tempered = temper(scores[token], best, settings.temperature);
    if (tempered < lowest_tempered) continue;
    const float noisy = tempered + gumbel_noise(key, token);
    if (noisy > highest) {
      highest = noisy;
      winner = token;
    }
  }
  return winner;
}

}  // namespace

Sampler::Sampler(int vocab_size, int slots, int lanes, const Kernels& kernels, Arena& arena)
    : vocab_size_(vocab_size),
      lanes_(lanes),
      kernels_(kernels),
      slots_(arena.allocate<Slot>(slots)),
      biases_(arena.allocate<float>(slots * vocab_size_)),
      uses_(arena.allocate<uint32_t>(slots * vocab_size_)),
      scores_(arena.allocate<float>(lanes * vocab_size_)),
      candidates_(arena.allocate<Candidate>(lanes * vocab_size_)) {}

void Sampler::open(int slot, const SamplerSettings& settings, std::span<const TokenBias> biases,
                   std::span<const int32_t> prompt) {
  slots_[slot] = {settings, !biases.empty()};
  if (!biases.empty()) {
    const std::span<float> table = part(biases_, slot);
    std::ranges::fill(table, 0.0F);
    for (const auto& [token, bias] : biases) table[token] = bias;
  }
  if (settings.penalises()) {
    const std::span<uint32_t> uses = part(uses_, slot);
    std::ranges::fill(uses, 0U);
    for (const int32_t token : prompt) uses[token] = kInPrompt;
  }
}

RowResult Sampler::score(const float* logits, int32_t target) const {
  const std::span raw(logits, vocab_size_);
  return {.token = target, .logprob = LogSoftmax(raw)(raw[target]), .finite = all_finite(raw)};
}

RowResult Sampler::draw(const float* logits, int slot, int position, int lane) {
  const std::span raw(logits, vocab_size_);
  const SamplerSettings& settings = slots_[slot].settings;
  const std::span<const float> scores = adjust(raw, slot, lane);
  RowResult result{.token = best_token(scores), .finite = all_finite(raw)};

  // Biases and penalties can push even the best score out of range, which leaves nothing to draw.
  const float best = scores[result.token];
  if (settings.temperature > 0 && result.finite && std::isfinite(best)) {
    result.token =
        race(scores, best, lowest_kept(scores, best, settings, lane), settings, position);
  }
  if (settings.penalises()) ++part(uses_, slot)[result.token];

  if (settings.logprobs >= 0) {
    const LogSoftmax logprob_of(raw);
    result.logprob = logprob_of(raw[result.token]);
    find_top(raw, logprob_of, std::span(result.top).first(settings.logprobs));
  }
  return result;
}

// Step 1: biases and penalties.
std::span<const float> Sampler::adjust(std::span<const float> logits, int slot, int lane) const {
  const Slot& state = slots_[slot];
  const bool penalised = state.settings.penalises();
  if (!state.biased && !penalised) return logits;

  const std::span<const float> biases = part(biases_, slot);
  const std::span<const uint32_t> uses = part(uses_, slot);
  const std::span<float> scores = part(scores_, lane);
  for (size_t token = 0; token < vocab_size_; ++token) {
    const float score = state.biased ? logits[token] + biases[token] : logits[token];
    scores[token] = penalised ? penalise(score, uses[token], state.settings) : score;
  }
  return scores;
}

// Steps 2 and 3: top-k and top-p. A banned token is below any result.
float Sampler::lowest_kept(std::span<const float> scores, float best,
                           const SamplerSettings& settings, int lane) const {
  const std::span<Candidate> room = part(candidates_, lane);
  float lowest = std::numeric_limits<float>::lowest();
  if (settings.top_k > 0) {
    const auto one = [](float /*score*/) { return uint64_t{1}; };
    lowest = kernels_.cutoff(gather(scores, lowest, one, room), settings.top_k);
  }
  if (settings.top_p < 1) {
    const auto mass = [&](float score) {
      return mass_of(temper(score, best, settings.temperature));
    };
    const std::span<Candidate> candidates = gather(scores, lowest, mass, room);
    uint64_t total = 0;
    for (const Candidate& candidate : candidates) total += candidate.weight;
    lowest = kernels_.cutoff(candidates, top_p_limit(settings.top_p, total));
  }
  return lowest;
}

}  // namespace warpfuse::cpu
