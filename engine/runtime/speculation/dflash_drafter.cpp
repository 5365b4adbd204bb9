// Drafts a whole block in one pass of DFlash. The model's own plan fills its cache, and overwrites
// what a block leaves there. DSpark then draws the tokens in turn, each with a bias from the last.
#include <algorithm>
#include <vector>

#include "runtime/speculation/draft_batch.h"

namespace warpfuse {
namespace {

class DFlashDrafter final : public Drafter {
 public:
  DFlashDrafter(const DFlashHead& head, const Plan& plan)
      : Drafter({.trained = true,
                 .usual_tokens = head.most_tokens(),
                 .cost_per_token = share_of_weights(plan, kMarkovPlan),
                 .cost_per_round = share_of_weights(plan, kDraftPlan),
                 .rows_per_round = head.block_size}),
        block_size_(head.block_size),
        first_row_(head.block_size - head.most_tokens()),
        mask_token_(head.mask_token),
        has_markov_head_(static_cast<bool>(head.markov_head)) {
    blocks_.reserve(kDecodeRows);
  }

  int available(int /*slot*/, const Request& /*request*/) override {
    return block_size_ - first_row_;
  }

  int reach(int guesses) const override { return std::max(block_size_, 1 + guesses); }

  void submit(const ScheduledStep& step, Backend& backend) override {
    rows_.rollback = markov_.rollback = step.rollback;
    for_each_draft(step, 0, [&](const Segment& segment, Request& request) {
      if (rows_.room() < block_size_) draw(backend);
      add_block(segment, request, backend);
    });
    draw(backend);
    backend.submit(step);
  }

 private:
  struct Block {
    const Segment* segment;
    Request* request;
    int exchange_row;
  };

  // It is cut short where the request ends.
  void add_block(const Segment& segment, Request& request, Backend& backend) {
    const DraftBatch::Rows rows{
        .position = segment.position,
        .count = std::min(block_size_, request.task().rows() - segment.position),
        .exchange_row = kDecodeRows - rows_.room()};
    const std::span<int32_t> tokens = rows_.add(backend, segment, rows);
    std::ranges::fill(tokens, mask_token_);
    tokens.front() = kSampledToken;
    for (int index = 0; index < segment.guesses; ++index) {
      has_markov_head_ ? rows_.keep_logits(first_row_ + index)
                       : rows_.draw(first_row_ + index, index, segment, request);
    }
    if (has_markov_head_) blocks_.push_back({&segment, &request, rows.exchange_row});
  }

  void draw(Backend& backend) {
    rows_.run(backend);
    for (int index = 0; !blocks_.empty(); ++index) {
      for (const auto& [segment, request, exchange_row] : blocks_) {
        const DraftBatch::Rows row{.position = segment->position,
                                   .exchange_row = exchange_row + first_row_ + index};
        markov_.add(backend, *segment, row).front() = token_before(index);
        markov_.draw(0, index, *segment, *request);
      }
      markov_.run(backend);
      std::erase_if(blocks_, [&](const Block& each) { return each.segment->guesses == index + 1; });
    }
  }

  const int block_size_;
  const int first_row_;  // of a block, that gives a token
  const int32_t mask_token_;
  const bool has_markov_head_;
  DraftBatch rows_{kDraftPlan, kDecodeRows};
  DraftBatch markov_{kMarkovPlan, kDecodeRows};
  std::vector<Block> blocks_;  // in `rows_`, whose tokens the Markov head has yet to draw
};

}  // namespace

std::unique_ptr<Drafter> make_dflash_drafter(const DFlashHead& head, const Plan& plan) {
  return std::make_unique<DFlashDrafter>(head, plan);
}

}  // namespace warpfuse
