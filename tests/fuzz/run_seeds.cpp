// Keeps the targets working in a build without the fuzzer. Each must accept all of its seeds, and
// refuse an empty input.
#include <iostream>

#include "targets.h"

int main() {
  int failures = 0;
  for (const warpfuse::fuzz::Target* target : warpfuse::fuzz::kTargets) {
    for (const std::string& seed : target->seeds()) {
      if (target->run(seed)) continue;
      std::cerr << target->name << " refuses its seed " << seed << '\n';
      ++failures;
    }
    if (target->run("")) {
      std::cerr << target->name << " accepts an empty input\n";
      ++failures;
    }
  }
  return failures == 0 ? 0 : 1;
}
