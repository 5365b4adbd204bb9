#include "cuda/runtime/slots.h"

#include <algorithm>
#include <climits>

#include "model/token_mask.h"

namespace warpfuse::cuda {

Slots::Slots(const Scratch& scratch, int slots, cudaStream_t stream)
    : scratch_(scratch),
      stream_(stream),
      sampling_(slots),
      page_tables_(scratch.table_entries),
      state_table_(scratch.state_tables.pitch()),
      row_(allocate_pinned(scratch.vocab_pitch * sizeof(float))),
      masks_(allocate_pinned(static_cast<size_t>(slots) * scratch.vocab_pitch / CHAR_BIT)) {}

template <class Entry, class Fill>
void Slots::send_row(Entry* table, int slot, Fill fill) {
  static_assert(sizeof(Entry) == sizeof(float));
  const std::span<Entry> row(static_cast<Entry*>(row_.get()), scratch_.vocab_pitch);
  check(cudaEventSynchronize(row_sent_.get()), "preparing a request's sampler");
  std::ranges::fill(row, Entry{});
  fill(row);
  send(table + row.size() * kTokenTables * slot, row.data(), row.size(), stream_);
  check(cudaEventRecord(row_sent_.get(), stream_), "preparing a request's sampler");
}

void Slots::open(int slot, const SamplerSettings& settings, std::span<const TokenBias> biases,
                 std::span<const int32_t> prompt, std::span<const int32_t> generated) {
  sampling_[slot] = {settings, !biases.empty()};
  if (!biases.empty()) {
    send_row(scratch_.biases, slot, [&](std::span<float> row) {
      for (const auto& [token, bias] : biases) row[token] = bias;
    });
  }
  if (settings.penalises()) {
    send_row(scratch_.uses, slot, [&](std::span<uint32_t> row) {
      for (const int32_t token : prompt) row[token] = kInPrompt;
      for (const int32_t token : generated) ++row[token];
    });
  }
}

void Slots::mask(int slot, std::span<const uint32_t> allowed) {
  sampling_[slot].masked = true;
  const size_t words = scratch_.vocab_pitch / kMaskWordBits;
  const std::span<uint32_t> row(static_cast<uint32_t*>(masks_.get()) + slot * words, words);
  std::ranges::fill(row, 0U);
  std::ranges::copy(allowed.first(std::min(words, allowed.size())), row.begin());
  send(scratch_.masks + slot * words, row.data(), words, stream_);
}

void Slots::update_table(size_t start, std::span<const int32_t> entries, Arena& staging) {
  if (std::equal(entries.begin(), entries.end(), &page_tables_[start])) return;
  std::ranges::copy(entries, &page_tables_[start]);
  auto* staged = staging.allocate<int32_t>(entries.size(), alignof(int32_t));
  std::ranges::copy(entries, staged);
  send(scratch_.page_tables + start, staged, entries.size(), stream_);
}

void Slots::update_pages(const Segment& segment, Arena& staging) {
  const size_t pitch = scratch_.table_pitch;
  for (size_t group = 0; group < segment.tables.size(); ++group) {
    const PageTable& table = segment.tables[group];
    update_table((group * sampling_.size() + segment.slot) * pitch,
                 std::span(table).first(std::min(table.size(), pitch)), staging);
  }
  if (!segment.state.pages.empty()) update_state_table(segment, staging);
}

void Slots::update_state_table(const Segment& segment, Arena& staging) {
  const RecurrentState& state = segment.state;
  const auto start_of = [&](size_t copy) { return &state_table_[copy * state.pages.size()]; };
  std::ranges::fill(state_table_, 0);
  std::ranges::copy(state.pages, start_of(kOwnState));
  std::ranges::copy(state.source.empty() ? state.pages : state.source, start_of(kSourceState));
  for (size_t index = 0; index < state.snapshots.size(); ++index) {
    std::ranges::copy(state.snapshots[index].pages, start_of(kFirstSnapshot + index));
    start_of(kStateCopies)[index] = state.snapshots[index].position;
  }
  const size_t from_end = (sampling_.size() - segment.slot) * state_table_.size();
  update_table(page_tables_.size() - from_end, state_table_, staging);
}

void Slots::update_draft(const Segment& segment, Arena& staging) const {
  const std::span<const int32_t> guesses = segment.tokens.last(segment.guesses);
  if (guesses.empty() || guesses.front() < 0) return;
  auto* staged = staging.allocate<int32_t>(guesses.size(), alignof(int32_t));
  std::ranges::copy(guesses, staged);
  send(scratch_.slot_tokens + token_place(segment.slot, drafted_token(0)), staged, guesses.size(),
       stream_);
}

Draw Slots::draw_for(const Segment& segment, const Output& output, int logits_row,
                     int result) const {
  Sampling sampling = sampling_[segment.slot];
  if (output.target >= 0) sampling = {{.logprobs = std::max(sampling.settings.logprobs, 0)}};
  if (output.draft >= 0) sampling.settings.logprobs = -1;
  return {
      .settings = sampling.settings,
      .logits_row = logits_row,
      .slot = segment.slot,
      .role = DrawRole::of(segment, output),
      .target = output.target,
      .result = result,
      .biased = sampling.biased,
      .masked = sampling.masked,
  };
}

std::span<const VerifiedDraft> Slots::drafts_of(const Batch& batch, Arena& staging) const {
  auto* const drafts = staging.allocate<VerifiedDraft>(batch.segments.size());
  size_t count = 0;
  for (int index = 0; index < std::ssize(batch.outputs); ++index) {
    const Segment& segment = batch.segments[batch.outputs[index].segment];
    if (!ends_draft(batch, index)) continue;
    drafts[count++] = {segment.slot, segment.guesses, index - segment.guesses,
                       sampling_[segment.slot].settings.penalises()};
  }
  return {drafts, count};
}

}  // namespace warpfuse::cuda
