// Llama's decoder, for the families that describe themselves by how they differ from it.
#pragma once

#include <cstdint>
#include <string_view>

#include "checkpoint/families/family.h"
#include "checkpoint/rope.h"

namespace warpfuse {

class LlamaReader;

struct LlamaVariant {
  std::string_view defaults = "{}";  // those that differ from Llama's, as ModelConfig takes them
  bool query_key_value_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool query_key_norm = false;
  bool zero_centered_gains = false;                       // a norm's gain is 1 + its weight
  bool post_norms = false;                                // each branch also ends in a norm
  std::string_view fused_query_key_value, fused_gate_up;  // modules that stack these parts
  std::string_view activation_key = "hidden_act";
  RopeVariant rope;
  // Optional: gives a layer that has its norms what it has in place of Llama's MLP.
  void (*add_mixture)(LayerSpec& layer, const LlamaReader& reader, int index) = nullptr;
};

// For a family whose layers are all alike.
ModelSpec read_llama_variant(const ModelConfig& config, const Module& root,
                             const LlamaVariant& variant);

// The projections that an attention module stores beside its query's.
enum class KeysAndValues : uint8_t { kBoth, kKeysAsBoth, kNeither };

// The same in parts, for a family whose layers differ.
class LlamaReader {
 public:
  LlamaReader(const ModelConfig& file, const Module& root, const LlamaVariant& variant);

  // Everything but the layers and their RoPE.
  ModelSpec read_ends() const;
  // A layer's norms and its MLP, which is `widening` times as wide as the config says.
  LayerSpec read_layer(int index, int widening = 1) const;
  void add_mlp(LayerSpec& layer, const Module& mlp, int size) const;
  void add_attention(LayerSpec& layer, int index, HeadShape shape,
                     KeysAndValues stored = KeysAndValues::kBoth) const;
  Norm read_norm(const Module& norm, int size) const;

  const ModelConfig config;  // with the defaults
  const Module body;         // holds the embedding and the layers
  const int width;
  const int mlp_size;
  const HeadShape heads;
  const int layers;
  const float epsilon;

 private:
  Module root_;
  LlamaVariant variant_;
  Activation activation_;
};

// Gives a model its one RoPE, and the context that goes with it.
void set_rope(ModelSpec& spec, RopeReading reading);

// Applies the factors of Granite's config.
void scale_as_granite(ModelSpec& spec, const ModelConfig& config, const Module& root);

}  // namespace warpfuse
