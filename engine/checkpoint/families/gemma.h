// What Gemma 3 and Gemma 4 share: Llama with a norm after each branch too, norms on the query and
// key heads, a scaled embedding, a cap on the logits, and a window on most layers.
#pragma once

#include <string_view>

#include "checkpoint/families/llama.h"

namespace warpfuse {

class GemmaReader : public LlamaReader {
 public:
  GemmaReader(const ModelConfig& file, const Module& root, std::string_view defaults,
              bool zero_centered_gains);

  ModelSpec read_gemma_ends() const;
  // Gives the last of `spec`'s layers the window and the RoPE of a full layer, or of a windowed
  // one.
  void set_layer_type(ModelSpec& spec, bool full) const;
};

Mixture read_gemma4_mixture(const GemmaReader& reader, const Module& layer);

}  // namespace warpfuse
