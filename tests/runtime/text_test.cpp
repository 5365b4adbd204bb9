// Streaming and stopping, on a fake device that generates the tokens a test dictates.
#include <gmock/gmock.h>

#include "expectations.h"
#include "fake_device.h"
#include "word_tokenizer.h"

namespace warpfuse {
namespace {

using namespace word_tokens;
using testing::ElementsAre;

class Text : public testing::Test {
 protected:
  // The model says `script`, and then "world" for ever.
  Stream start(const TokenIds& script, SamplingParams params = {}) {
    model_.next_token = [script](std::span<const int32_t> sequence) {
      return sequence.size() <= script.size() ? script[sequence.size() - 1] : kWorld;
    };
    params.max_tokens = params.max_tokens.value_or(script.size());
    engine_.emplace(model_.engine());
    return engine_->stream(TokenIds{kHello}, params);
  }

  // The text of each event, which must add up to the completion.
  std::vector<std::string> pieces(Stream stream) {
    std::vector<std::string> texts;
    Event joined;
    while (const auto event = stream.next()) {
      texts.push_back(event->text);
      joined.text += event->text;
      joined.token_ids.insert(joined.token_ids.end(), event->token_ids.begin(),
                              event->token_ids.end());
    }
    EXPECT_FALSE(stream.next());
    completion_ = stream.completion();
    EXPECT_EQ(joined.text, completion_.text);
    EXPECT_EQ(joined.token_ids, completion_.token_ids);
    engine_.reset();
    return texts;
  }

  FakeModel model_{.generation = {.eos_tokens = {kEos, byte('!')}}, .tokenizer = word_tokenizer()};
  std::optional<Engine> engine_;
  Completion completion_;
};

TEST_F(Text, AStopTokenIsTheLastOfTheIdsAndGivesNoText) {
  EXPECT_THAT(
      pieces(start({kHello, kWorld, kHello}, {.ignore_eos = true, .stop_token_ids = {kWorld}})),
      ElementsAre(" hello", ""));
  EXPECT_EQ(completion_.finish_reason, FinishReason::kStop);
}

TEST_F(Text, AStopStringCountsOnlyAfterMinTokens) {
  pieces(start({kWorld, kHello, kWorld, kHello}, {.stop = {"wor"}, .min_tokens = 1}));
  EXPECT_EQ(completion_.text, " world hello ");
  pieces(start({kWorld, kHello, kWorld}, {.stop = {"world h", "wor"}, .min_tokens = 1}));
  EXPECT_EQ(completion_.text, " ") << "one that ends later counts";
  pieces(start({kWorld, kHello}, {.stop = {"world w", "orld"}, .min_tokens = 1}));
  EXPECT_EQ(completion_.text, " world hello");
}

TEST_F(Text, TheFirstTokenKeepsItsSpace) {
  EXPECT_THAT(pieces(start({kWorld, kHello})), ElementsAre(" world", " hello"));
}

TEST_F(Text, ACharacterOverSeveralTokensArrivesWhole) {
  EXPECT_THAT(pieces(start({byte(0xE2), byte(0x82), byte(0xAC), kWorld})),
              ElementsAre("", "", "€", " world"));
}

TEST_F(Text, ACharacterCutByTheLimitBecomesAReplacement) {
  EXPECT_THAT(pieces(start({kWorld, byte(0xE2)})), ElementsAre(" world", "\uFFFD"));
}

TEST_F(Text, AStopStringAcrossTokensIsNeverSent) {
  EXPECT_THAT(pieces(start({kWorld, kHello}, {.max_tokens = 50, .stop = {"ld he"}})),
              ElementsAre(" wor", ""));
  EXPECT_EQ(completion_.finish_reason, FinishReason::kStop);
}

TEST_F(Text, TheEarliestStopStringInsideATokenCutsIt) {
  EXPECT_THAT(pieces(start({kWorld}, {.stop = {"ld", "or"}})), ElementsAre(" w"));
  EXPECT_EQ(completion_.finish_reason, FinishReason::kStop);
}

TEST_F(Text, StopStringsDoNotMatchThePrompt) {
  EXPECT_THAT(pieces(start({kWorld}, {.stop = {"hello", "o w"}})), ElementsAre(" world"));
  EXPECT_EQ(completion_.finish_reason, FinishReason::kLength);
}

TEST_F(Text, APartialMatchIsDeliveredAtTheLimitOrAtEos) {
  const SamplingParams params{.stop = {"world peace"}};
  EXPECT_THAT(pieces(start({kHello, kWorld}, params)), ElementsAre(" hello", " world"));
  EXPECT_THAT(pieces(start({kWorld, kEos}, params)), ElementsAre(" ", "world"));
}

TEST_F(Text, APartialMatchIsDeliveredAfterACancel) {
  model_.allow_steps(1);
  Stream stream = start({kWorld}, {.max_tokens = 50, .stop = {"world peace"}});
  EXPECT_EQ(stream.next()->text, " ");
  stream.cancel();
  model_.allow_steps(FakeModel::kUnlimited);
  EXPECT_EQ(stream.next()->text, "world");
  EXPECT_FALSE(stream.next());
  EXPECT_EQ(stream.completion().text, " world");
}

TEST_F(Text, EveryEosIdEndsTheTurnAndGivesNoText) {
  for (const int32_t eos : model_.generation.eos_tokens) {
    EXPECT_THAT(pieces(start({kWorld, eos, kHello})), ElementsAre(" world", ""));
    EXPECT_THAT(completion_.token_ids, ElementsAre(kWorld, eos));
    EXPECT_EQ(completion_.finish_reason, FinishReason::kStop);
  }
}

TEST_F(Text, IgnoreEosCarriesOn) {
  EXPECT_THAT(pieces(start({kEos, byte('!'), kHello}, {.ignore_eos = true})),
              ElementsAre("", "!", " hello"));
  EXPECT_EQ(completion_.finish_reason, FinishReason::kLength);
}

TEST_F(Text, AStopStringThatSpellsASpecialTokenStopsAtThatToken) {
  const std::string spelling = model_.tokenizer->decode(TokenIds{kEos}, false);
  model_.generation.eos_tokens = {};
  EXPECT_THAT(pieces(start({kWorld, kEos, kHello}, {.stop = {spelling}})),
              ElementsAre(" world", ""));
  EXPECT_EQ(completion_.finish_reason, FinishReason::kStop);
}

TEST_F(Text, APaddingIdGivesNoText) {
  EXPECT_THAT(pieces(start({FakeModel::kVocabSize - 1, kWorld})), ElementsAre("", " world"));
}

TEST_F(Text, AStreamOutlivesItsEngine) {
  Stream stream = start({kWorld});
  stream.wait_for_end(std::chrono::milliseconds::max());
  engine_.reset();
  model_.tokenizer.reset();
  EXPECT_THAT(pieces(std::move(stream)), ElementsAre(" world"));
}

TEST_F(Text, TokenizeAndDetokenize) {
  Engine engine = model_.engine();
  EXPECT_THAT(engine.tokenize("</s>"), ElementsAre(kEos));
  EXPECT_THAT(engine.tokenize("</s>", true, true),
              ElementsAre(byte('<'), byte('/'), byte('s'), byte('>')));
  EXPECT_EQ(engine.detokenize(TokenIds{kHello, kEos}), "hello");
  EXPECT_EQ(engine.detokenize(TokenIds{kHello, kEos}, false), "hello</s>");
  expect_error([&] { engine.detokenize(TokenIds{-5}); }, {"-5"});
  expect_error([&] { engine.stream("caf\xE9"); }, {"UTF-8"});
  expect_error([&] { engine.stream("a", {.stop = {""}}); }, {"stop"});
}

TEST_F(Text, WithoutATokenizerIdsWorkAndTextIsEmpty) {
  model_.tokenizer.reset();
  EXPECT_THAT(pieces(start({kWorld, kHello})), ElementsAre("", ""));
  EXPECT_THAT(completion_.token_ids, ElementsAre(kWorld, kHello));
  Engine engine = model_.engine();
  expect_error<ModelError>([&] { engine.stream("hello"); }, {"tokenizer.json", "token ids"});
  expect_error<ModelError>([&] { engine.tokenize("hello"); }, {"tokenizer.json"});
  expect_error([&] { engine.stream(TokenIds{1}, {.stop = {"a"}}); }, {"stop", "tokenizer.json"});
}

}  // namespace
}  // namespace warpfuse
