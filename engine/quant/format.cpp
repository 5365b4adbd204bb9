#include "quant/format.h"

namespace warpfuse {

std::string_view name_of(Codes codes) {
  if (codes == Codes::kInt8) return "int8";
  if (codes == Codes::kFp8) return "fp8";
  return codes == Codes::kInt4 ? "int4" : "unquantised";
}

std::optional<Codes> codes_named(std::string_view name) {
  for (const Codes codes : {Codes::kInt8, Codes::kFp8, Codes::kInt4}) {
    if (name == name_of(codes)) return codes;
  }
  return std::nullopt;
}

}  // namespace warpfuse
