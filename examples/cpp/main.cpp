// Prints a prompt's continuation as it is generated.
#include <warpfuse/engine.h>

#include <iostream>
#include <stdexcept>

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "Usage: generate MODEL_FOLDER PROMPT\n";
    return 2;
  }
  try {
    warpfuse::Engine engine(argv[1], {.precision = "int8"});
    warpfuse::Stream stream = engine.stream(argv[2], {.max_tokens = 40, .temperature = 0.8F});
    while (const auto event = stream.next()) std::cout << event->text << std::flush;

    const size_t tokens = stream.completion().token_ids.size();
    std::cout << '\n' << tokens << " tokens on " << engine.info().device << '\n';
  } catch (const warpfuse::Error& error) {
    std::cerr << "generate: " << error.what() << '\n';
    return 1;
  } catch (const std::invalid_argument& error) {  // such as a prompt that is too long
    std::cerr << error.what() << '\n';
    return 2;
  }
}
