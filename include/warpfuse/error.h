// What warpfuse throws. A bad argument is a std::invalid_argument; the rest derive from Error.
#pragma once

#include <stdexcept>

namespace warpfuse {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A checkpoint is missing, damaged or unsupported, or it overflows the chosen precision.
class ModelError : public Error {
 public:
  using Error::Error;
};

// A device is absent, unusable or out of memory.
class DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace warpfuse
