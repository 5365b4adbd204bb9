// Turning tokens into text one at a time.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "text/tokenizer.h"

namespace warpfuse {

// Appends only whole UTF-8 characters; bytes that form none become U+FFFD.
// After construction it allocates nothing but room in `out`.
class Detokenizer {
 public:
  // The text continues `prompt`, which decides whether a leading space is kept and may leave a
  // character unfinished. `tokenizer` must outlive the detokenizer.
  Detokenizer(const Tokenizer& tokenizer, std::span<const int32_t> prompt,
              bool skip_special_tokens = true);

  // An id without a token, such as an embedding's padding, gives no text.
  void push(int32_t id, std::string& out);

  // Gives up on a character that the last token left unfinished.
  void finish(std::string& out);

 private:
  void push_byte(char byte, std::string& out);
  void emit(std::string_view character, std::string& out);

  const Decoder* decoder_;
  bool skip_special_tokens_;
  bool first_token_ = true;
  int strips_left_;         // leading characters that the decoder may still remove
  std::string unfinished_;  // at most four bytes, so never on the heap
};

}  // namespace warpfuse
