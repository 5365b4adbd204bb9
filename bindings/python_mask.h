// A Python function as a TokenMask, which the engine's own thread calls.
#pragma once

#include <pybind11/pybind11.h>
#include <warpfuse/engine.h>

namespace warpfuse {

// `next` takes the latest token, or None at first, and gives the mask's words as bytes. It must
// hold no reference to the engine.
TokenMask python_mask(pybind11::function next);

// Makes Python, as it exits, wait for the calls under way and refuse later ones.
void guard_masks_at_exit();

}  // namespace warpfuse
