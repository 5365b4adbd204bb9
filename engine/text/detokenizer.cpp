#include "text/detokenizer.h"

#include "core/utf8.h"
#include "text/decoder.h"

namespace warpfuse {

Detokenizer::Detokenizer(const Tokenizer& tokenizer, std::span<const int32_t> prompt,
                         bool skip_special_tokens)
    : decoder_(&tokenizer.decoder()),
      skip_special_tokens_(skip_special_tokens),
      strips_left_(decoder_->joined_rules().strip_count) {
  std::string discarded;
  for (const int32_t id : prompt) {
    push(id, discarded);
    discarded.clear();
  }
}

void Detokenizer::push(int32_t id, std::string& out) {
  const auto bytes = decoder_->bytes_of(id, first_token_, skip_special_tokens_);
  if (!bytes) return;
  first_token_ = false;
  for (const char byte : *bytes) push_byte(byte, out);
}

void Detokenizer::finish(std::string& out) {
  if (unfinished_.empty()) return;
  const size_t count = decoder_->joined_rules().replace_each_byte ? unfinished_.size() : 1;
  for (size_t i = 0; i < count; ++i) emit("\uFFFD", out);
  unfinished_.clear();
}

void Detokenizer::push_byte(char byte, std::string& out) {
  if (!unfinished_.empty() && !utf8::may_follow(unfinished_, byte)) finish(out);
  unfinished_ += byte;
  const size_t size = utf8::size_from_lead(unfinished_.front());
  if (size == 0) {
    finish(out);
  } else if (size == unfinished_.size()) {
    emit(unfinished_, out);
    unfinished_.clear();
  }
}

void Detokenizer::emit(std::string_view character, std::string& out) {
  if (strips_left_ > 0 && character == decoder_->joined_rules().strip_character) {
    --strips_left_;
    return;
  }
  strips_left_ = 0;
  out += character;
}

}  // namespace warpfuse
