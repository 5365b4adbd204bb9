// Drives a Backend as a scheduler would, keeping each sequence's position and pages.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "model/backend.h"
#include "model/cache_groups.h"
#include "model/recipe.h"

namespace warpfuse::test {

enum class Ask : uint8_t {
  kNothing,
  kDraw,        // on the last row, without its logits
  kLogits,      // on every row, each with the target target_at(position)
  kDrawLogits,  // as kLogits, but the last row draws
};

// The next rows of an open sequence.
struct Feed {
  int slot = 0;
  RowKind kind = RowKind::kPrompt;
  std::vector<int32_t> tokens;
  Ask ask = Ask::kLogits;
};

struct Answer {
  int slot = 0;
  int position = 0;
  RowKind kind = RowKind::kPrompt;
  int batch_rows = 0;  // of the whole step
  RowResult result{};
  std::vector<float> logits;
};
using Answers = std::vector<Answer>;

Plan plan_for(const ModelSpec& spec, const WeightRecipe& weights);

// Its pages, and those of its config, stand for one in each cache group. It grows the pool as it
// comes to them, and points the entries that are out of a group's window at some other page.
class Driver {
 public:
  Driver(const Device& device, const ModelSpec& spec, const BackendConfig& config,
         const WeightRecipe& weights = {});
  Driver(const Device& device, const Plan& plan, BackendConfig config);

  // Also frees the slot's pages. They are the next to be used; others come in a scattered order.
  void open(int slot, const SamplerSettings& settings = {},
            const std::vector<TokenBias>& biases = {}, const std::vector<int32_t>& prompt = {},
            const std::vector<int32_t>& generated = {});

  // Gives a slot these pages, of which the first `position` tokens are written already.
  void place(int slot, const std::vector<int32_t>& pages, int position = 0);

  void submit(const std::vector<Feed>& feeds);
  Answers collect();
  Answers step(const std::vector<Feed>& feeds);

  int position(int slot) const { return sequences_[slot].position; }
  Backend& backend() { return *backend_; }
  int vocab_size() const { return vocab_size_; }

  // Counts down from the last token.
  int32_t target_at(int position) const { return vocab_size_ - 1 - position * 7 % vocab_size_; }

  // Made on the host during the back end's open(), submit() and collect().
  uint64_t allocations() const { return allocations_; }

 private:
  struct Sequence {
    int position = 0;
    std::vector<int32_t> pages;
    std::vector<PageTable> tables;
  };

  Segment extend(const Feed& feed);
  std::vector<PageTable> tables_of(const std::vector<int32_t>& pages, int first_row) const;

  template <class Call>
  void counting(const Call& call);

  int vocab_size_;
  CacheGroups groups_;
  std::vector<Sequence> sequences_;
  std::vector<int32_t> free_pages_;  // taken from the back
  std::deque<Answers> in_flight_;
  uint64_t allocations_ = 0;
  std::unique_ptr<Backend> backend_;  // last, since a step in flight may write to the answers
};

}  // namespace warpfuse::test
