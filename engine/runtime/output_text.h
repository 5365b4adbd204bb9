// The text of a task's generated tokens.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "runtime/task.h"
#include "text/detokenizer.h"
#include "text/stop_strings.h"

namespace warpfuse {

// A function of the tokens alone. So the generation loop keeps one only to watch for stop strings,
// and whoever reads a request makes its text again, on their own thread and in their own time.
class OutputText {
 public:
  // `task` must outlive this.
  explicit OutputText(const Task& task);

  // Gives the text that became safe to send, valid until the next call. Does not allocate.
  std::string_view push(int32_t token);

  // Gives what was held back, in the same way.
  std::string_view finish();

  bool met_stop_string() const { return met_stop_string_; }

 private:
  const Task& task_;
  std::optional<Detokenizer> detokenizer_;
  StopMatcher matcher_;
  std::string decoded_;
  std::string released_;
  int tokens_ = 0;
  bool met_stop_string_ = false;
};

}  // namespace warpfuse
