// A Python function as a TokenMask, which the engine's own threads call.
#pragma once

#include <pybind11/pybind11.h>
#include <warpfuse/engine.h>

namespace warpfuse {

// `start` is called once for each request, and gives a function that takes the latest token, or
// None at first, and gives the mask's words as bytes. Neither may hold a reference to the engine.
TokenMask python_mask(pybind11::function start);

// Makes Python, as it exits, wait for the calls under way and refuse later ones.
void guard_masks_at_exit();

}  // namespace warpfuse
