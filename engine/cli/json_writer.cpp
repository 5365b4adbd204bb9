#include "cli/json_writer.h"

#include <iomanip>

#include "cli/console.h"
#include "core/error.h"

namespace warpfuse::cli {

std::string to_json(const JsonObject& object) { return concat('{', object.members_, '}'); }

std::string to_json(std::string_view text) {
  std::string quoted = "\"";
  for (const char byte : text) {
    if (byte == '"' || byte == '\\') {
      quoted += {'\\', byte};
    } else if (byte == '\n') {
      quoted += "\\n";
    } else if (static_cast<unsigned char>(byte) < ' ') {
      quoted += concat("\\u", std::hex, std::setfill('0'), std::setw(4), int{byte});
    } else {
      quoted += byte;
    }
  }
  return quoted + '"';
}

void print_json(const JsonObject& object) { print(to_json(object) + '\n'); }

}  // namespace warpfuse::cli
