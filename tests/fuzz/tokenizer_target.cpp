// Sections: tokenizer.json, and a text for it to encode.
#include "input.h"
#include "scratch_folder.h"
#include "targets.h"
#include "text/tokenizer.h"

namespace warpfuse::fuzz {
namespace {

bool run_tokenizer(std::string_view input) {
  const std::filesystem::path path = write_scratch("tokenizer.json", take_section(input));
  return accepts([&] {
    const Tokenizer tokenizer(path);
    // The first ids are decoded too, since the text may use none of them.
    std::vector<int32_t> ids = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, -1};
    accepts<std::invalid_argument>([&] {
      const std::string_view text = input.substr(0, utf8::valid_size(input));
      const ByteRange second_half{text.size() / 2, text.size()};
      for (const int32_t id : tokenizer.encode(text, {.plain_ranges = {&second_half, 1}})) {
        require(id >= 0, "no id is negative");
        ids.push_back(id);
      }
    });
    require(is_utf8(tokenizer.decode(ids, input.size() % 2 == 0)), "decoded text is UTF-8");
  });
}

std::string tokenizer_seed(std::string_view components, std::string_view settings = "") {
  return concat('{', components, R"(,"model":{)", settings,
                R"("vocab":{"a":0,"b":1,"ab":2,"▁":3,"▁a":4,"Ġ":5,"<0xC3>":6,"<0xA9>":7,"?":8},)"
                R"("merges":["#version: 0.2","a b",["▁","a"]]}})",
                kSeparator, "ab <s> a  é e\u0301\n12,b's <s>ab \u1100\u1161 b");
}

std::vector<std::string> tokenizer_seeds() {
  return {
      tokenizer_seed(
          R"("added_tokens":[{"content":"<s>","special":true}],)"
          R"("pre_tokenizer":{"type":"ByteLevel","add_prefix_space":true,)"
          R"("use_regex":true},"post_processor":{"type":"ByteLevel"},)"
          R"("decoder":{"type":"ByteLevel"})",
          R"("type":"BPE","dropout":null,"end_of_word_suffix":"","ignore_merges":true,)"),
      tokenizer_seed(R"("normalizer":{"type":"Sequence","normalizers":[{"type":"NFC"},)"
                     R"({"type":"Prepend","prepend":"▁"},)"
                     R"({"type":"Replace","pattern":{"String":" "},"content":"▁"}]},)"
                     R"("added_tokens":[{"content":"a ","normalized":true,"single_word":true},)"
                     R"({"content":"<s>","normalized":false,"lstrip":true,"rstrip":true}])",
                     R"("byte_fallback":true,"unk_token":"?","fuse_unk":true,)"),
      tokenizer_seed(R"("decoder":{"type":"Sequence","decoders":[)"
                     R"({"type":"Replace","pattern":{"String":"a"},"content":" a"},)"
                     R"({"type":"Metaspace","replacement":"▁"},{"type":"ByteFallback"},)"
                     R"({"type":"Fuse"},{"type":"Strip","content":" ","start":1,"stop":0}]},)"
                     R"("pre_tokenizer":{"type":"Metaspace","replacement":"▁","split":true,)"
                     R"("prepend_scheme":"first","add_prefix_space":true})"),
      tokenizer_seed(R"("pre_tokenizer":{"type":"Sequence","pretokenizers":[)"
                     R"({"type":"Digits","individual_digits":true},{"type":"WhitespaceSplit"},)"
                     R"({"type":"Punctuation","behavior":"Contiguous"},{"type":"Whitespace"}]})"),
      tokenizer_seed(R"x("pre_tokenizer":{"type":"Split","behavior":"MergedWithPrevious",)x"
                     R"x("invert":false,"pattern":{"Regex":"(?i:'s)|[^\\r\\n\\p{L}]?\\p{Latin}+|)x"
                     R"x(\\d{1,3}|\\s+(?!\\S)|(?<=\\u00e9)\\x{20}"}})x"),
      tokenizer_seed(R"("normalizer":{"type":"Replace","pattern":{"Regex":"b*"},"content":"a"},)"
                     R"("post_processor":{"type":"Sequence","processors":[)"
                     R"({"type":"TemplateProcessing","single":[{"SpecialToken":{"id":"<s>"}},)"
                     R"({"Sequence":{"id":"A"}}],"special_tokens":{"<s>":{"ids":[9]}}}]})"),
  };
}

}  // namespace

const Target kTokenizerTarget{"tokenizer", run_tokenizer, tokenizer_seeds};

}  // namespace warpfuse::fuzz
