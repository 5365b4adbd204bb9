#include "text/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <new>
#include <stdexcept>
#include <string>

#include "core/error.h"
#include "core/handle.h"
#include "text/oniguruma.h"

static_assert(PCRE2_MAJOR * 100 + PCRE2_MINOR >= 1040, "\\p{White_Space} needs PCRE2 10.40");

namespace warpfuse {

namespace {

// Oniguruma's ^ and $ always match at line breaks.
constexpr uint32_t kRegexOptions = PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE;

// Backtracking steps in one search. The default is too few to cross a long run of spaces.
constexpr uint32_t kMatchLimit = 200'000'000;

// KiB that one search may hold for backtracking. The default is 20 GB.
constexpr uint32_t kHeapLimit = 1 << 19;

std::string describe_error(int code) {
  std::array<char, 256> message{};
  pcre2_get_error_message(code, reinterpret_cast<PCRE2_UCHAR*>(message.data()), message.size());
  return message.data();
}

}  // namespace

struct Pattern::Compiled {
  // Throws std::invalid_argument with PCRE2's reason.
  Compiled(std::string_view source, uint32_t options)
      : source(source), context(pcre2_match_context_create(nullptr)) {
    if (!context) throw std::bad_alloc();
    pcre2_set_match_limit(context.get(), kMatchLimit);
    pcre2_set_heap_limit(context.get(), kHeapLimit);
    int error = 0;
    PCRE2_SIZE error_offset = 0;
    code.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(this->source.c_str()), source.size(),
                             options, &error, &error_offset, nullptr));
    if (!code) throw std::invalid_argument(describe_error(error));
    // Where the system forbids generated code this fails, and the interpreter runs instead.
    pcre2_jit_compile(code.get(), PCRE2_JIT_COMPLETE);
  }

  std::string source;
  Handle<pcre2_match_context*, pcre2_match_context_free> context;
  Handle<pcre2_code*, pcre2_code_free> code;
};

Pattern Pattern::literal(std::string_view text) {
  return Pattern(std::make_shared<Compiled>(text, PCRE2_UTF | PCRE2_LITERAL));
}

Pattern Pattern::regex(std::string_view expression) {
  return Pattern(std::make_shared<Compiled>(expression, kRegexOptions));
}

Pattern Pattern::read(const Json& pattern) {
  try {
    if (const Json text = pattern["String"]) return literal(text.as<std::string>());
    return regex(translate_oniguruma(pattern["Regex"]));
  } catch (const std::invalid_argument& error) {
    pattern.reject("which does not compile: ", error.what(), "; correct the pattern");
  }
}

std::optional<ByteRange> Pattern::find(std::string_view text, size_t offset) const {
  thread_local Handle<pcre2_match_data*, pcre2_match_data_free> match;
  if (!match) match.reset(pcre2_match_data_create(1, nullptr));
  if (!match) throw std::bad_alloc();

  // PCRE2's own UTF-8 check would read the whole text on every call.
  const auto search = [&](uint32_t options) {
    return pcre2_match(compiled_->code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()),
                       text.size(), offset, options | PCRE2_NO_UTF_CHECK, match.get(),
                       compiled_->context.get());
  };
  int status = search(0);
  // Generated code has a small fixed stack, whereas the interpreter backtracks on the heap.
  if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = search(PCRE2_NO_JIT);
  if (status == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (status < 0) {
    match.reset();  // it keeps the memory that backtracking took
    fail<std::invalid_argument>("the tokenizer's pattern ", compiled_->source,
                                " gave up on this text (", describe_error(status),
                                "); pass the text in shorter parts");
  }
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
  return ByteRange{bounds[0], bounds[1]};
}

}  // namespace warpfuse
