#include "runtime/speculation/draft_batch.h"

#include <algorithm>

namespace warpfuse {

int longest_draft(const ScheduledStep& step) {
  return std::ranges::max(step.segments, {}, &Segment::guesses).guesses;
}

DraftBatch::DraftBatch(int plan, int max_rows) : plan_(plan), max_rows_(max_rows) {
  tokens_.reserve(max_rows);
  segments_.reserve(max_rows);
  outputs_.reserve(kDecodeRows);
}

std::span<int32_t> DraftBatch::add(Backend& backend, const Segment& like, Rows rows) {
  if (rows.count > room()) run(backend);
  tokens_.resize(tokens_.size() + rows.count);
  const std::span<int32_t> tokens = std::span(tokens_).last(rows.count);
  segments_.push_back({.slot = like.slot,
                       .kind = rows.kind,
                       .position = rows.position,
                       .tokens = tokens,
                       .tables = like.tables,
                       .exchange_row = rows.exchange_row});
  return tokens;
}

void DraftBatch::draw(int row, int index, const Segment& verifying, Request& request) {
  outputs_.push_back({.segment = static_cast<int>(segments_.size()) - 1,
                      .row = row,
                      .logits = request.draft_logits_row(verifying.position, index),
                      .draft = index,
                      .anchor = verifying.position});
}

void DraftBatch::keep_logits(int row) {
  outputs_.push_back({.segment = static_cast<int>(segments_.size()) - 1, .row = row});
}

void DraftBatch::run(Backend& backend) {
  if (!segments_.empty()) backend.run_drafter(plan_, {segments_, outputs_, rollback});
  tokens_.clear();
  segments_.clear();
  outputs_.clear();
}

}  // namespace warpfuse
