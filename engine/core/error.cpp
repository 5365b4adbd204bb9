#include "core/error.h"

#include <sstream>
#include <utility>

namespace warpfuse {

std::string Printable::concat(std::initializer_list<Printable> parts) {
  std::ostringstream text;
  for (const Printable& part : parts) part.print_(text, part.value_);
  return std::move(text).str();
}

void Printable::print_text(std::ostream& stream, const void* text) {
  stream << static_cast<const char*>(text);
}

}  // namespace warpfuse
