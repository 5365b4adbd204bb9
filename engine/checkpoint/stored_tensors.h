// The tensors in a model's one weight file, or in its shards.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"
#include "checkpoint/tensor_source.h"

namespace warpfuse {

class StoredTensors : public TensorSource {
 public:
  // Takes what find_weights gives.
  explicit StoredTensors(std::filesystem::path weights);

  bool has_module(const std::string& name) const override;
  TensorView matrix(const std::string& name, int64_t rows, int64_t columns) override;
  TensorView bias(const std::string& name, int64_t size) override { return view(name, {size}); }
  TensorView gain(const std::string& name, int64_t size) override { return view(name, {size}); }
  TensorView taps(const std::string& name, int64_t channels, int64_t taps) override {
    return view(name, {channels, 1, taps});
  }
  TensorView optional_floats(const std::string& name) const override;
  std::vector<int64_t> optional_integers(const std::string& name) const override;
  std::vector<Matrix> matrices(const MatrixStack& stack) override;

  const std::filesystem::path& path() const { return weights_; }
  // As each MappedFile does.
  void shed() const;
  void check_unchanged() const;
  // Null for a tensor that is missing.
  const SafetensorsFile::Entry* find(const std::string& name) const;
  // Throws ModelError for a tensor that is missing.
  const SafetensorsFile& file_of(const std::string& name) const;
  // The tensor that a view points into, and its name.
  const std::pair<const std::string, SafetensorsFile::Entry>& entry_at(const std::byte* data) const;

 protected:
  virtual TensorView view(const std::string& name, const std::vector<int64_t>& shape);

 private:
  // Found once, since a model with experts asks for millions of tensors.
  struct Place {
    std::string path;  // relative to the folder
    mutable const SafetensorsFile* file = nullptr;
    mutable const SafetensorsFile::Entry* entry = nullptr;
  };

  void read_index();
  const SafetensorsFile& open(const std::filesystem::path& path) const;
  const Place* locate(const std::string& name) const;  // null for a tensor that is missing

  std::filesystem::path weights_;
  // A shard is opened for the first of its tensors, so those of a vision model may be absent.
  mutable std::map<std::filesystem::path, SafetensorsFile> files_;
  std::map<std::string, Place> places_;  // by tensor
};

}  // namespace warpfuse
