// The caller's side of a request.
#pragma once

#include <warpfuse/engine.h>

#include <memory>
#include <optional>
#include <utility>

#include "runtime/fork_guard.h"
#include "runtime/output_text.h"
#include "runtime/request.h"

namespace warpfuse {

struct Stream::State {
  explicit State(std::shared_ptr<Request> started) : request(std::move(started)) {}

  std::shared_ptr<Request> request;
  ForkGuard guard;

  // How far next() has come.
  std::optional<OutputText> text;
  size_t delivered = 0;
  bool finished = false;
};

}  // namespace warpfuse
