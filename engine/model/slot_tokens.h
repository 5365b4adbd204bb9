// The tokens that a back end keeps for each slot, so that a draft is drawn, verified, counted and
// rolled back with no wait for the host.
#pragma once

#include <cstdint>

#include "model/batch.h"

namespace warpfuse {

// The latest token, then those of a draft, the draws that verify it, and kPreviousToken.
inline constexpr int kSlotTokens = ~kPreviousToken + 1;

// Among those of all slots. `token` is one that stands for another, such as kSampledToken.
WARPFUSE_HOST_DEVICE constexpr int token_place(int slot, int32_t token) {
  return slot * kSlotTokens + ~token;
}

// What an Output that samples draws.
struct DrawRole {
  int32_t token;  // that will stand for it
  int position;   // which keys its noise
  int guesses;    // of the slot's draft, which the penalties count as if they had been drawn

  static DrawRole of(const Segment& segment, const Output& output) {
    if (output.draft >= 0) {
      return {drafted_token(output.draft), output.anchor + output.draft, output.draft};
    }
    const int position = segment.position + output.row;
    const int guesses = output.row + segment.guesses + 1 - static_cast<int>(segment.tokens.size());
    if (segment.guesses == 0 || guesses < 0) return {kSampledToken, position, 0};
    return {drawn_token(guesses), position, guesses};
  }
};

// Whether an output is the last of the draws that verify a draft.
inline bool ends_draft(const Batch& batch, int index) {
  const Output& output = batch.outputs[index];
  const Segment& segment = batch.segments[output.segment];
  const int first = index - segment.guesses;
  return segment.guesses > 0 && output.target < 0 && output.row + 1 == std::ssize(segment.tokens) &&
         first >= 0 && batch.outputs[first].segment == output.segment;
}

// Keeps the draws up to the first that differs from its guess, and gives the number of hits.
// `tokens` are one slot's, and so are `uses`, which are null without penalties.
WARPFUSE_HOST_DEVICE int keep_hits(int32_t* tokens, int guesses, uint32_t* uses) {
  for (int hits = 0;; ++hits) {
    const int32_t drawn = tokens[~drawn_token(hits)];
    if (uses != nullptr) ++uses[drawn];
    tokens[~kPreviousToken] = tokens[~kSampledToken];
    tokens[~kSampledToken] = drawn;
    if (hits == guesses || drawn != tokens[~drafted_token(hits)]) return hits;
  }
}

}  // namespace warpfuse
