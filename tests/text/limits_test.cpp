// Small files that would cost a great deal of memory or time, but for the limits in docs/models.md.
#include <gmock/gmock.h>

#include <stdexcept>

#include "small_tokenizer.h"
#include "support/memory_cap.h"

namespace warpfuse {
namespace {

// A JSON list.
std::string list_of(std::string_view item, int count) {
  std::string list = "[";
  for (int index = 0; index < count; ++index) list.append(index == 0 ? "" : ",").append(item);
  return list + ']';
}

std::string sequence_of(std::string_view key, std::string_view step, int count) {
  return concat(R"({"type": "Sequence", ")", key, "\": ", list_of(step, count), '}');
}

constexpr std::string_view kDoubling =
    R"({"type": "Replace", "pattern": {"String": "a"}, "content": "aa"})";

class TokenizerLimits : public testing::Test {
 protected:
  static void expect_refused(const SmallFile& file, const std::string& cause) {
    EXPECT_THAT([&] { load(file); }, testing::ThrowsMessage<ModelError>(testing::HasSubstr(cause)));
  }

  static void expect_text_refused(const SmallFile& file, std::string_view text,
                                  const std::string& cause) {
    const Tokenizer tokenizer = load(file);
    EXPECT_THAT([&] { tokenizer.encode(text); },
                testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(cause)));
  }

 private:
  test::MemoryCap cap_{64};
};

TEST_F(TokenizerLimits, StepsCannotCompoundWithoutBound) {
  const Tokenizer modest = load({.normalizer = sequence_of("normalizers", kDoubling, 5)});
  EXPECT_EQ(modest.decode(modest.encode(std::string(100, 'a'))), std::string(3200, 'a'));

  expect_text_refused({.normalizer = sequence_of("normalizers", kDoubling, 40)}, "a",
                      "normalizer grows a text of 1 bytes beyond the limit of 288");
  constexpr std::string_view kByteLevel = R"({"type": "ByteLevel", "add_prefix_space": false})";
  expect_text_refused({.pre_tokenizer = sequence_of("pretokenizers", kByteLevel, 40)}, "é",
                      "pre_tokenizer grows a text of 2 bytes");
  expect_refused({.decoder = sequence_of("decoders", kDoubling, 40)}, "decoder grows a text");
}

TEST_F(TokenizerLimits, OneStepStopsAsSoonAsItHasGrownTooMuch) {
  const std::string text(20'000, 'a');
  const std::string step =
      concat(R"({"type": "Replace", "pattern": {"String": "a"}, "content": ")", text, "\"}");
  expect_text_refused({.normalizer = step}, text, "normalizer grows");
  expect_refused({.decoder = step, .tokens = concat('"', text, "\": 256"), .merges = "[]"},
                 "decoder grows");
  expect_refused(
      {.pre_tokenizer = concat(R"({"type": "Metaspace", "replacement": ")", text, "\"}")},
      "but must be a character");
}

TEST_F(TokenizerLimits, AFailureOnTheFilesOwnTokenIsTheFilesError) {
  expect_refused({.added_tokens = R"([{"content": "a"}])",
                  .normalizer = sequence_of("normalizers", kDoubling, 40)},
                 "tokenizer.json fails on one of its own tokens");
}

TEST_F(TokenizerLimits, StepsAreCountedThroughSequences) {
  const std::string half = sequence_of("normalizers", R"({"type": "NFC"})", 512);
  EXPECT_EQ(load({.normalizer = sequence_of("normalizers", half, 2)}).encode("a").size(), 1);
  expect_refused({.normalizer = sequence_of("normalizers", half, 3)}, "more than 1024 steps");
}

TEST_F(TokenizerLimits, ATemplateCannotMultiplyItsIds) {
  expect_refused({.post_processor =
                      concat(R"({"type": "TemplateProcessing", "single": )",
                             list_of(R"({"SpecialToken": {"id": "s"}})", 1000),
                             R"(, "special_tokens": {"s": {"ids": )", list_of("1", 1000), "}}}")},
                 "add more than 1024 ids");
}

TEST_F(TokenizerLimits, AStrayIdCannotSizeTheTables) {
  expect_refused({.tokens = R"("a": 4194303)", .merges = "[]"}, "needs an id from 0 to 262400");
}

TEST_F(TokenizerLimits, AnAddedTokenIsShort) {
  const auto added = [](int size) {
    return concat(R"([{"content": ")", std::string(size, 'a'), "\"}]");
  };
  EXPECT_EQ(load({.added_tokens = added(1024)}).encode(std::string(2048, 'a')).size(), 2);
  expect_refused({.added_tokens = added(1025)}, "a token of 1025 bytes, but at most 1024");
}

TEST(Tokenizer, APatternBacktracksInBoundedMemory) {
  // Each group makes every step of backtracking larger.
  std::string groups;
  for (int group = 0; group < 1000; ++group) groups += "(b)";
  const Tokenizer tokenizer =
      load({.pre_tokenizer =
                concat(R"({"type": "Split", "pattern": {"Regex": "(?:aa|c)+|)", groups, "\"}}")});
  const test::MemoryCap cap(1500);
  EXPECT_THAT([&] { tokenizer.encode(std::string(1 << 20, 'a')); },
              testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr("heap limit")));
}

// Anything quadratic would stall these two.

TEST(Tokenizer, ReadsALongListOfObjectsOnce) {
  EXPECT_EQ(load({.settings = R"("unread": )" + list_of("{}", 300'000)}).encode("a").size(), 1);
}

TEST(Tokenizer, ReadsWhitespaceOnceThoughOtherTokensLieInIt) {
  const Tokenizer tokenizer =
      load({.added_tokens = R"([{"content": "\n", "rstrip": true}, {"content": " "}])"});
  std::string text;
  while (text.size() < 200'000) text += "\n ";
  EXPECT_EQ(tokenizer.encode(text).size(), text.size());
}

}  // namespace
}  // namespace warpfuse
