// The Sample stage on the GPU, as model/sampling.h specifies it.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <span>

#include "cuda/common/ops.h"
#include "cuda/common/spin_limit.h"
#include "model/slot_tokens.h"

namespace warpfuse::cuda {

// A threshold is found digit by digit, from a histogram of each.
inline constexpr int kDigitBits = 11;
inline constexpr int kDigitBins = 1 << kDigitBits;
inline constexpr int kDigits = 3;

// A launch's draws are among its parameters, which hold 4 KB.
inline constexpr int kLaunchDraws = 32;

// What the CTAs of one draw share. All zeros between launches.
struct DrawScratch {
  uint64_t arrivals;
  uint64_t departures;
  uint64_t non_finite;
  uint64_t best_score;
  uint64_t raw_mass;
  uint64_t winner;
  uint64_t best_logits[kMaxTopLogprobs];
  uint64_t top_k_bins[kDigits][kDigitBins];
  uint64_t top_p_bins[kDigits][kDigitBins];
};

struct Draw {
  SamplerSettings settings;
  int32_t logits_row;
  int32_t slot;
  DrawRole role;
  int32_t target;  // or -1 to sample
  int32_t result;  // index into SampleArguments::results
  bool biased;
  bool masked;
};

// A slot's biases and uses lie together, so that slots can get their memory in turn.
inline constexpr int kTokenTables = 2;

struct SampleArguments {
  const float* logits;    // [row of a pass][pitch]
  const float* biases;    // [slot][kTokenTables × pitch]
  uint32_t* uses;         // the same
  const uint32_t* masks;  // [slot][pitch], a bit each
  int32_t* slot_tokens;   // [slot][kSlotTokens]
  const int32_t* misses;  // as in rolled_back()
  DrawScratch* scratch;   // [kLaunchDraws]
  RowResult* results;     // in mapped host memory
  SpinLimit spin_limit;
  int vocab_size;
  int pitch;
  int most_ctas;  // of a cooperative launch
  Draw draws[kLaunchDraws];
};

// Loads the kernels, which a step must not wait for. Gives the CTAs for each multiprocessor.
int prepare_sampler();

void launch_sampler(SampleArguments& arguments, std::span<const Draw> draws, cudaStream_t stream);

struct VerifiedDraft {
  int32_t slot;
  int32_t guesses;
  int32_t result;  // of the row before it
  bool penalised;
};

// As keep_hits(), once all their draws are in the stream. `drafts` is pinned. If there are any,
// `misses` gets those of every slot.
void launch_keep_hits(const SampleArguments& arguments, std::span<const VerifiedDraft> drafts,
                      std::span<int32_t> misses, cudaStream_t stream);

}  // namespace warpfuse::cuda
