// The random models that every back end must run, by name.
#pragma once

#include <string>
#include <vector>

#include "model/recipe.h"
#include "support/random_model.h"

namespace warpfuse::test {

inline constexpr int kMaxContext = 1200;

std::vector<std::string> model_names();
std::vector<std::string> quantized_model_names();
std::vector<std::string> quantized_prompt_model_names();
std::vector<std::string> mixture_names();
std::vector<std::string> quantized_mixture_names();

// Whether a model is there only for the sizes and formats that a GPU has kernels of their own for.
bool is_only_for_gpus(const std::string& model);

// Of a model of any kind: what is stored, and what is asked for at load.
Recipe recipe_of(const std::string& model);
WeightRecipe weights_of(const std::string& model);

}  // namespace warpfuse::test
