#include "cli/console.h"

#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <iomanip>
#include <system_error>
#include <vector>

#include "core/error.h"
#include "core/file_error.h"
#include "core/handle.h"
#include "core/join.h"
#include "core/text_file.h"

namespace warpfuse::cli {
namespace {

// A terminal would obey these, and some codes write to its clipboard. The spelling is JSON's, so
// that --json stays valid.
std::string escape_controls(std::string_view text) {
  std::string shown;
  for (size_t offset = 0; offset < text.size(); ++offset) {
    const std::string_view rest = text.substr(offset);
    const bool is_c1 = rest >= "\xC2\x80" && rest < "\xC2\xA0";
    if (is_c1) ++offset;
    const int code = static_cast<uint8_t>(text[offset]);
    const bool is_layout = code == '\n' || code == '\t' || rest.starts_with("\r\n");
    if (is_c1 || code == 0x7F || (code < ' ' && !is_layout)) {
      shown += concat("\\u", std::hex, std::setfill('0'), std::setw(4), code);
    } else {
      shown += text[offset];
    }
  }
  return shown;
}

std::string read_stream(std::FILE* stream, std::string_view name) {
  std::string bytes;
  std::array<char, 16384> block{};
  while (stream != nullptr && std::feof(stream) == 0 && std::ferror(stream) == 0) {
    bytes.append(block.data(), std::fread(block.data(), 1, block.size(), stream));
  }
  if (stream != nullptr && std::ferror(stream) == 0) return decode_text(bytes, name);
  if (errno == EBADF) fail<Error>(name, " is closed; pipe the text in, or name a file");
  throw Error(cannot_read(name, {errno, std::generic_category()}));
}

}  // namespace

std::string read_input(const std::string& path) {
  if (path == "-") return read_stream(stdin, "standard input");
  const Handle<std::FILE*, std::fclose> file(std::fopen(path.c_str(), "rbe"));
  return read_stream(file.get(), path);
}

void print(std::string_view text) {
  if (text.empty()) return;
  const std::string shown = isatty(STDOUT_FILENO) == 1 ? escape_controls(text) : std::string(text);
  if (std::fwrite(shown.data(), shown.size(), 1, stdout) == 1 && std::fflush(stdout) == 0) return;
  if (errno == EPIPE) throw OutputClosed();
  if (errno == EBADF) fail<Error>("standard output is closed; send it to a terminal, pipe or file");
  fail<Error>("cannot write to standard output: ", std::generic_category().message(errno),
              "; make room, or send it elsewhere");
}

void note(std::string_view line) { std::fputs((escape_controls(line) + '\n').c_str(), stderr); }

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
