// One step's work and its results: what passes between the scheduler and a back end.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "model/sampling.h"

namespace warpfuse {

inline constexpr int kPageTokens = 128;

// Up to this many generated rows cost any GPU little more than one.
inline constexpr int kDecodeRows = 32;

// Stands for the token that the slot's latest sampling Output draws, so that a step can be
// submitted before the host has seen the result of the step before it. It cannot follow a segment
// with several draws.
inline constexpr int32_t kSampledToken = -1;

// Picks the kernels, so that a row's result never depends on how many rows came with it.
enum class RowKind : uint8_t { kPrompt, kGenerated };

// Position p is in page table[p / kPageTokens]. An entry whose page has been released, since it
// is out of the window of the segment's first row, still names some page that has memory.
using PageTable = std::vector<int32_t>;

// Consecutive rows of one sequence. A slot has at most one segment in a batch. Prompt segments may
// read pages that another of them writes. Any may go back over rows that were written.
struct Segment {
  int slot = 0;  // the sequence's place in the back end, below BackendConfig::slots
  RowKind kind = RowKind::kPrompt;
  int position = 0;                   // of the first row; earlier ones are in the cache
  std::span<const int32_t> tokens;    // a row each; a lone generated row may be kSampledToken
  std::span<const PageTable> tables;  // by cache group, all of one length
};

// Asks for the head to run on a row. Only a segment's last row may sample, unless its rows are
// generated and its slot has no penalties.
struct Output {
  int segment = 0;
  int row = 0;              // within the segment
  int32_t target = -1;      // a token to score, or -1 to sample with the slot's settings
  float* logits = nullptr;  // if set, gets the raw logits [vocab_size] by the time of collect()
};

struct Batch {
  std::span<const Segment> segments;
  std::span<const Output> outputs;  // at most one a row, ordered by segment and then by row
};

struct TokenLogprob {
  int32_t token;
  float logprob;
};

// Log-probabilities are those of the raw logits.
struct RowResult {
  int32_t token;  // the draw or the target; a valid id even when `finite` is false
  float logprob;  // set for a target, or when the slot's settings ask
  bool finite;    // false if any raw logit was infinite or NaN
  TokenLogprob top[kMaxTopLogprobs];  // the best min(settings.logprobs, vocab_size)
};

}  // namespace warpfuse
