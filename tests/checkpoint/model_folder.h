// Temporary folders with a tiny model in them, for tests to bend and break.
#pragma once

#include <gmock/gmock.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.h"

namespace warpfuse {

// Element i holds the value i, unless the bytes are given.
struct TestTensor {
  std::vector<int64_t> shape;
  std::string dtype = "F32";
  std::string bytes = {};
};

using TestTensors = std::map<std::string, TestTensor>;

// The bytes of a .safetensors file.
std::string pack_file(std::string_view header, std::string_view data);
std::string pack_tensors(const TestTensors& tensors);

// Two layers of width 8 with four heads of size 4, two KV heads and a vocabulary of 11. They
// include every optional tensor of every family in Llama's style.
TestTensors llama_tensors();

// The message of the warpfuse::Error that `action` throws.
std::string error_of(const std::function<void()>& action);

// Starts with a config.json and a model.safetensors that hold `llama_tensors`.
class ModelFolderTest : public testing::Test {
 protected:
  ModelFolderTest();
  ~ModelFolderTest() override;

  std::filesystem::path write(std::string_view name, std::string_view bytes) const;
  void remove(std::string_view name) const { std::filesystem::remove(folder_ / name); }

  // `settings` are JSON members, which add to the tiny Llama's or replace them.
  void configure(std::string_view settings) const;
  Checkpoint open_with(std::string_view settings) const;
  std::string open_error() const;

  std::filesystem::path folder_;
};

}  // namespace warpfuse
