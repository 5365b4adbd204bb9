// Mapped files, text files and JSON.
#include <sys/stat.h>

#include <atomic>
#include <cmath>
#include <csignal>
#include <fstream>
#include <limits>
#include <thread>

#include "core/json.h"
#include "core/mapped_file.h"
#include "core/text_file.h"
#include "model_folder.h"

namespace warpfuse {
namespace {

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

TEST_F(Files, AFileThatIsCutShortReadsAsZerosAndIsReported) {
  const auto path = write("data", std::string(1 << 20, 'x'));
  const MappedFile file(path);
  file.check_unchanged();
  std::filesystem::resize_file(path, 100);
  std::thread([&] { EXPECT_EQ(file.text().back(), '\0'); }).join();
  std::filesystem::remove(path);
  EXPECT_THAT(error_of([&] { file.check_unchanged(); }), HasSubstr("data changed or was cut off"));
}

TEST_F(Files, AFileMayBeReplacedButNotWrittenTo) {
  const auto path = write("data", "abc");
  std::filesystem::last_write_time(path, {});  // the clock may not tick between two writes
  const MappedFile rewritten(path);
  std::ofstream(path) << "xyz";
  EXPECT_THAT(error_of([&] { rewritten.check_unchanged(); }), HasSubstr("data changed"));

  const MappedFile replaced(path);
  std::filesystem::rename(write("other", "12345"), path);
  replaced.check_unchanged();
  EXPECT_EQ(replaced.text(), "xyz");
}

TEST_F(Files, OtherBusErrorsGoToTheProcesssOwnHandler) {
  static std::atomic<int> calls;
  const auto count = +[](int) { ++calls; };
  const auto original = std::signal(SIGBUS, count);
  static_cast<void>(MappedFile(write("data", "abc")));
  EXPECT_EQ(std::signal(SIGBUS, count), count);

  const MappedFile file(folder_ / "data");
  std::raise(SIGBUS);
  EXPECT_EQ(calls, 1);
  std::signal(SIGBUS, original);
}

TEST(Text, AByteOrderMarkAndCrlfMakeNoDifference) {
  for (const std::string_view bytes : {"é€😀\n", "é€😀\r\n", "\uFEFFé€😀\n"}) {
    EXPECT_EQ(decode_text(bytes, "a.txt"), "é€😀\n");
  }
  EXPECT_EQ(decode_text("a\rb\r", "a.txt"), "a\rb\r");
}

TEST(Text, OtherBytesAreRefusedWithTheirLine) {
  for (const std::string_view bytes : {
           "a\ncaf\xE9 ",          // Latin-1
           "a\n\xE2\x82",          // cut off
           "a\n\xC0\x80",          // overlong
           "a\n\xED\xA0\x80",      // a surrogate
           "a\n\xF4\x90\x80\x80",  // beyond Unicode
       }) {
    EXPECT_THAT(error_of([&] { decode_text(bytes, "a.txt"); }),
                HasSubstr("a.txt is not UTF-8 text (line 2); convert it with `iconv"));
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
