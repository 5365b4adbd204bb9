#include "cli/console.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <iomanip>
#include <iostream>
#include <iterator>
#include <system_error>
#include <vector>

#include "core/error.h"
#include "core/join.h"
#include "core/text_file.h"

namespace warpfuse::cli {

std::string read_input(const std::string& path) {
  if (path != "-") return read_text_file(path);
  return decode_text(std::string(std::istreambuf_iterator<char>(std::cin), {}), "standard input");
}

void print(std::string_view text) {
  if (text.empty()) return;
  if (std::fwrite(text.data(), text.size(), 1, stdout) == 1 && std::fflush(stdout) == 0) return;
  if (errno == EPIPE) throw OutputClosed();
  fail<Error>("cannot write to standard output: ", std::generic_category().message(errno),
              "; make room, or send it elsewhere");
}

void note(std::string_view line) { std::fputs(concat(line, '\n').c_str(), stderr); }

void show_progress(std::string_view line) {
  if (isatty(STDERR_FILENO) == 1) std::fputs(concat("\r\033[K", line).c_str(), stderr);
}

std::string precision_text(const EngineInfo& info) {
  std::vector<std::string> extras;
  if (info.prefill != "exact") {
    extras.push_back(concat(info.prefill, " prefill",
                            info.prefill_weight_bytes > 0 ? " from a second copy" : ""));
  }
  if (info.kv_cache_dtype == "fp8") extras.emplace_back("an fp8 cache");
  return extras.empty() ? info.precision : concat(info.precision, " with ", join(extras, " and "));
}

void note_engine(const EngineInfo& info) {
  note(concat(info.family, " in ", precision_text(info), " on ", info.device, ": ",
              info.device_description));
}

std::string fixed(double value, int decimals) {
  return concat(std::fixed, std::setprecision(decimals), value);
}

std::string megabytes(double bytes) { return fixed(bytes / 1e6, 1) + " MB"; }

}  // namespace warpfuse::cli
