// Exits with 0 if the installed library generates, and its errors can be caught by type.
#include <warpfuse/engine.h>

#include <iostream>

int main() {
  warpfuse::Engine engine(warpfuse::RandomShape{"gpt2"}, {.device = "cpu", .max_context = 64});
  const warpfuse::Completion completion =
      engine.complete(warpfuse::TokenIds{1, 2, 3}, {.max_tokens = 4, .ignore_eos = true});
  std::cout << "warpfuse " << warpfuse::version() << " stopped for "
            << name_of(completion.finish_reason) << '\n';
  if (completion.token_ids.size() != 4) return 1;

  try {
    const warpfuse::Engine missing("no such folder");
  } catch (const warpfuse::ModelError& error) {
    std::cout << error.what() << '\n';
    return 0;
  }
  return 1;
}
