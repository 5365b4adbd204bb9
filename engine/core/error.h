// Building and throwing error messages.
#pragma once

#include <warpfuse/error.h>

#include <sstream>
#include <string>

namespace warpfuse {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// A message names the file or argument, the cause and the cure.
template <class Exception, class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Exception(concat(parts...));
}

}  // namespace warpfuse
