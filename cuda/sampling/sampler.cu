// A team of CTAs makes each draw, over the whole vocabulary. The last CTA to finish reports the
// result, so a greedy draw without log-probabilities needs no barrier.
#include "cuda/sampling/sampler.h"

#include <algorithm>

#include "cuda/common/launch.cuh"
#include "cuda/sampling/threshold.cuh"
#include "model/token_mask.h"

namespace warpfuse::cuda {
namespace {

constexpr int kCtaTokens = 4 * kTeamThreads;

class Sampler {
 public:
  __device__ Sampler(const SampleArguments& arguments, const Draw& draw)
      : arguments_(arguments),
        draw_(draw),
        settings_(draw.settings),
        scratch_(arguments.scratch[blockIdx.y]),
        logits_(arguments.logits + static_cast<size_t>(draw.logits_row) * arguments.pitch),
        team_(scratch_, arguments.spin_limit) {}

  __device__ __forceinline__ void run() {
    find_best();
    if (random() || reports_logprobs()) team_.sync();
    if (reports_logprobs()) find_logprobs();
    if (random()) draw_token();
    if (!team_.leave()) return;
    report();
    __syncthreads();
    clean_up();
  }

 private:
  __device__ bool random() const { return settings_.temperature > 0; }
  __device__ bool reports_logprobs() const { return settings_.logprobs >= 0; }
  __device__ int alternatives() const { return min(settings_.logprobs, arguments_.vocab_size); }
  __device__ size_t slot_offset() const {
    return static_cast<size_t>(draw_.slot) * arguments_.pitch;
  }

  // Calls `visit(token, logit, score)` for this CTA's tokens.
  template <class Visitor>
  __device__ __forceinline__ void for_each_token(Visitor visit) const {
    for (int first = blockIdx.x * kCtaTokens + threadIdx.x * 4; first < arguments_.vocab_size;
         first += gridDim.x * kCtaTokens) {
      alignas(16) float logits[4];
      alignas(16) float biases[4] = {};
      alignas(16) uint32_t uses[4] = {};
      const auto load = [&](void* to, const auto* from) {
        *static_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from + first);
      };
      load(logits, logits_);
      if (draw_.biased) load(biases, arguments_.biases + kTokenTables * slot_offset());
      if (settings_.penalises()) {
        load(uses, arguments_.uses + kTokenTables * slot_offset());
        for (int guess = 0; guess < draw_.role.guesses; ++guess) {
          const int token = arguments_.slot_tokens[token_place(draw_.slot, drafted_token(guess))];
#pragma unroll
          for (int i = 0; i < 4; ++i) uses[i] += token == first + i ? 1 : 0;
        }
      }
      if (draw_.masked) {
        const uint32_t allowed = arguments_.masks[(slot_offset() + first) / kMaskWordBits];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if ((allowed >> (first + i) % kMaskWordBits & 1) == 0) biases[i] = kBanned;
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i >= arguments_.vocab_size) break;
        visit(first + i, logits[i], penalise(logits[i] + biases[i], uses[i], settings_));
      }
    }
  }

  __device__ __forceinline__ void find_best() {
    uint64_t best_score = 0;
    uint64_t best_logit = 0;
    for_each_token([&](int token, float logit, float score) {
      best_score = max(best_score, Ranked::of(score, token).bits);
      best_logit = max(best_logit, Ranked::of(logit, token).bits);
      if (!isfinite(logit)) scratch_.non_finite = 1;
    });
    team_.raise(scratch_.best_score, best_score);
    if (reports_logprobs()) team_.raise(scratch_.best_logits[0], best_logit);
  }

  // The softmax's denominator, then the runners-up one by one.
  __device__ __forceinline__ void find_logprobs() {
    const float best = Ranked{scratch_.best_logits[0]}.value();
    uint64_t mass = 0;
    for_each_token([&](int, float logit, float) { mass += mass_of(logit - best); });
    team_.add(scratch_.raw_mass, mass);

    for (int rank = 1; rank < alternatives(); ++rank) {
      const uint64_t ceiling = scratch_.best_logits[rank - 1];
      uint64_t next = 0;
      for_each_token([&](int token, float logit, float) {
        if (const uint64_t bits = Ranked::of(logit, token).bits; bits < ceiling)
          next = max(next, bits);
      });
      team_.raise(scratch_.best_logits[rank], next);
      team_.sync();
    }
  }

  __device__ __forceinline__ void draw_token() {
    __shared__ SharedHistogram histogram;
    const Ranked best{scratch_.best_score};
    if (!isfinite(best.value())) return team_.raise(scratch_.winner, best.bits);
    const auto tempered = [&](float score) {
      return temper(score, best.value(), settings_.temperature);
    };
    uint32_t threshold = 0;
    const auto for_each_kept = [&](auto visit) {
      for_each_token([&](int token, float, float score) {
        if (key_of(score) >= threshold) visit(token, score);
      });
    };

    // Raise the threshold for top-k, and then for top-p among what is left
    if (settings_.top_k > 0 && settings_.top_k < arguments_.vocab_size) {
      threshold = find_threshold(
          team_, histogram, scratch_.top_k_bins, for_each_kept, [](float) { return uint64_t{1}; },
          [&](uint64_t) { return static_cast<uint64_t>(settings_.top_k); });
    }
    if (settings_.top_p < 1) {
      threshold = find_threshold(
          team_, histogram, scratch_.top_p_bins, for_each_kept,
          [&](float score) { return mass_of(tempered(score)); },
          [&](uint64_t total) { return top_p_limit(settings_.top_p, total); });
    }

    // Gumbel-max over the kept tokens, less those below min-p
    const float lowest = logf(settings_.min_p);
    const int misses = arguments_.misses != nullptr ? arguments_.misses[draw_.slot] : 0;
    const uint64_t key = draw_key(settings_.seed, draw_.role.position - misses);
    uint64_t winner = 0;
    for_each_kept([&](int token, float score) {
      if (tempered(score) < lowest) return;
      winner = max(winner, Ranked::of(tempered(score) + gumbel_noise(key, token), token).bits);
    });
    team_.raise(scratch_.winner, winner);
  }

  __device__ __forceinline__ void report() const {
    RowResult& result = arguments_.results[draw_.result];
    const auto logprob = [&](float logit) {
      return logit - Ranked{scratch_.best_logits[0]}.value() -
             logf(static_cast<float>(scratch_.raw_mass) / kUnitMass);
    };
    if (static_cast<int>(threadIdx.x) < alternatives()) {
      const Ranked entry{scratch_.best_logits[threadIdx.x]};
      result.top[threadIdx.x] = {entry.token(), logprob(entry.value())};
    }
    if (threadIdx.x != 0) return;

    int token = draw_.target;
    if (token < 0) {
      token = Ranked{random() ? scratch_.winner : scratch_.best_score}.token();
      if (token < 0) token = 0;  // only after a wait gave up, but the next step embeds it
      arguments_.slot_tokens[token_place(draw_.slot, draw_.role.token)] = token;
      if (settings_.penalises() && draw_.role.token == kSampledToken)
        ++arguments_.uses[kTokenTables * slot_offset() + token];
    }
    result.token = token;
    result.finite = scratch_.non_finite == 0;
    if (reports_logprobs()) result.logprob = logprob(logits_[token]);
  }

  __device__ __forceinline__ void clean_up() const {
    const size_t bytes = random() ? sizeof(DrawScratch) : offsetof(DrawScratch, top_k_bins);
    auto* words = reinterpret_cast<uint64_t*>(&scratch_);
    for (int i = threadIdx.x; i < bytes / sizeof(uint64_t); i += kTeamThreads) words[i] = 0;
  }

  const SampleArguments& arguments_;
  const Draw& draw_;
  const SamplerSettings& settings_;
  DrawScratch& scratch_;
  const float* logits_;
  Team team_;
};

__global__ void __launch_bounds__(kTeamThreads, 2)
    sample(const __grid_constant__ SampleArguments arguments) {
  Sampler(arguments, arguments.draws[blockIdx.y]).run();
}

struct Verification {
  const VerifiedDraft* drafts;
  int draft_count;
  int slots;
  int32_t* misses;
  int32_t* slot_tokens;
  uint32_t* uses;
  size_t uses_pitch;
  RowResult* results;
};

constexpr int kVerifyingThreads = 128;

// One CTA, with a thread for each draft.
__global__ void keep_hits_of(const Verification step) {
  for (int slot = threadIdx.x; slot < step.slots; slot += kVerifyingThreads) step.misses[slot] = 0;
  __syncthreads();
  for (int index = threadIdx.x; index < step.draft_count; index += kVerifyingThreads) {
    const auto [slot, guesses, result, penalised] = step.drafts[index];
    const int hits = keep_hits(step.slot_tokens + token_place(slot, kSampledToken), guesses,
                               penalised ? step.uses + slot * step.uses_pitch : nullptr);
    step.results[result].hits = hits;
    step.misses[slot] = guesses - hits;
  }
}

}  // namespace

int prepare_sampler() {
  load_kernel(keep_hits_of);
  return std::min(resident_ctas(reinterpret_cast<const void*>(sample), kTeamThreads, 0), 2);
}

void launch_sampler(SampleArguments& arguments, std::span<const Draw> draws, cudaStream_t stream) {
  while (!draws.empty()) {
    const int count = std::min(static_cast<int>(draws.size()), kLaunchDraws);
    std::ranges::copy(draws.first(count), arguments.draws);
    draws = draws.subspan(count);

    // A team of one never waits for another CTA, so it need not be resident with the rest.
    const int team =
        std::clamp(arguments.most_ctas / count, 1, ceil_div(arguments.vocab_size, kCtaTokens));
    const dim3 grid(team, count);
    const auto* kernel = reinterpret_cast<const void*>(sample);
    void* parameters[] = {&arguments};
    check(team > 1 ? cudaLaunchCooperativeKernel(kernel, grid, kTeamThreads, parameters, 0, stream)
                   : cudaLaunchKernel(kernel, grid, kTeamThreads, parameters, 0, stream),
          "launching the sampler");
  }
}

void launch_keep_hits(const SampleArguments& arguments, std::span<const VerifiedDraft> drafts,
                      std::span<int32_t> misses, cudaStream_t stream) {
  if (drafts.empty()) return;
  keep_hits_of<<<1, kVerifyingThreads, 0, stream>>>({
      .drafts = drafts.data(),
      .draft_count = static_cast<int>(drafts.size()),
      .slots = static_cast<int>(misses.size()),
      .misses = misses.data(),
      .slot_tokens = arguments.slot_tokens,
      .uses = arguments.uses,
      .uses_pitch = size_t{kTokenTables} * arguments.pitch,
      .results = arguments.results,
  });
  check(cudaGetLastError(), "launching the sampler");
}

}  // namespace warpfuse::cuda
