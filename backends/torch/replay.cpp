// Calls kernels one after another. Each call in `words` is its function, the number of its arguments, and those.

static void kernel(const int64_t* words, int64_t count) {
  for (const int64_t* end = words + count; words < end; words += 2 + words[1])
    if (const char* error = reinterpret_cast<const char* (*)(const int64_t*, int64_t)>(words[0])(words + 2, words[1]))
      throw std::runtime_error(error);
}
