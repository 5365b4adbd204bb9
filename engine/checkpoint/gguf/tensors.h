// The tensors of a GGUF file or of its parts, as a family asks for them.
#pragma once

#include <filesystem>
#include <list>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/gguf/file.h"
#include "checkpoint/gguf/names.h"
#include "checkpoint/tensor_source.h"

namespace warpfuse::gguf {

struct Tensor {
  std::vector<int> shape;  // outermost first
  // Its rows are those of all experts, if it has any. A vector is a column, so that the outputs of
  // a weight and of a bias are both rows.
  Matrix matrix;
  int expert_stride = 0;  // in rows
  mutable bool was_read = false;

  Tensor() = default;
  Tensor(std::vector<int> sizes, Matrix rows);

  int outputs() const { return shape.size() > 2 ? shape[1] : shape[0]; }  // of one expert
  Tensor slice_outputs(int first, int count) const;
};

// TensorSource's functions take transformers' names. The others take the file's, and are how an
// architecture undoes what the converter did. Every error is a ModelError.
class Tensors final : public TensorSource {
 public:
  explicit Tensors(const std::filesystem::path& first_part);

  const File& file() const { return files_.front(); }  // the part that has the keys
  Names& names() { return names_; }

  size_t count() const { return tensors_.size(); }
  bool any_quantized() const;
  bool has(const std::string& name) const { return tensors_.contains(name); }
  const Tensor& at(const std::string& name) const;
  Tensor take(const std::string& name);
  // Of RoPE: a short vector of finite numbers above 0.
  std::vector<float> take_factors(const std::string& name);
  void put(const std::string& name, Tensor tensor) { tensors_[name] = std::move(tensor); }
  void drop(const std::string& prefix);
  // Refuses its shape, which should have been as `need` says.
  [[noreturn]] void reject(const std::string& name, std::string_view need) const;

  bool has_module(const std::string& name) const override;
  Matrix codes(const std::string& module, int outputs, int inputs) const override;
  Matrix embedding(const std::string& module, int rows, int columns) override;
  TensorView matrix(const std::string& name, int64_t rows, int64_t columns) override;
  TensorView bias(const std::string& name, int64_t size) override { return matrix(name, 1, size); }
  TensorView gain(const std::string& name, int64_t size) override { return matrix(name, 1, size); }

  // Once a family has read the model: a tensor that is left over would have changed the result.
  void refuse_unread() const;

  // As each MappedFile does.
  void shed() const;
  void check_unchanged() const;

 private:
  void add_part(const std::filesystem::path& path, int index);
  // As one row or as one column, if either size is 1.
  Matrix find(const std::string& name, int64_t rows, int64_t columns) const;
  TensorView view_of(const Matrix& matrix, int64_t rows, int64_t columns) const;

  std::list<File> files_;
  Names names_;
  std::map<std::string, Tensor> tensors_;
  mutable std::list<std::vector<float>> computed_;  // what views show, where no file does
};

}  // namespace warpfuse::gguf
