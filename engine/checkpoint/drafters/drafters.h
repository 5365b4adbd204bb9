// Opening what drafts for a model, and checking that it fits.
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include "checkpoint/checkpoint.h"
#include "checkpoint/families/family.h"
#include "text/tokenizer.h"

namespace warpfuse {

// Whether a config.json is that of a drafter which is no model by itself, of any kind.
bool is_drafter(const Json& config);

// Throws ModelError unless it is DFlash's or DSpark's, in a variant that runs.
void check_drafter(const Json& config);

// Each of these sets model.drafter, or throws ModelError. `tokenizer` is the model's, or null.
void open_drafter(const std::filesystem::path& path, const Tokenizer* tokenizer, Checkpoint& model);
// From "dspark", or the shape of a smaller model.
void add_random_drafter(std::string_view shape, Checkpoint& model);

// Sets model.read_mtp_head if the family has one. The model's spec must hold `tensors`.
void offer_mtp_head(const Family& family, const Json& config, TensorSource& tensors,
                    Checkpoint& model);

DrafterSpec as_draft_model(ModelSpec smaller, std::string_view name, const ModelSpec& model);
DrafterSpec read_dflash(const Json& config, std::shared_ptr<TensorSource> tensors,
                        const ModelSpec& model);

}  // namespace warpfuse
