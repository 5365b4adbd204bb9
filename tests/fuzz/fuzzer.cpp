// libFuzzer's entry points. It leaves flags with two dashes to them:
//   --target=NAME     which of kTargets to run
//   --seeds=FOLDER    writes that target's seeds there first
//   --cpu-seconds=N   stops after this much processor time, however busy the machine is
#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <span>

#include "core/join.h"
#include "mutator.h"
#include "targets.h"

namespace warpfuse::fuzz {
namespace {

const Target* chosen_target = nullptr;
std::clock_t cpu_deadline = 0;  // none if zero
int64_t accepted_inputs = 0;

std::string flag_value(std::span<char*> arguments, std::string_view flag) {
  for (const std::string_view argument : arguments) {
    if (argument.starts_with(flag)) return std::string(argument.substr(flag.size()));
  }
  return "";
}

void choose_target(const std::string& name) {
  const auto found = std::ranges::find(kTargets, name, &Target::name);
  if (found == kTargets.end()) {
    std::cerr << "--target is \"" << name << "\", but must be one of "
              << join(kTargets, ", ", &Target::name) << '\n';
    std::exit(2);
  }
  chosen_target = *found;
}

void write_seeds(const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder);
  int count = 0;
  for (const std::string& seed : chosen_target->seeds()) {
    std::ofstream(folder / concat("seed-", count++), std::ios::binary) << seed;
  }
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* count, char*** values) {
  const std::span arguments(*values, *count);
  choose_target(flag_value(arguments, "--target="));
  if (const std::string folder = flag_value(arguments, "--seeds="); !folder.empty()) {
    write_seeds(folder);
  }
  cpu_deadline = std::atol(flag_value(arguments, "--cpu-seconds=").c_str()) * CLOCKS_PER_SEC;
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  accepted_inputs += chosen_target->run({reinterpret_cast<const char*>(data), size}) ? 1 : 0;
  if (cpu_deadline != 0 && std::clock() >= cpu_deadline) {
    std::cerr << "stat::cpu_seconds: " << std::clock() / CLOCKS_PER_SEC << '\n'
              << "stat::accepted_inputs: " << accepted_inputs << '\n';
    cpu_deadline = 0;
    std::raise(SIGUSR1);  // libFuzzer's cue to print its own figures and exit
  }
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  static Mutator mutator(chosen_target->seeds());
  const std::string changed = mutator.mutate({reinterpret_cast<const char*>(data), size}, seed);
  return changed.copy(reinterpret_cast<char*>(data), max_size);
}

}  // namespace warpfuse::fuzz
