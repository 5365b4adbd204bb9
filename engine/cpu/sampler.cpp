#include "cpu/sampler.h"

#include <algorithm>
#include <cmath>

#include "model/token_mask.h"

namespace warpfuse::cpu {
namespace {

class LogSoftmax {
 public:
  LogSoftmax(std::span<const float> logits, Peak peak, const Kernels& kernels)
      : peak_(logits[peak.token]),
        log_total_(static_cast<float>(std::log(kernels.sum_exponentials(logits, peak_)))) {}

  float operator()(float logit) const { return logit - peak_ - log_total_; }

 private:
  float peak_;
  float log_total_;
};

// Fills `top`, best first, by insertion: after the first few tokens hardly any gets in.
void find_top(std::span<const float> logits, const LogSoftmax& logprob_of,
              std::span<TokenLogprob> top, const Kernels& kernels) {
  if (top.empty()) return;
  for (size_t token = 0; token < logits.size();) {
    size_t place = std::min(token, top.size());
    for (; place > 0 && logits[token] > logits[top[place - 1].token]; --place) {
      if (place < top.size()) top[place] = top[place - 1];
    }
    if (place < top.size()) top[place] = {static_cast<int32_t>(token), logprob_of(logits[token])};
    ++token;
    if (token >= top.size()) token = kernels.find_at_least(logits, token, logits[top.back().token]);
  }
}

// The tokens whose value is at least `floor`.
template <class CandidateOf>
std::span<Candidate> gather(std::span<const float> values, float floor, const Kernels& kernels,
                            Candidate* room, const CandidateOf& candidate_of) {
  Candidate* end = room;
  for (size_t token = 0; (token = kernels.find_at_least(values, token, floor)) < values.size();
       ++token) {
    *end++ = candidate_of(token);
  }
  return {room, end};
}

}  // namespace

Sampler::Sampler(int vocab_size, int slots, int lanes, const Kernels& kernels, Arena& arena)
    : vocab_size_(vocab_size),
      lanes_(lanes),
      kernels_(kernels),
      slots_(arena.allocate<Slot>(slots)),
      tokens_(arena.allocate<int32_t>(size_t{kSlotTokens} * slots)),
      biases_(arena.allocate<float>(slots * vocab_size_)),
      uses_(arena.allocate<uint32_t>(slots * vocab_size_)),
      scores_(arena.allocate<float>(lanes * vocab_size_)),
      masses_(arena.allocate<float>(lanes * vocab_size_)),
      candidates_(arena.allocate<Candidate>(lanes * vocab_size_)) {}

void Sampler::open(int slot, const SamplerSettings& settings, std::span<const TokenBias> biases,
                   std::span<const int32_t> prompt, std::span<const int32_t> generated) {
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
    for (const int32_t token : generated) ++uses[token];
  }
}

void Sampler::mask(int slot, std::span<const uint32_t> allowed, std::span<const TokenBias> biases) {
  slots_[slot].biased = true;
  write_masked_biases(allowed, biases, part(biases_, slot));
}

RowResult Sampler::score(const float* logits, int slot, int32_t target) const {
  const std::span raw(logits, vocab_size_);
  const Peak peak = kernels_.find_peak(raw);
  RowResult result{.token = target, .finite = peak.finite};
  add_logprobs(raw, peak, slot, result);
  return result;
}

RowResult Sampler::draw(const float* logits, int slot, DrawRole role, int lane) {
  const std::span raw(logits, vocab_size_);
  const SamplerSettings& settings = slots_[slot].settings;
  const std::span<const float> scores = adjust(raw, slot, role.guesses, lane);
  const Peak raw_peak = kernels_.find_peak(raw);
  const Peak peak = scores.data() == logits ? raw_peak : kernels_.find_peak(scores);
  RowResult result{.token = peak.token, .finite = raw_peak.finite};

  // Biases and penalties can push even the best score out of range, which leaves nothing to draw.
  Candidates candidates{
      .scores = scores, .best = scores[peak.token], .temperature = settings.temperature};
  if (settings.temperature > 0 && result.finite && std::isfinite(candidates.best)) {
    if (settings.top_k > 0) candidates.lowest = top_k_cutoff(candidates, settings.top_k, lane);
    if (settings.top_p < 1) candidates.lowest = top_p_cutoff(candidates, settings.top_p, lane);
    result.token = kernels_.gumbel_max(candidates, std::log(settings.min_p),
                                       draw_key(settings.seed, role.position));
  }
  if (settings.logprobs >= 0) add_logprobs(raw, raw_peak, slot, result);
  return result;
}

void Sampler::keep(int slot, int32_t name, int32_t drawn) {
  tokens_[token_place(slot, name)] = drawn;
  if (uint32_t* uses = penalised_uses(slot); uses != nullptr && name == kSampledToken)
    ++uses[drawn];
}

void Sampler::set_draft(int slot, std::span<const int32_t> guesses) {
  if (guesses.empty() || guesses.front() < 0) return;
  std::ranges::copy(guesses, tokens_ + token_place(slot, drafted_token(0)));
}

int Sampler::keep_hits(int slot, int guesses) {
  return warpfuse::keep_hits(tokens_ + token_place(slot, kSampledToken), guesses,
                             penalised_uses(slot));
}

uint32_t* Sampler::penalised_uses(int slot) const {
  return slots_[slot].settings.penalises() ? part(uses_, slot).data() : nullptr;
}

void Sampler::add_logprobs(std::span<const float> logits, Peak peak, int slot,
                           RowResult& result) const {
  const LogSoftmax logprob_of(logits, peak, kernels_);
  const size_t alternatives = std::max(slots_[slot].settings.logprobs, 0);
  result.logprob = logprob_of(logits[result.token]);
  find_top(logits, logprob_of, std::span(result.top).first(std::min(alternatives, vocab_size_)),
           kernels_);
}

// Step 1: biases and penalties.
std::span<const float> Sampler::adjust(std::span<const float> logits, int slot, int guesses,
                                       int lane) const {
  const Slot& state = slots_[slot];
  const bool penalised = state.settings.penalises();
  if (!state.biased && !penalised) return logits;

  const std::span<const float> biases = part(biases_, slot);
  const std::span<const uint32_t> uses = part(uses_, slot);
  const std::span<float> scores = part(scores_, lane);
  const auto adjust_one = [&](size_t token, uint32_t more_uses) {
    const float score = state.biased ? logits[token] + biases[token] : logits[token];
    scores[token] = penalised ? penalise(score, uses[token] + more_uses, state.settings) : score;
  };
  for (size_t token = 0; token < vocab_size_; ++token) adjust_one(token, 0);
  const std::span<const int32_t> draft(tokens_ + token_place(slot, drafted_token(0)), guesses);
  for (const int32_t token : draft) adjust_one(token, std::ranges::count(draft, token));
  return scores;
}

// Step 2. Each of k stretches has a score as high as the lowest of their peaks, so no lower one
// can be among the best k. A banned token is below any result.
float Sampler::top_k_cutoff(const Candidates& candidates, int k, int lane) const {
  const size_t stretch = vocab_size_ / k;
  float floor = stretch == 0 ? candidates.lowest : candidates.best;
  for (size_t first = 0; first < k * stretch; first += stretch) {
    const std::span<const float> some = candidates.scores.subspan(first, stretch);
    floor = std::min(floor, some[kernels_.find_peak(some).token]);
  }
  const auto counted = [&](size_t token) { return Candidate{candidates.scores[token], 1}; };
  return kernels_.cutoff(gather(candidates.scores, std::max(floor, candidates.lowest), kernels_,
                                part(candidates_, lane).data(), counted),
                         k);
}

// Step 3. Tokens so light that all of them together fit in the dropped mass cannot hold the cutoff.
float Sampler::top_p_cutoff(const Candidates& candidates, float p, int lane) const {
  const std::span<float> masses = part(masses_, lane);
  const uint64_t total = kernels_.fill_masses(candidates, masses.data());
  const uint64_t limit = top_p_limit(p, total);
  const uint64_t light = std::max<uint64_t>((total - limit) / vocab_size_ / 2, 1);
  const auto weighed = [&](size_t token) {
    return Candidate{candidates.scores[token], static_cast<uint64_t>(masses[token])};
  };
  return kernels_.cutoff(
      gather(masses, static_cast<float>(light), kernels_, part(candidates_, lane).data(), weighed),
      limit);
}

}  // namespace warpfuse::cpu
