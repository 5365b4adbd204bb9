// Building and throwing error messages.
#pragma once

#include <warpfuse/error.h>

#include <initializer_list>
#include <ostream>
#include <string>

namespace warpfuse {

// Refers to anything that a stream prints. With its type erased, all messages share one function,
// where each would otherwise compile a stream of its own.
class Printable {
 public:
  using Manipulator = std::ios_base&(std::ios_base&);  // such as std::fixed

  template <class Value>
  explicit Printable(const Value& value) : value_(&value), print_(print_as<Value>) {}
  template <size_t kSize>
  explicit Printable(const char (&text)[kSize]) : value_(text), print_(print_text) {}
  explicit Printable(Manipulator& change)
      : value_(reinterpret_cast<const void*>(&change)), print_(manipulate) {}

  static std::string concat(std::initializer_list<Printable> parts);

 private:
  template <class Value>
  static void print_as(std::ostream& stream, const void* value) {
    stream << *static_cast<const Value*>(value);
  }
  static void print_text(std::ostream& stream, const void* text);
  static void manipulate(std::ostream& stream, const void* change) {
    stream << reinterpret_cast<Manipulator*>(const_cast<void*>(change));
  }

  const void* value_;
  void (*print_)(std::ostream&, const void*);
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  return Printable::concat({Printable(parts)...});
}

// A message names the file or argument, the cause and the cure.
template <class Exception, class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Exception(concat(parts...));
}

}  // namespace warpfuse
