// A drafter's weights as data, and how they join the plan of the model that it drafts for.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "model/recipe.h"

namespace warpfuse {

// A smaller model, which reads only the tokens.
struct DraftModel {};

// Multi-token prediction. The row at a position takes the next token, and the hidden state after
// the final norm: the model's, or within a draft its own of the row before. Its layers get
// fc × (embedding_norm(embedding), hidden_norm(state)).
struct MtpHead {
  Norm embedding_norm, hidden_norm;
  Matrix fc;
};

// DFlash. Its layers run on a block of rows: the latest token, which is the anchor, and then masks.
// For the positions before that, they cache the keys and values of context_norm(fc × the model's
// residuals at `depths`).
struct DFlashHead {
  std::vector<int> depths;  // ascending; i is the input of layer i
  Matrix fc;
  Norm context_norm;
  int block_size = 0;  // at most kDecodeRows
  int32_t mask_token = 0;
  bool drafts_from_anchor = false;  // a row predicts the next token, and otherwise its own
  std::vector<bool> causal;         // by layer; the others see the whole block

  // DSpark's Markov head, if set, adds markov_head × markov_embedding[the token before] to logits.
  Matrix markov_embedding, markov_head;

  int most_tokens() const { return block_size - (drafts_from_anchor ? 0 : 1); }
};

struct DrafterSpec {
  std::variant<DraftModel, MtpHead, DFlashHead> kind;
  ModelSpec model;                // its embedding and head may be views of the model's
  std::vector<int32_t> logit_of;  // as in Sample
};

// The indices of Plan::drafter. Only DSpark has the second.
inline constexpr int kDraftPlan = 0;
inline constexpr int kMarkovPlan = 1;

// Gives `plan`, to which `recipe` has been applied, its drafter's plans, and the stages that feed
// them. None of the model's own results changes. The drafter is quantised as the model is.
void add_drafter(const DrafterSpec& drafter, const WeightRecipe& recipe, Plan& plan);

}  // namespace warpfuse
