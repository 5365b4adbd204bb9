// Mapped files, text files and JSON.
#include <sys/stat.h>

#include <cmath>
#include <limits>

#include "core/json.h"
#include "core/mapped_file.h"
#include "core/text_file.h"
#include "model_folder.h"

namespace warpfuse {
namespace {

using namespace std::string_view_literals;
using testing::ContainsRegex;
using testing::HasSubstr;

using Files = ModelFolderTest;

std::string parse_error(std::string_view text) {
  return error_of([&] { Json::parse(text, "a.json"); });
}

TEST_F(Files, MappedBytesSurviveAMove) {
  MappedFile first(write("data", "abc"));
  const std::byte* address = first.bytes().data();
  const MappedFile second = std::move(first);
  EXPECT_EQ(second.bytes().data(), address);
  EXPECT_EQ(second.text(), "abc");
  EXPECT_EQ(MappedFile(write("empty", "")).text(), "");
}

TEST_F(Files, WhatCannotBeMappedIsExplained) {
  const auto map_error = [&](const char* name) {
    return error_of([&] { const MappedFile file(folder_ / name); });
  };
  std::filesystem::create_symlink("nowhere", folder_ / "link");
  std::filesystem::create_directory(folder_ / "folder");
  ASSERT_EQ(mkfifo((folder_ / "pipe").c_str(), 0600), 0);
  write("pointer", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n");

  EXPECT_THAT(map_error("absent"), ContainsRegex("absent is missing.*download"));
  EXPECT_THAT(map_error("link"), HasSubstr("link links to a file that is missing"));
  EXPECT_THAT(map_error("folder"), HasSubstr("folder is not a regular file"));
  EXPECT_THAT(map_error("pipe"), HasSubstr("pipe is not a regular file"));
  EXPECT_THAT(map_error("pointer"), ContainsRegex("pointer is a Git LFS pointer.*git lfs pull"));
}

TEST_F(Files, TextIsReadWhole) {
  const std::string text(100'001, 'x');
  EXPECT_EQ(read_text_file(write("long.txt", text)), text);
  EXPECT_EQ(read_text_file(write("empty.txt", "")), "");
  EXPECT_THAT(error_of([&] { read_text_file(folder_ / "absent.txt"); }),
              HasSubstr("absent.txt: No such file"));
  EXPECT_THAT(error_of([&] { read_text_file(folder_); }), HasSubstr("Is a directory"));
}

TEST(Text, EveryEncodingGivesTheSameText) {
  for (const std::string_view bytes : {
           "é€😀\n"sv,
           "é€😀\r\n"sv,
           "\xEF\xBB\xBFé€😀\n"sv,
           "\xFF\xFE\xE9\x00\xAC\x20\x3D\xD8\x00\xDE\r\x00\n\x00"sv,
           "\xFE\xFF\x00\xE9\x20\xAC\xD8\x3D\xDE\x00\x00\n"sv,
       }) {
    EXPECT_EQ(decode_text(bytes, "a.txt"), "é€😀\n");
  }
  EXPECT_EQ(decode_text("a\rb\r", "a.txt"), "a\rb\r");
}

TEST(Text, OtherBytesAreRefusedWithTheirLine) {
  for (const std::string_view bytes : {
           "a\ncaf\xE9 "sv,                     // Latin-1
           "a\n\xE2\x82"sv,                     // cut off
           "a\n\xC0\x80"sv,                     // overlong
           "a\n\xED\xA0\x80"sv,                 // a surrogate
           "a\n\xF4\x90\x80\x80"sv,             // beyond Unicode
           "\n\x00z\x00"sv,                     // UTF-16 without its mark
           "\xFF\xFE\n\x00z"sv,                 // half a unit
           "\xFF\xFE\n\x00\x3D\xD8z\x00"sv,     // half a pair
           "\xFF\xFE\n\x00\x00\xDE\x00\xDE"sv,  // two second halves
       }) {
    EXPECT_THAT(error_of([&] { decode_text(bytes, "a.txt"); }),
                ContainsRegex(R"(a.txt is not UTF-.* text \(line 2\); save it as UTF-8)"));
  }
}

TEST(Json, MissingAndNullValuesFallBack) {
  const Json json = Json::parse(R"({"a": null, "b": {"c": 4096.0}, "d": [true, "x"]})", "a.json");
  EXPECT_FALSE(json["a"]);
  EXPECT_TRUE(json["a"].exists());
  EXPECT_FALSE(json["z"].exists());
  EXPECT_EQ(json["a"]["deeper"].value_or(7), 7);
  EXPECT_EQ(json["z"].optional<double>(), std::nullopt);
  EXPECT_TRUE(json["z"].items().empty());
  EXPECT_EQ(json["b"]["c"].as<int>(), 4096);
  EXPECT_EQ(json["d"].items().at(1).as<std::string>(), "x");
  EXPECT_EQ(json.members().size(), 3);
}

TEST(Json, ErrorsNameTheFileTheKeyAndTheValue) {
  const Json json = Json::parse(R"({"a": {"b": [1.5, "2", 3000000000, 1e300]}})", "a.json");
  const auto item_error = [&](int index) {
    return error_of([&] { json["a"]["b"].items().at(index).as<int>(); });
  };
  EXPECT_THAT(item_error(0), HasSubstr(R"(a.json: "a.b[0]" is 1.5, but must be a whole number)"));
  EXPECT_THAT(item_error(1), HasSubstr(R"("a.b[1]" is "2", but must be a whole number)"));
  EXPECT_THAT(item_error(2), HasSubstr("is 3000000000, but must be below 2^31"));
  EXPECT_THAT(item_error(3), HasSubstr("but must be below 2^53"));
  EXPECT_THAT(error_of([&] { json["c"].as<bool>(); }), HasSubstr(R"("c" is missing)"));
  EXPECT_THAT(error_of([&] { json["a"]["b"]["c"]; }), HasSubstr("but must be an object"));
  EXPECT_THAT(error_of([&] { json["a"].items(); }), HasSubstr("but must be a list"));
}

TEST(Json, InfinityAndNanAreReadAsBothVersionsOfTransformersWriteThem) {
  const Json json = Json::parse(
      R"({"a": Infinity, "b": -Infinity, "c": NaN, "d": {"__float__": "Infinity"},
          "e": "\\\" NaN"})",
      "a.json");
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  EXPECT_EQ(json["a"].as<double>(), kInfinity);
  EXPECT_EQ(json["b"].as<double>(), -kInfinity);
  EXPECT_TRUE(std::isnan(json["c"].as<double>()));
  EXPECT_EQ(json["d"].as<double>(), kInfinity);
  EXPECT_EQ(json["e"].as<std::string>(), R"(\" NaN)");
}

TEST(Json, ACutAnywhereIsCalledOne) {
  const std::string_view text = R"({"a": [1.5e3, true, null, -1], "b": "é\u00e9\\"})";
  for (size_t size = 1; size < text.size(); ++size) {
    EXPECT_THAT(parse_error(text.substr(0, size)), HasSubstr("a.json is cut off")) << size;
  }
  EXPECT_THAT(parse_error(""), HasSubstr("a.json is empty"));
}

TEST(Json, OtherDamageIsExplained) {
  EXPECT_THAT(parse_error("{\n\"a\": 1,\n}\n"), HasSubstr("a.json is not valid JSON (line 3)"));
  EXPECT_THAT(parse_error("<!DOCTYPE html>"), HasSubstr("is not valid JSON (line 1)"));
  EXPECT_THAT(parse_error("[]"), HasSubstr("the top level is [], but must be an object"));
  EXPECT_THAT(parse_error(R"({"a": 1e999})"), HasSubstr("a number too large"));
}

TEST(Json, NestingIsBoundedOutsideStrings) {
  const auto nested = [](int lists) {
    return "{\"a\": " + std::string(lists, '[') + std::string(lists, ']') + "}";
  };
  EXPECT_EQ(parse_error(nested(Json::kMaxDepth - 1)), "no error");
  EXPECT_THAT(parse_error(nested(Json::kMaxDepth)), HasSubstr("nests more than 64 levels"));
  EXPECT_THAT(parse_error(nested(1'000'000)), HasSubstr("nests more than 64 levels"));
  EXPECT_EQ(parse_error("{\"a\": \"" + std::string(1000, '[') + "\"}"), "no error");
}

}  // namespace
}  // namespace warpfuse
