#include "cuda/runtime/slots.h"

#include <algorithm>
#include <climits>

#include "model/token_mask.h"

namespace warpfuse::cuda {

Slots::Slots(const Scratch& scratch, int slots, cudaStream_t stream)
    : scratch_(scratch),
      stream_(stream),
      sampling_(slots),
      page_tables_(static_cast<size_t>(slots) * scratch.space.pages_per_slot),
      row_(allocate_pinned(scratch.vocab_pitch * sizeof(float))),
      masks_(allocate_pinned(static_cast<size_t>(slots) * scratch.vocab_pitch / CHAR_BIT)) {}

template <class Entry, class Fill>
void Slots::send_row(Entry* table, int slot, Fill fill) {
  static_assert(sizeof(Entry) == sizeof(float));
  const std::span<Entry> row(static_cast<Entry*>(row_.get()), scratch_.vocab_pitch);
  check(cudaEventSynchronize(row_sent_.get()), "preparing a request's sampler");
  std::ranges::fill(row, Entry{});
  fill(row);
  check(cudaMemcpyAsync(table + slot * row.size(), row.data(), row.size_bytes(),
                        cudaMemcpyHostToDevice, stream_),
        "preparing a request's sampler");
  check(cudaEventRecord(row_sent_.get(), stream_), "preparing a request's sampler");
}

void Slots::open(int slot, const SamplerSettings& settings, std::span<const TokenBias> biases,
                 std::span<const int32_t> prompt) {
  sampling_[slot] = {settings, !biases.empty()};
  if (!biases.empty()) {
    send_row(scratch_.biases, slot, [&](std::span<float> row) {
      for (const auto& [token, bias] : biases) row[token] = bias;
    });
  }
  if (settings.penalises()) {
    send_row(scratch_.uses, slot, [&](std::span<uint32_t> row) {
      for (const int32_t token : prompt) row[token] = kInPrompt;
    });
  }
}

void Slots::mask(int slot, std::span<const uint32_t> allowed) {
  sampling_[slot].masked = true;
  const size_t words = scratch_.vocab_pitch / kMaskWordBits;
  const std::span<uint32_t> row(static_cast<uint32_t*>(masks_.get()) + slot * words, words);
  std::ranges::fill(row, 0U);
  std::ranges::copy(allowed.first(std::min(words, allowed.size())), row.begin());
  check(cudaMemcpyAsync(scratch_.masks + slot * words, row.data(), row.size_bytes(),
                        cudaMemcpyHostToDevice, stream_),
        "sending a mask");
}

void Slots::update_pages(const Segment& segment, Arena& staging) {
  const size_t capacity = scratch_.space.pages_per_slot;
  const auto pages = segment.pages.first(std::min(segment.pages.size(), capacity));
  const size_t start = segment.slot * capacity;
  if (std::equal(pages.begin(), pages.end(), &page_tables_[start])) return;

  std::ranges::copy(pages, &page_tables_[start]);
  auto* staged = staging.allocate<int32_t>(pages.size(), alignof(int32_t));
  std::ranges::copy(pages, staged);
  check(cudaMemcpyAsync(scratch_.space.page_tables + start, staged, pages.size_bytes(),
                        cudaMemcpyHostToDevice, stream_),
        "sending a page table");
}

Draw Slots::draw_for(const Output& output, const Row& row, int logits_row, int result) const {
  Sampling sampling = sampling_[row.slot];
  if (output.target >= 0) sampling = {{.logprobs = std::max(sampling.settings.logprobs, 0)}};
  return {
      .settings = sampling.settings,
      .logits_row = logits_row,
      .slot = row.slot,
      .position = row.position,
      .target = output.target,
      .result = result,
      .biased = sampling.biased,
      .masked = sampling.masked,
  };
}

}  // namespace warpfuse::cuda
