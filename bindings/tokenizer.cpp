// The tokenizer without a model, for calibration text and for comparing it with `tokenizers`.
#include "text/tokenizer.h"

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <map>
#include <memory>
#include <utility>

#include "bindings/bindings.h"
#include "bindings/gil.h"
#include "text/added_tokens.h"
#include "text/decoder.h"
#include "text/detokenizer.h"

namespace py = pybind11;

namespace warpfuse {
namespace {

using Ids = std::vector<int32_t>;

Ids encode_text(const Tokenizer& tokenizer, const std::string& text, bool add_special_tokens,
                const std::vector<std::pair<size_t, size_t>>& plain_ranges) {
  std::vector<ByteRange> ranges;
  ranges.reserve(plain_ranges.size());
  for (const auto& [begin, end] : plain_ranges) ranges.push_back({begin, end});
  return tokenizer.encode(text, {.add_special_tokens = add_special_tokens, .plain_ranges = ranges});
}

std::string decode(const Tokenizer& tokenizer, const Ids& ids, bool skip_special_tokens) {
  return tokenizer.decode(ids, skip_special_tokens);
}

// One piece for each id, and a last one for the end of the stream.
std::vector<std::string> stream(const Tokenizer& tokenizer, const Ids& prompt, const Ids& ids) {
  Detokenizer detokenizer(tokenizer, prompt);
  std::vector<std::string> pieces;
  for (const int32_t id : ids) detokenizer.push(id, pieces.emplace_back());
  detokenizer.finish(pieces.emplace_back());
  return pieces;
}

// Each one's content, and whether it is special.
std::map<std::string, bool> added_tokens(const Tokenizer& tokenizer) {
  std::map<std::string, bool> tokens;
  for (const AddedToken& token : tokenizer.added_tokens()) tokens[token.content] = token.special;
  return tokens;
}

// What the first `count` ids add to the middle of a text. A special token adds nothing.
py::list token_bytes(const Tokenizer& tokenizer, int32_t count) {
  py::list tokens;
  for (int32_t id = 0; id < count; ++id) {
    const auto bytes = tokenizer.decoder().bytes_of(id, /*first=*/false, /*skip_special=*/true);
    tokens.append(py::bytes(bytes.value_or("")));
  }
  return tokens;
}

}  // namespace

void bind_tokenizer(py::module_& module) {
  py::class_<Tokenizer, std::shared_ptr<Tokenizer>>(module, "Tokenizer")
      .def(py::init<const std::filesystem::path&>(), py::arg("path"))
      .def("encode", encode_text, Released(), py::arg("text"), py::kw_only(),
           py::arg("add_special_tokens") = true, py::arg("plain_ranges") = py::tuple())
      .def("decode", decode, Released(), py::arg("ids"), py::kw_only(),
           py::arg("skip_special_tokens") = true)
      .def("added_tokens", added_tokens)
      .def("token_bytes", token_bytes)
      .def("stream", stream, Released(), py::arg("prompt"), py::arg("ids"));
}

}  // namespace warpfuse
