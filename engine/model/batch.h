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

// Of a plan with a Recurrence: its prompts are cut only at multiples of kChunkTokens, and a segment
// has at most so many guesses and snapshots.
inline constexpr int kChunkTokens = 64;
inline constexpr int kMaxGuesses = 16;
inline constexpr int kMaxSnapshots = 2;

// A state keeps the Recurrence's inputs for its latest rows in a ring, by position. The convolution
// reads them, and so does the replay of guesses that proved right.
inline constexpr int kKeptInputs = kMaxGuesses + 4;

// BackendConfig::state_pages pages of the pool, with any contents at first. They hold the state's
// blocks in order, ⌈blocks / pages⌉ to a page.
using StatePages = std::span<const int32_t>;

struct Snapshot {
  int position = 0;  // a multiple of kPageTokens after the segment's first row, and up to its end
  StatePages pages;  // get the state that the rows before it leave
};

// Of one sequence, for all of a plan's Recurrences.
struct RecurrentState {
  StatePages pages;
  // The state has absorbed the rows before this one, and at 0 is all zeros. Any rows from here to
  // the segment's first were the last segment's guesses, and the back end replays them.
  int position = 0;

  // The rest is for prompt segments.
  StatePages source;  // if set, an earlier step's snapshot at `position`, to start from instead
  std::span<const Snapshot> snapshots;
};

// Consecutive rows of one sequence. A slot has at most one segment in a batch. Prompt segments may
// read cache pages that another of them writes. Any may go back over rows that were written, unless
// a recurrent state has absorbed them.
struct Segment {
  int slot = 0;  // the sequence's place in the back end, below BackendConfig::slots
  RowKind kind = RowKind::kPrompt;
  int position = 0;                   // of the first row; earlier ones are in the cache
  std::span<const int32_t> tokens;    // a row each; a lone generated row may be kSampledToken
  std::span<const PageTable> tables;  // by cache group, all of one length
  int guesses = 0;  // of its last rows, never all: a draft, which `state` does not absorb
  RecurrentState state;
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
