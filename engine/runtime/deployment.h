// From EngineOptions to a device, types and sizes that fit.
#pragma once

#include <warpfuse/engine.h>

#include <filesystem>
#include <memory>

#include "checkpoint/checkpoint.h"
#include "model/backend.h"
#include "runtime/prompt_pace.h"
#include "text/tokenizer.h"

namespace warpfuse {

// Everything that is settled before the weights are loaded.
struct Deployment {
  Checkpoint checkpoint;
  std::shared_ptr<const Tokenizer> tokenizer;  // null for a model without one
  std::unique_ptr<Device> device;
  Plan plan;
  BackendConfig config;
  EngineInfo info;
  int threads = 0;  // as ThreadPool takes them
  bool prefix_cache = false;
  std::optional<int> speculate;
  PromptPace pace;
};

Deployment deploy(const std::filesystem::path& model, const EngineOptions& options);
Deployment deploy(const RandomShape& shape, const EngineOptions& options);
// Ignores options.device and options.draft_model.
Deployment deploy(Checkpoint checkpoint, std::shared_ptr<const Tokenizer> tokenizer,
                  std::unique_ptr<Device> device, const EngineOptions& options);

// Reads the weights.
std::unique_ptr<Backend> load(const Deployment& deployment);

}  // namespace warpfuse
