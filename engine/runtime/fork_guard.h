// Noticing that an object has been copied into a forked process.
#pragma once

#include <unistd.h>

#include "core/error.h"

namespace warpfuse {

// A forked child has the parent's locks but none of its threads, and no use of its GPU context.
// There an object must not wait or even be destroyed: its owner refuses calls, and leaks it.
class ForkGuard {
 public:
  bool forked() const { return getpid() != creator_; }

  void check() const {
    if (!forked()) return;
    fail<Error>("an engine cannot be used in a process that was forked after it was created; ",
                "create the engine in the child, and start children with \"spawn\", not \"fork\"");
  }

 private:
  pid_t creator_ = getpid();
};

}  // namespace warpfuse
