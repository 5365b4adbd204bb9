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

inline constexpr int kMaxDraftTokens = kDecodeRows - 1;

// These stand for tokens that the host need not have seen: the slot's latest, one of its draft, and
// the model's draw after so many of that draft's tokens. With the first a step can be submitted
// while the one before it runs. It cannot follow several draws that verify no draft.
inline constexpr int32_t kSampledToken = -1;
WARPFUSE_HOST_DEVICE constexpr int32_t drafted_token(int index) { return -2 - index; }
WARPFUSE_HOST_DEVICE constexpr int32_t drawn_token(int guesses) {
  return drafted_token(kMaxDraftTokens + guesses);
}

// Likewise the one before the latest, once a draft has been verified.
inline constexpr int32_t kPreviousToken = drawn_token(kMaxDraftTokens + 1);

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
  std::span<const int32_t> tokens;    // a row each: ids, or what stands for one
  std::span<const PageTable> tables;  // by cache group, all of one length
  // Of its last rows, never all: a draft, which `state` does not absorb. Its tokens are all ids, or
  // are the slot's drafted ones in order.
  int guesses = 0;
  RecurrentState state;
  int exchange_row = 0;  // where its rows' Plan::imported come from, and their Plan::exported go
};

// Asks for the head to run on a row. Only a segment's last row may sample, unless its slot has no
// penalties. A draft is verified if all its guesses sample, and the row before them. The slot then
// keeps their draws up to the first that differs from the next row's token.
struct Output {
  int segment = 0;
  int row = 0;              // within the segment
  int32_t target = -1;      // a token to score, or -1 to sample with the slot's settings
  float* logits = nullptr;  // if set, gets the raw logits [vocab_size] by the time of collect()

  // A drafter's Output draws this token of the slot's draft. It has the noise of the model's draw
  // that it guesses, in a draft that follows the row at position `anchor`.
  int draft = -1;
  int anchor = 0;
};

// Lets a round start before the host knows how the one before it ends. The batch places the rows
// and anchors of a slot as though all its guesses were right, and the back end takes the misses
// off.
struct Rollback {
  int steps_back = 0;  // to a step that verifies drafts: 1 is the latest submitted, and 0 is none
  bool of_exchange_rows = false;  // whether Segment::exchange_row moves back as well

  // For a batch that follows this one's step.
  Rollback behind_step() const { return {steps_back > 0 ? steps_back + 1 : 0}; }
};

struct Batch {
  std::span<const Segment> segments;
  std::span<const Output> outputs;  // at most one a row, ordered by segment and then by row
  Rollback rollback;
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
  int hits;  // set for the row before a draft: how many of the guesses were right
};

}  // namespace warpfuse
