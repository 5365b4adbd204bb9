// The standard streams. Results go to standard output, and everything else to standard error.
#pragma once

#include <warpfuse/engine.h>

#include <exception>
#include <string>
#include <string_view>

namespace warpfuse::cli {

// Whoever read the output has left, as `head` does. That is no failure.
struct OutputClosed : std::exception {};

// Decodes a text file, or standard input for "-".
std::string read_input(const std::string& path);

// Writes and flushes. A terminal is shown control characters as text. Throws OutputClosed, or Error
// if the text could not be stored.
void print(std::string_view text);

// Shows control characters as text.
void note(std::string_view line);

// Replaces the line shown before, and only on a terminal.
void show_progress(std::string_view line);

// Such as "int4", or "int4 with fp8 prefill from a second copy and an fp8 cache".
std::string precision_text(const EngineInfo& info);

// Says which model runs on which device.
void note_engine(const EngineInfo& info);

std::string fixed(double value, int decimals);
std::string megabytes(double bytes);

}  // namespace warpfuse::cli
