// Lets Python, and replay.cpp, call any kernel in one way: with a word for each argument. kernels.py makes the words.

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

namespace {

template <typename T>
T from_word(int64_t word) {
  if constexpr (std::is_floating_point_v<T>) {
    double number;
    std::memcpy(&number, &word, sizeof number);
    return number;
  } else {
    return (T)word;
  }
}

template <typename... Parameters, size_t... I>
void call_with(void (*function)(Parameters...), const int64_t* words, std::index_sequence<I...>) {
  function(from_word<Parameters>(words[I])...);
}

// Gives the message of an error, or null.
template <typename... Parameters>
const char* call(void (*function)(Parameters...), const int64_t* words, int64_t count) {
  static thread_local std::string message;
  if (count != sizeof...(Parameters)) return "a kernel was given the wrong number of arguments";
  try {
    call_with(function, words, std::index_sequence_for<Parameters...>());
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

}  // namespace

#define EXPORT(name, function) \
  extern "C" const char* name(const int64_t* words, int64_t count) { return call(function, words, count); }
