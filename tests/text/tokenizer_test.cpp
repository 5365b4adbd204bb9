#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <pthread.h>

#include <functional>
#include <random>
#include <stdexcept>

#include "core/utf8.h"
#include "small_tokenizer.h"

namespace warpfuse {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::ThrowsMessage;

std::string repeat(std::string_view unit, size_t bytes) {
  std::string text;
  while (text.size() < bytes) text += unit;
  return text;
}

std::string split_on(std::string_view json_regex) {
  return concat(R"({"type": "Split", "behavior": "Isolated", "pattern": {"Regex": ")", json_regex,
                "\"}}");
}

void run_on_small_stack(std::function<void()> work) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  ASSERT_EQ(pthread_attr_setstacksize(&attributes, size_t{256} << 10), 0);
  const auto run = [](void* function) -> void* {
    EXPECT_NO_THROW((*static_cast<std::function<void()>*>(function))());
    return nullptr;
  };
  pthread_t thread{};
  ASSERT_EQ(pthread_create(&thread, &attributes, run, &work), 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
}

void expect_refusal(const SmallFile& file, const std::string& cause) {
  EXPECT_THAT([&] { load(file); },
              ThrowsMessage<ModelError>(AllOf(HasSubstr("tokenizer.json"), HasSubstr(cause))));
}

TEST(Tokenizer, MergesByRankAndThenFromTheLeft) {
  const Tokenizer tokenizer = load();
  EXPECT_THAT(tokenizer.encode("a"), ElementsAre(kMarkerA));
  EXPECT_THAT(tokenizer.encode("aaaaaaa"), ElementsAre(kMarker, kAaaa, kAa, kA));
  EXPECT_THAT(tokenizer.encode("<s>é a</s>"), ElementsAre(kBos, 0xC3, 0xA9, kMarkerA, kEos));
  EXPECT_THAT(tokenizer.encode(""), IsEmpty());
}

TEST(Tokenizer, RefusesTextThatIsNotUtf8) {
  const Tokenizer tokenizer = load();
  for (const char* bad : {"\x80", "\xC3", "\xC0\xAF", "\xE0\x80\x80", "\xE2\x82!", "\xED\xA0\x80",
                          "\xF0\x80\x80\x80", "\xF4\x90\x80\x80", "\xFF"}) {
    EXPECT_THAT([&] { tokenizer.encode(concat("é", bad)); },
                ThrowsMessage<std::invalid_argument>(HasSubstr("not UTF-8 at byte 2")));
  }
}

TEST(Tokenizer, IdsWithoutATokenGiveNoText) {
  const std::vector<int32_t> ids = {-1, kEos + 1, kMarkerA, INT32_MAX, INT32_MIN, kMarkerA};
  EXPECT_EQ(load().decode(ids), "a a");
}

TEST(Tokenizer, AnyOverlapWithAPlainRangeKeepsASpecialTokenAsText) {
  const Tokenizer tokenizer = load();
  const auto encode = [&](std::vector<ByteRange> ranges) {
    return tokenizer.encode("a<s>a", {.plain_ranges = ranges});
  };
  EXPECT_THAT(encode({{4, 5}, {0, 1}, {2, 2}}), Contains(kBos));
  for (const ByteRange range : {ByteRange{0, 2}, {2, 3}, {3, 5}, {1, 4}}) {
    EXPECT_EQ(tokenizer.decode(encode({range})), "a<s>a");
  }
  EXPECT_THROW(encode({{0, 6}}), std::invalid_argument);
  EXPECT_THROW(encode({{3, 2}}), std::invalid_argument);
}

TEST(Tokenizer, PlainTextCannotHideTheSpecialTokenAfterIt) {
  const Tokenizer tokenizer = load({.added_tokens = R"([{"content": "<s>", "special": true},
                                                       {"content": "a<s>", "special": true}])"});
  const ByteRange first_byte{0, 1};
  EXPECT_THAT(tokenizer.encode("a<s>"), Not(Contains(kBos)));
  EXPECT_THAT(tokenizer.encode("a<s>", {.plain_ranges = {&first_byte, 1}}),
              ElementsAre(kMarkerA, kBos));
}

// Anything quadratic would run for hours here, and anything recursive would overflow the stack.
TEST(Tokenizer, AMegabyteNeedsLittleStack) {
  const Tokenizer tokenizer = load({
      .normalizer = R"({"type": "NFC"})",
      .pre_tokenizer = split_on(R"(\\p{L}+|\\p{N}{1,3}|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+)"),
  });
  for (const char* unit : {"a", " ", "\n", "7", "\u0301", "It was a day. ", "<s>user\nHi</s>\n"}) {
    const std::string text = "0" + repeat(unit, size_t{1} << 20) + "x";
    std::vector<int32_t> ids;
    run_on_small_stack([&] { ids = tokenizer.encode(text); });
    EXPECT_TRUE(tokenizer.decode(ids, /*skip_special_tokens=*/false) == text) << unit;
  }
}

TEST(Tokenizer, SortsALongRunOfMarks) {
  constexpr size_t kBytes = size_t{1} << 18;
  const Tokenizer tokenizer = load({.normalizer = R"({"type": "NFC"})"});
  EXPECT_TRUE(tokenizer.decode(tokenizer.encode(repeat("\u0301\u0323", 2 * kBytes))) ==
              repeat("\u0323", kBytes) + repeat("\u0301", kBytes));
}

TEST(Tokenizer, SwallowsALongRunOfWhitespaceOnce) {
  const Tokenizer tokenizer =
      load({.added_tokens = R"([{"content": "\n", "lstrip": true, "rstrip": true}])"});
  EXPECT_EQ(tokenizer.encode(repeat(" \n", size_t{1} << 18)).size(), 1);
}

TEST(Tokenizer, APatternThatOutgrowsTheJitStackStillMatches) {
  const Tokenizer tokenizer = load({.pre_tokenizer = split_on("(?:aa|b)+")});
  std::vector<int32_t> ids;
  run_on_small_stack([&] { ids = tokenizer.encode(repeat("aaaa", 40'000)); });
  EXPECT_EQ(ids, std::vector<int32_t>(10'000, kAaaa));
}

TEST(Tokenizer, APatternThatBacktracksWithoutEndIsAnError) {
  const Tokenizer tokenizer = load({.pre_tokenizer = split_on("(?:a+a+)+$")});
  EXPECT_THAT([&] { tokenizer.encode(repeat("a", 100) + "!"); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("gave up")));
  EXPECT_THAT(tokenizer.encode("aa"), ElementsAre(kAa));
}

TEST(TokenizerFile, UnknownComponentsAreRefusedByName) {
  expect_refusal({.normalizer = R"({"type": "NFKC"})"}, "NFKC");
  expect_refusal({.normalizer = R"({"type": "Sequence", "normalizers": [{"type": "Strip"}]})"},
                 R"("normalizer.normalizers[0].type" is "Strip")");
  expect_refusal({.normalizer = R"({"type": "Sequence"})"}, "normalizers");
  expect_refusal({.pre_tokenizer = R"({"type": "UnicodeScripts"})"}, "UnicodeScripts");
  expect_refusal({.pre_tokenizer = R"({"type": "Punctuation", "behavior": "Kept"})"}, "Kept");
  expect_refusal(
      {.pre_tokenizer = R"({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "last"})"},
      "last");
  expect_refusal({.post_processor = R"({"type": "BertProcessing"})"}, "BertProcessing");
  expect_refusal({.decoder = R"({"type": "WordPiece"})"}, "WordPiece");
  expect_refusal({.settings = R"("type": "Unigram")"}, "Unigram");
  expect_refusal({.settings = R"("dropout": 0.1)"}, "dropout");
  expect_refusal({.settings = R"("end_of_word_suffix": "</w>")"}, "end_of_word_suffix");
}

TEST(TokenizerFile, DecodersThatCannotStreamAreRefused) {
  const auto after_fuse = [](std::string_view step) {
    return concat(R"({"type": "Sequence", "decoders": [{"type": "Fuse"}, )", step, "]}");
  };
  expect_refusal(
      {.decoder = after_fuse(R"({"type": "Replace", "pattern": {"String": "ab"}, "content": ""})")},
      "in this order");
  expect_refusal(
      {.decoder = after_fuse(R"({"type": "Strip", "content": " ", "start": 0, "stop": 1})")},
      "stop");
  expect_refusal({.decoder = R"({"type": "Replace", "pattern": {"Regex": "a+"}, "content": ""})"},
                 "String pattern");
}

TEST(TokenizerFile, PatternsThatPcre2WouldMisreadAreRefused) {
  expect_refusal({.pre_tokenizer = split_on(R"(\\d{1,3}+)")}, "no }+");
  expect_refusal({.pre_tokenizer = split_on("[a-z&&x]")}, "no &&");
  expect_refusal({.pre_tokenizer = split_on("[a[é]]")}, "no [é");
  expect_refusal({.pre_tokenizer = split_on("(?m:.)")}, "no (?m");
  expect_refusal({.pre_tokenizer = split_on(R"(\\h)")}, R"(no \h)");
  for (const char* broken : {"(a", R"(a\\)", R"(\\p{L)", R"(\\u12\\)", R"(\\p{Nonsense})"}) {
    expect_refusal({.pre_tokenizer = split_on(broken)}, "does not compile");
  }
}

TEST(TokenizerFile, DamagedTablesAreNamed) {
  for (const char* id : {"-1", "1.5", "\"1\"", "null", "[1]", "{\"b\": 1}", "4000000000"}) {
    expect_refusal({.tokens = concat("\"a\": ", id)}, "the token \"a\" needs an id");
  }
  expect_refusal({.tokens = R"("a": 256, "b": 256)"}, "share the id 256");
  for (const char* merge : {R"("a")", R"("a a a")", R"(["a"])", R"(["a", 1])", "7", "{}"}) {
    expect_refusal({.merges = concat("[\"a a\", ", merge, "]")}, "merge 2 does not name two");
  }
  expect_refusal({.merges = R"(["a b"])"}, R"(needs "b")");
  expect_refusal({.merges = R"(["aa a"])"}, R"(needs "aaa")");
  expect_refusal({.merges = "null"}, "model.merges");
  expect_refusal({.added_tokens = "[{}]"}, "added_tokens[0].content");
}

TEST(TokenizerFile, DamagedTemplatesAreNamed) {
  const auto with_single = [](std::string_view pieces) {
    return concat(R"({"type": "TemplateProcessing", "single": )", pieces, "}");
  };
  expect_refusal({.post_processor = with_single("[]")}, "exactly once");
  expect_refusal({.post_processor = with_single(R"([{"SpecialToken": {"id": "<s>"}}])")}, "<s>");
}

TEST(TokenizerFile, AByteOrderMarkLoadsAndAPointerOrAStumpIsExplained) {
  const std::string whole = SmallFile{}.text();
  EXPECT_THAT(load_text("\uFEFF" + whole).encode("a"), ElementsAre(kMarkerA));
  EXPECT_THAT([&] { load_text(whole.substr(0, whole.size() / 2)); },
              ThrowsMessage<ModelError>(HasSubstr("cut off")));
  EXPECT_THAT([] { load_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"); },
              ThrowsMessage<ModelError>(HasSubstr("LFS")));
  EXPECT_THAT([] { load_text("{}"); }, ThrowsMessage<ModelError>(HasSubstr("not a tokenizer")));
}

TEST(TokenizerFile, AFileWithOneByteChangedWorksOrIsRefused) {
  const std::string whole = SmallFile{}.text();
  const size_t components = whole.find("<0x02>");
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < 300; ++trial) {
    std::string damaged = whole;
    damaged[random() % components] = whole[random() % components];
    try {
      const Tokenizer tokenizer = load_text(damaged);
      const std::string text = tokenizer.decode(tokenizer.encode("<s> aaa é</s>"));
      EXPECT_EQ(utf8::valid_size(text), text.size());
    } catch (const ModelError& error) {
      EXPECT_THAT(error.what(), HasSubstr("tokenizer.json"));
      ++refused;
    }
  }
  EXPECT_GT(refused, 0);
  EXPECT_LT(refused, 300);
}

}  // namespace
}  // namespace warpfuse
