#pragma once

#include <gmock/gmock.h>

#include <functional>
#include <initializer_list>
#include <stdexcept>
#include <string>

namespace warpfuse {

// Expects `call` to throw an Exception whose message has every one of `phrases`.
template <class Exception = std::invalid_argument>
void expect_error(const std::function<void()>& call, std::initializer_list<const char*> phrases) {
  try {
    call();
    ADD_FAILURE() << "nothing was thrown about " << *phrases.begin();
  } catch (const Exception& error) {
    for (const char* phrase : phrases) EXPECT_THAT(error.what(), testing::HasSubstr(phrase));
  }
}

}  // namespace warpfuse
