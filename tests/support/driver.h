// Drives a Backend as a scheduler would, keeping each sequence's position, pages and state.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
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
  int guesses = 0;             // as in Segment. They all count, unless Driver::reject() is called
  std::vector<int> snapshots;  // their positions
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

// Ends the test as skipped if the device lacks something that the plan needs.
void skip_unless_it_runs(const Device& device, const Plan& plan, const BackendConfig& config);

// Its pages, and those of its config, stand for one in each cache group. It grows the pool as it
// comes to them, and points the entries that are out of a group's window at some other page.
// Recurrent states and snapshots lie among those pages, and it enlarges the pool for them.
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

  // Takes back the last rows of a slot, which were guesses.
  void reject(int slot, int rows) { sequences_.at(slot).position -= rows; }

  // Lets a slot that has no rows yet go on from another's snapshot, and share its pages up to
  // there.
  void resume(int slot, int from_slot, int position);

  void submit(const std::vector<Feed>& feeds);
  Answers collect();
  Answers step(const std::vector<Feed>& feeds);

  int position(int slot) const { return sequences_[slot].position; }
  bool recurrent() const { return state_pages_ > 0; }
  // A recurrent sequence's prompt is cut only between chunks, and comes before any generated row.
  bool takes_prompt_rows(int slot) const;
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
    int borrowed = 0;  // the first of `pages`, which are another sequence's
    bool generating = false;
    bool placed = false;  // so that its tables keep the pages that are out of a window

    int absorbed = 0;
    std::vector<int32_t> state_pages;  // of the state and of its snapshots
    // The rest has the back end's page numbers.
    std::vector<int32_t> state, source;
    std::map<int, std::vector<int32_t>> snapshots;  // by position
    std::vector<Snapshot> due;                      // in the latest segment
    std::vector<PageTable> tables;
  };

  int32_t take_page();
  std::vector<int32_t> take_state(Sequence& sequence);
  void grow_to(int32_t page);
  RecurrentState state_for(const Feed& feed, Sequence& sequence);
  Segment extend(const Feed& feed);
  std::vector<PageTable> tables_of(const std::vector<int32_t>& pages, int first_row) const;

  template <class Call>
  void counting(const Call& call);

  int vocab_size_;
  CacheGroups groups_;
  int state_pages_;
  std::vector<Sequence> sequences_;
  std::vector<int32_t> free_pages_;  // taken from the back
  std::deque<Answers> in_flight_;
  uint64_t allocations_ = 0;
  std::unique_ptr<Backend> backend_;  // last, since a step in flight may write to the answers
};

}  // namespace warpfuse::test
