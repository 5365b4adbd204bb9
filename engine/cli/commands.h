// The commands of the native executable. Each throws to fail.
#pragma once

#include "cli/arguments.h"

namespace warpfuse::cli {

void run_generate(const Arguments& arguments);
void run_tokenize(const Arguments& arguments);
void run_perplexity(const Arguments& arguments);
void run_bench(const Arguments& arguments);
void run_info(const Arguments& arguments);

}  // namespace warpfuse::cli
