#include "text/oniguruma.h"

#include <algorithm>
#include <cctype>
#include <string_view>

#include "core/utf8.h"
#include "text/components.h"

namespace warpfuse {
namespace {

class Translator {
 public:
  explicit Translator(const Json& regex) : regex_(regex), source_(regex.as<std::string>()) {}

  std::string translate() {
    std::string result;
    while (!rest().empty()) result += rest().front() == '\\' ? escape() : unescaped();
    return result;
  }

 private:
  std::string_view rest() const { return std::string_view(source_).substr(offset_); }

  std::string take(size_t size) {
    std::string taken(rest().substr(0, size));
    offset_ += taken.size();
    return taken;
  }

  bool next_is_one_of(std::initializer_list<std::string_view> starts) const {
    return std::ranges::any_of(starts, [&](auto start) { return rest().starts_with(start); });
  }

  [[noreturn]] void refuse_next(size_t size) const {
    while (size < rest().size() && utf8::is_continuation(rest()[size])) ++size;
    refuse(regex_, concat("no ", rest().substr(0, size), " in its patterns"));
  }

  std::string unescaped() {
    if (in_class_) {
      if (next_is_one_of({"[", "&&"})) refuse_next(2);  // nested and intersected classes
    } else if (next_is_one_of({"}+", "}?", "{,", "(*"})) {
      refuse_next(2);
    } else if (next_is_one_of({"(?"})) {
      if (!next_is_one_of({"(?:", "(?i:", "(?=", "(?!", "(?<", "(?>"})) refuse_next(3);
    }
    in_class_ = rest().front() == '[' || (in_class_ && rest().front() != ']');
    return take(1);
  }

  std::string escape() {
    if (next_is_one_of({"\\p{", "\\P{", "\\x{"})) return braced_escape();
    // PCRE2's own \s takes in U+180E as well.
    if (next_is_one_of({"\\s", "\\S"})) {
      return take(2) == "\\s" ? "\\p{White_Space}" : "\\P{White_Space}";
    }
    if (next_is_one_of({"\\u"})) return "\\x{" + take(6).substr(2) + "}";
    const bool alphanumeric = rest().size() > 1 && std::isalnum(uint8_t(rest()[1])) != 0;
    if (alphanumeric && !next_is_one_of({"\\d", "\\D", "\\f", "\\n", "\\r", "\\t", "\\x"})) {
      refuse_next(2);
    }
    return take(2);
  }

  // Without "sc:", PCRE2 counts the punctuation that a script shares as part of that script.
  std::string braced_escape() {
    const std::string opening = take(3);
    const std::string name = take(rest().find('}'));
    const bool is_script = opening != "\\x{" && name.size() > 2;
    return opening + (is_script ? "sc:" : "") + name + take(1);
  }

  Json regex_;
  std::string source_;
  size_t offset_ = 0;
  bool in_class_ = false;
};

}  // namespace

std::string translate_oniguruma(const Json& regex) { return Translator(regex).translate(); }

}  // namespace warpfuse
