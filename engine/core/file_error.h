// Why the system would not give us a file.
#pragma once

#include <string>
#include <string_view>
#include <system_error>

#include "core/error.h"

namespace warpfuse {

// Such as "cannot read a.txt: Permission denied; get permission to read it".
inline std::string cannot_read(std::string_view name, std::error_code error,
                               std::string_view cure = "check the path") {
  if (error == std::errc::permission_denied) {
    cure = "get permission to read it";
  } else if (error == std::errc::too_many_files_open ||
             error == std::errc::too_many_files_open_in_system) {
    cure = "close some, or raise the limit with `ulimit -n`";
  } else if (error == std::errc::not_enough_memory) {
    cure = "free some, or raise the limit with `ulimit -v`";
  }
  return concat("cannot read ", name, ": ", error.message(), "; ", cure);
}

}  // namespace warpfuse
