#include "runtime/output_text.h"

namespace warpfuse {
namespace {

// Several times the longest token of any supported family.
constexpr size_t kTokenBytes = 2048;

}  // namespace

OutputText::OutputText(const Task& task) : task_(task), matcher_(task.stop) {
  if (task.tokenizer) detokenizer_.emplace(*task.tokenizer, task.prompt);
  size_t held_bytes = 0;
  for (const std::string& stop : task.stop) held_bytes = std::max(held_bytes, stop.size());
  decoded_.reserve(kTokenBytes);
  released_.reserve(held_bytes + kTokenBytes);
}

std::string_view OutputText::push(int32_t token) {
  decoded_.clear();
  released_.clear();
  if (detokenizer_ && !task_.is_eos(token)) detokenizer_->push(token, decoded_);
  met_stop_string_ = matcher_.push(decoded_, released_, ++tokens_ > task_.min_tokens);
  return released_;
}

std::string_view OutputText::finish() {
  decoded_.clear();
  released_.clear();
  if (detokenizer_) detokenizer_->finish(decoded_);
  if (!matcher_.push(decoded_, released_, tokens_ > task_.min_tokens)) matcher_.finish(released_);
  return released_;
}

}  // namespace warpfuse
