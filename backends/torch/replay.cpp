// Calls kernels one after another. Each call in `words` is its function, the number of its arguments, and those.
// Pointers and integers travel alike on every 64-bit platform, so all arguments are passed as integers.

#include <array>
#include <utility>

namespace {

template <size_t>
using Word = int64_t;

template <size_t... I>
void call(const int64_t* words, std::index_sequence<I...>) {
  reinterpret_cast<void (*)(Word<I>...)>(words[0])(words[2 + I]...);
}

template <size_t... N>
constexpr auto callers(std::index_sequence<N...>) {
  using Caller = void (*)(const int64_t*);
  return std::array<Caller, sizeof...(N)>{[](const int64_t* words) { call(words, std::make_index_sequence<N>()); }...};
}

}  // namespace

// A kernel may throw, and this function is called without Python's bindings, which would catch that.
extern "C" void kernel(const int64_t* words, int64_t count, int64_t* failures) {
  static constexpr auto BY_COUNT = callers(std::make_index_sequence<MOST_ARGUMENTS + 1>());
  try {
    for (const int64_t* end = words + count; words < end; words += 2 + words[1]) BY_COUNT[words[1]](words);
  } catch (...) {
    ++*failures;
  }
}
