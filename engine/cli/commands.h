// The commands that warpfuse-cli and the `warpfuse` command share. Each throws to fail.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cli/arguments.h"

namespace warpfuse::cli {

struct Command {
  std::string_view name;
  std::string_view operands;
  std::string_view summary;
  unsigned flags;  // of FlagGroup
  void (*run)(const Arguments&);

  // `words` start with the command's name.
  Arguments parse(std::vector<std::string> words) const;
  std::string help(std::string_view program, unsigned hidden_flags = 0) const;
};

std::span<const Command> commands();

void run_generate(const Arguments& arguments);
void run_tokenize(const Arguments& arguments);
void run_perplexity(const Arguments& arguments);
void run_bench(const Arguments& arguments);
void run_info(const Arguments& arguments);
void run_check(const Arguments& arguments);

}  // namespace warpfuse::cli
