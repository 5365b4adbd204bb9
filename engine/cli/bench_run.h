// The requests of one run of `bench`, and the room that they need.
#pragma once

#include <warpfuse/engine.h>

#include <cstdint>

#include "runtime/deployment.h"

namespace warpfuse::cli {

// Prompts are prefilled in turn, so the last request is the one to time. Its first token ends all
// prefill, and the others are given enough tokens to outlast it, so each of its steps decodes the
// whole batch and nothing else.
struct BenchRun {
  int batch = 1;
  int prompt_tokens = 1;
  int steps = 1;
  SamplingParams sampling;

  // With a batch and a pool so large that no request waits.
  EngineOptions make_room(EngineOptions options) const;

  // Lets prompts fill whole steps. Refuses a context so short that a request would end early.
  void prepare(Deployment& deployment) const;

  // Runs all requests to their end, on an engine loaded with `config`, and gives the last.
  Completion run(Engine& engine, const BackendConfig& config, uint64_t seed) const;

 private:
  int prompt_rows(const BackendConfig& config) const;
  int64_t head_start(int rows) const;
  int64_t context_needed(int rows) const;
};

}  // namespace warpfuse::cli
