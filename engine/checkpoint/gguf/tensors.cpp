#include "checkpoint/gguf/tensors.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "checkpoint/gguf/blocks.h"
#include "checkpoint/gguf/paths.h"
#include "core/join.h"
#include "model/spec.h"

namespace warpfuse::gguf {
namespace {

constexpr int kMaxParts = 1024;

// ollama keeps a model's vision, audio and multi-token prediction in the same file.
bool is_of_text_model(std::string_view name) {
  return !name.starts_with("v.") && !name.starts_with("a.") && !name.starts_with("mm.") &&
         !name.starts_with("mtp.");
}

template <class Size>
std::vector<int64_t> without_ones(std::span<const Size> shape) {
  std::vector<int64_t> sizes(shape.begin(), shape.end());
  std::erase(sizes, 1);
  return sizes;
}

}  // namespace

Tensor::Tensor(std::vector<int> sizes, Matrix rows)
    : shape(std::move(sizes)), matrix(std::move(rows)) {
  if (shape.size() > 1) expert_stride = matrix.rows() / shape[0];
}

Tensor Tensor::slice_outputs(int first, int count) const {
  Tensor slice = *this;
  slice.shape[shape.size() > 2 ? 1 : 0] = count;
  slice.matrix = matrix.slice_rows(first, matrix.rows() - outputs() + count);
  return slice;
}

Tensors::Tensors(const std::filesystem::path& first_part) {
  add_part(first_part, 0);
  const Value parts = file()["split.count"];
  if (parts.integer_or(1) > kMaxParts) parts.reject("and the limit is ", kMaxParts, kConvertAgain);
  for (int index = 1; index < parts.integer_or(1); ++index) {
    const auto path = part_of(first_part, index);
    if (!path) parts.reject("but the file is not named as a part is: NAME-00001-of-0000N.gguf");
    add_part(*path, index);
  }
}

void Tensors::add_part(const std::filesystem::path& path, int index) {
  const File& part = files_.emplace_back(path);
  if (const Value number = part["split.no"]; number.integer_or(0) != index) {
    number.reject("but must be ", index, "; give the first part, and keep the parts' own names");
  }
  if (const Value parts = part["split.count"];
      parts.integer_or(1) != file()["split.count"].integer_or(1)) {
    parts.reject("so it is a part of another model", kDownloadAgain);
  }
  if (count() + part.records().size() > kMaxTensors) {
    fail<ModelError>(part.name(), " takes its model past the limit of ", kMaxTensors, " tensors",
                     kConvertAgain);
  }
  size_t end = 0;  // of the tensor before
  for (const auto& [name, shape, type, offset] : part.records()) {
    if (!is_of_text_model(name)) continue;
    const std::string description = concat(part.name(), ": the tensor ", shown(name));
    const int rows = std::reduce(shape.begin(), shape.end() - 1, 1, std::multiplies());
    const auto data = part.data().subspan(std::min<uint64_t>(offset, part.data().size()));
    auto [matrix, bytes] = view_rows(type, data, rows, shape.back(), description);
    if (shape.size() == 1) {
      const TensorView floats = matrix.floats() ? matrix.floats() : view_of(matrix, 1, shape[0]);
      matrix = TensorView{floats.dtype, floats.data, shape[0], 1, 1};
    }
    if (offset < end || !tensors_.try_emplace(std::string(name), shape, matrix).second) {
      fail<ModelError>(description, " shares its name or its bytes with another", kDownloadAgain);
    }
    end = offset + bytes;
  }
}

bool Tensors::any_quantized() const {
  return std::ranges::any_of(
      tensors_, [](const auto& named) { return named.second.matrix.format().quantized(); });
}

const Tensor& Tensors::at(const std::string& name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    fail<ModelError>(file().name(), " lacks the tensor ", shown(name), ", which its keys call for",
                     kConvertAgain);
  }
  return found->second;
}

Tensor Tensors::take(const std::string& name) {
  Tensor tensor = at(name);
  tensors_.erase(name);
  return tensor;
}

std::vector<float> Tensors::take_factors(const std::string& name) {
  if (at(name).shape.size() > 1 || at(name).shape[0] > kMaxHeadSize) {
    reject(name, "a factor for each pair of a head");
  }
  std::vector<float> factors(at(name).shape[0]);
  take(name).matrix.read_floats(factors.data());
  if (!std::ranges::all_of(factors, [](float each) { return std::isnormal(each) && each > 0; })) {
    fail<ModelError>(file().name(), " is damaged, since ", shown(name),
                     " has a factor that is not finite and above 0", kDownloadAgain);
  }
  return factors;
}

void Tensors::drop(const std::string& prefix) {
  auto next = tensors_.lower_bound(prefix);
  while (next != tensors_.end() && next->first.starts_with(prefix)) next = tensors_.erase(next);
}

void Tensors::reject(const std::string& name, std::string_view need) const {
  fail<ModelError>(file().name(), ": the tensor ", shown(name), " has the shape [",
                   join(at(name).shape, ", "), "], but the file's keys call for ", need,
                   kConvertAgain);
}

bool Tensors::has_module(const std::string& name) const {
  const std::string prefix = names_.locate(name).tensor + '.';
  const auto next = tensors_.lower_bound(prefix);
  return next != tensors_.end() && next->first.starts_with(prefix);
}

Matrix Tensors::find(const std::string& name, int64_t rows, int64_t columns) const {
  const auto [stored_name, expert] = names_.locate(name);
  const Tensor& tensor = at(stored_name);
  const std::span shape = std::span(tensor.shape).subspan(expert ? 1 : 0);
  const std::vector wanted = {rows, columns};
  const bool is_there =
      expert ? !shape.empty() && *expert < tensor.shape[0]
             : int64_t{tensor.matrix.rows()} * tensor.matrix.columns() == rows * columns;
  if (!is_there || without_ones(shape) != without_ones(std::span(wanted))) {
    reject(stored_name, concat('[', expert ? "experts, " : "", rows, ", ", columns, ']'));
  }
  tensor.was_read = true;
  if (!expert) return tensor.matrix;
  const auto count = static_cast<int>(rows * columns / tensor.matrix.columns());
  return tensor.matrix.slice_rows(*expert * tensor.expert_stride, count);
}

TensorView Tensors::view_of(const Matrix& matrix, int64_t rows, int64_t columns) const {
  if (const TensorView& stored = matrix.floats()) {
    return {stored.dtype, stored.data, rows, columns, columns};
  }
  std::vector<float>& values = computed_.emplace_back(rows * columns);
  matrix.read_floats(values.data());
  return TensorView::of_floats(values.data(), rows, columns);
}

// Floats too, since they may be reordered, and GPT-2's are not stored as transformers stores them.
Matrix Tensors::codes(const std::string& module, int outputs, int inputs) const {
  const Matrix found = find(module + ".weight", outputs, inputs);
  return found.rows() == outputs ? found : view_of(found, outputs, inputs);
}

Matrix Tensors::embedding(const std::string& module, int rows, int columns) {
  return codes(module, rows, columns);
}

TensorView Tensors::matrix(const std::string& name, int64_t rows, int64_t columns) {
  return view_of(find(name, rows, columns), rows, columns);
}

void Tensors::refuse_unread() const {
  for (const auto& [name, tensor] : tensors_) {
    if (tensor.was_read) continue;
    fail<ModelError>(file().name(), " has the tensor ", shown(name), ", which is not supported in ",
                     "its architecture; use a model without it");
  }
}

void Tensors::shed() const {
  for (const File& part : files_) part.mapping().shed();
}

void Tensors::check_unchanged() const {
  for (const File& part : files_) part.mapping().check_unchanged();
}

}  // namespace warpfuse::gguf
