#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <stdexcept>

#include "core/utf8.h"
#include "small_tokenizer.h"
#include "support/allocation_counter.h"
#include "text/detokenizer.h"
#include "text/stop_strings.h"

namespace warpfuse {
namespace {

using testing::ElementsAre;
using Ids = std::vector<int32_t>;
using Texts = std::vector<std::string>;

// What each id sends, and then what the end of the stream sends.
Texts stream(const Ids& prompt, const Ids& ids) {
  const Tokenizer tokenizer = load();
  Detokenizer detokenizer(tokenizer, prompt);
  Texts sent;
  for (const int32_t id : ids) detokenizer.push(id, sent.emplace_back());
  detokenizer.finish(sent.emplace_back());
  return sent;
}

// Likewise for each piece of text, with "|" wherever the matcher says that it has stopped.
Texts filter(const Texts& stops, const Texts& pieces) {
  StopMatcher matcher(stops);
  Texts sent;
  for (const std::string& piece : pieces) {
    if (matcher.push(piece, sent.emplace_back())) sent.back() += '|';
  }
  matcher.finish(sent.emplace_back());
  return sent;
}

TEST(Detokenizer, SendsACharacterWithItsLastByte) {
  EXPECT_THAT(stream({}, {0xF0, 0x9F, 0x98, 0x80, kA}), ElementsAre("", "", "", "😀", "a", ""));
}

TEST(Detokenizer, ReplacesACharacterThatIsBrokenOrCutOff) {
  EXPECT_THAT(stream({}, {0xC3, kA, 0x80}), ElementsAre("", "\uFFFDa", "\uFFFD", ""));
  EXPECT_THAT(stream({}, {kA, 0xE2, 0x82}), ElementsAre("a", "", "", "\uFFFD\uFFFD"));
}

TEST(Detokenizer, FinishesACharacterThatThePromptBegan) {
  EXPECT_THAT(stream({kA, 0xC3}, {0xA9}), ElementsAre("é", ""));
}

TEST(Detokenizer, KeepsALeadingSpaceOnlyAfterText) {
  EXPECT_THAT(stream({kBos, kMarkerA}, {kMarkerA}), ElementsAre(" a", ""));
  EXPECT_THAT(stream({kBos}, {kMarkerA, kMarkerA}), ElementsAre("a", " a", ""));
  EXPECT_THAT(stream({kBos, kMarker}, {kMarkerA}), ElementsAre(" a", ""));
}

TEST(Detokenizer, SpecialAndPaddingIdsLeaveNoTrace) {
  EXPECT_THAT(stream({}, {0xC3, kEos, 9999, 0xA9}), ElementsAre("", "", "", "é", ""));
}

TEST(StopMatcher, MatchesInsideAPieceAndAcrossPieces) {
  EXPECT_THAT(filter({"END"}, {"one END two", "three"}), ElementsAre("one |", "|", ""));
  EXPECT_THAT(filter({"END"}, {"one E", "N", "D two"}), ElementsAre("one ", "", "|", ""));
  EXPECT_THAT(filter({"aab"}, {"a", "a", "a", "b"}), ElementsAre("", "", "a", "|", ""));
}

TEST(StopMatcher, CutsAtTheMatchThatStartsFirst) {
  EXPECT_THAT(filter({"c", "bcd"}, {"abcd"}), ElementsAre("a|", ""));
  EXPECT_THAT(filter({"c", "bcd"}, {"ab", "c"}), ElementsAre("a", "b|", ""));
}

TEST(StopMatcher, DeliversWhatItHeldWhenTheMatchFailsOrGenerationEnds) {
  EXPECT_THAT(filter({"END"}, {"EN", "OUGH E", "N"}), ElementsAre("", "ENOUGH ", "", "EN"));
  EXPECT_THAT(filter({}, {"one", ""}), ElementsAre("one", "", ""));
}

TEST(StopMatcher, RefusesAStopThatIsEmptyOrNotUtf8) {
  EXPECT_THROW(StopMatcher({"a", ""}), std::invalid_argument);
  EXPECT_THROW(StopMatcher({"\xA9"}), std::invalid_argument);
}

TEST(StopMatcher, AgreesWithSearchingTheWholeText) {
  std::mt19937 random(1);
  const Texts alphabet = {"a", "b", "é", "è"};
  const auto draw = [&](size_t fewest) {
    std::string text;
    for (size_t n = fewest + random() % 4; n > 0; --n) text += alphabet[random() % alphabet.size()];
    return text;
  };
  for (int trial = 0; trial < 2000; ++trial) {
    const Texts stops = {draw(1), draw(2), draw(3)};
    StopMatcher matcher(stops);
    std::string text, sent;
    size_t cut = std::string::npos;
    for (int step = 0; step < 8 && cut == std::string::npos; ++step) {
      const std::string piece = draw(0);
      text += piece;
      for (const std::string& stop : stops) cut = std::min(cut, text.find(stop));
      ASSERT_EQ(matcher.push(piece, sent), cut != std::string::npos);
      ASSERT_EQ(utf8::valid_size(sent), sent.size());
    }
    matcher.finish(sent);
    ASSERT_EQ(sent, text.substr(0, cut));
  }
}

TEST(Streaming, AllocatesNothingButRoomForItsOutput) {
  const Tokenizer tokenizer = load();
  const uint64_t before_construction = test::host_allocations();
  StopMatcher matcher({std::string(100, 'a') + "never"});
  Detokenizer detokenizer(tokenizer, Ids{kBos});
  ASSERT_GT(test::host_allocations(), before_construction);
  std::string piece, sent;
  piece.reserve(64);
  sent.reserve(size_t{1} << 16);
  std::mt19937 random(1);

  const uint64_t before = test::host_allocations();
  for (int step = 0; step < 2000; ++step) {
    piece.clear();
    const bool in_partial_match = step % 100 < 50;
    detokenizer.push(in_partial_match ? kAaaa : static_cast<int32_t>(random() % 300), piece);
    matcher.push(piece, sent);
  }
  detokenizer.finish(piece);
  matcher.finish(sent);
  EXPECT_EQ(test::host_allocations(), before);
  EXPECT_GT(sent.size(), 4000);
}

}  // namespace
}  // namespace warpfuse
