#include "text/tokenizer.h"

#include <algorithm>
#include <stdexcept>

#include "core/error.h"
#include "core/utf8.h"
#include "text/added_tokens.h"
#include "text/bpe.h"
#include "text/decoder.h"
#include "text/detokenizer.h"
#include "text/normalizer.h"
#include "text/post_processor.h"
#include "text/pre_tokenizer.h"
#include "text/tokenizer_file.h"

namespace warpfuse {
namespace {

// Keeps positions within 32 bits, even after each byte has grown into a space marker.
constexpr size_t kLongestText = size_t{1} << 30;

MarkedText check_and_mark(std::string_view text, const EncodeOptions& options) {
  if (text.size() > kLongestText) {
    fail<std::invalid_argument>("the text has ", text.size(), " bytes, but at most ", kLongestText,
                                " are tokenized at once; pass it in parts");
  }
  if (const size_t valid = utf8::valid_size(text); valid != text.size()) {
    fail<std::invalid_argument>("the text is not UTF-8 at byte ", valid, "; convert it to UTF-8");
  }
  MarkedText marked{std::string(text), std::vector<uint8_t>(text.size())};
  const uint8_t mark = MarkedText::kPlain | (options.split_added_tokens ? MarkedText::kLiteral : 0);
  for (const ByteRange range : options.plain_ranges) {
    if (range.begin > range.end || range.end > text.size()) {
      fail<std::invalid_argument>("the plain range from ", range.begin, " to ", range.end,
                                  " must run forwards within the text's ", text.size(), " bytes");
    }
    std::ranges::fill(std::span(marked.marks).subspan(range.begin, range.size()), mark);
  }
  if (!text.empty()) marked.marks.front() |= MarkedText::kOpening;
  return marked;
}

}  // namespace

// "truncation" and "padding" are not read: like transformers, a prompt ignores them.
struct Tokenizer::Pipeline {
  Pipeline(const TokenizerFile& file, const TokenEntries& tokens)
      : bpe(file),
        normalizer(file.json["normalizer"]),
        added_tokens(read_added_tokens(tokens.entries, bpe.vocabulary(), normalizer)),
        raw_matcher(added_tokens, /*normalized=*/false),
        normalized_matcher(added_tokens, /*normalized=*/true),
        pre_tokenizer(file.json["pre_tokenizer"]),
        post_processor(file.json["post_processor"]),
        decoder(file.json["decoder"], bpe.vocabulary(), added_tokens) {
    const auto eos = std::ranges::find(added_tokens, tokens.eos_token, &AddedToken::content);
    if (eos != added_tokens.end()) eos_token = eos->id;
  }

  static std::unique_ptr<Pipeline> make(const TokenizerFile& file, const TokenEntries& tokens) {
    try {
      return std::make_unique<Pipeline>(file, tokens);
    } catch (const std::invalid_argument& error) {
      // The components have run on the file's own tokens, so no caller's text is at fault.
      fail<ModelError>(file.json.source(), " fails on one of its own tokens: ", error.what());
    }
  }

  void encode_raw(const MarkedText& text, std::vector<int32_t>& ids) const {
    for (const auto& [range, id] : raw_matcher.split(text)) {
      if (id != kNoToken) {
        ids.push_back(id);
      } else {
        encode_normalized(normalizer.normalize(text.slice(range)), ids);
      }
    }
  }

  void encode_normalized(const MarkedText& text, std::vector<int32_t>& ids) const {
    for (const auto& [range, id] : normalized_matcher.split(text)) {
      if (id != kNoToken) {
        ids.push_back(id);
      } else {
        const bool opens_input = (text.marks[range.begin] & MarkedText::kOpening) != 0;
        bpe.encode(pre_tokenizer.split(range.of(text.bytes), opens_input), ids);
      }
    }
  }

  Bpe bpe;
  Normalizer normalizer;
  std::vector<AddedToken> added_tokens;
  AddedTokenMatcher raw_matcher;
  AddedTokenMatcher normalized_matcher;
  PreTokenizer pre_tokenizer;
  PostProcessor post_processor;
  Decoder decoder;
  std::optional<int32_t> eos_token;
};

Tokenizer::Tokenizer(const std::filesystem::path& tokenizer_json,
                     const std::filesystem::path& settings) {
  const TokenizerFile file = TokenizerFile::read(tokenizer_json);
  pipeline_ = Pipeline::make(file, read_token_entries(file.json["added_tokens"], settings));
}

Tokenizer::Tokenizer(const TokenizerFile& file)
    : pipeline_(Pipeline::make(file, read_token_entries(file.json["added_tokens"]))) {}

Tokenizer::~Tokenizer() = default;

std::vector<int32_t> Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  const auto& [before, after] = pipeline_->post_processor;
  std::vector<int32_t> ids;
  if (options.add_special_tokens) ids = before;
  pipeline_->encode_raw(check_and_mark(text, options), ids);
  if (options.add_special_tokens) ids.insert(ids.end(), after.begin(), after.end());
  return ids;
}

std::string Tokenizer::decode(std::span<const int32_t> ids, bool skip_special_tokens) const {
  Detokenizer detokenizer(*this, {}, skip_special_tokens);
  std::string text;
  for (const int32_t id : ids) detokenizer.push(id, text);
  detokenizer.finish(text);
  return text;
}

const Decoder& Tokenizer::decoder() const { return pipeline_->decoder; }

std::optional<int32_t> Tokenizer::eos_token() const { return pipeline_->eos_token; }

std::span<const AddedToken> Tokenizer::added_tokens() const { return pipeline_->added_tokens; }

}  // namespace warpfuse
