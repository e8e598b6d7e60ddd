// Writes packed tokens into the slots that the host chose, and skips those with slot -1. Sizes and strides are in bytes.

#include <cstring>

static void kernel(
    uint8_t* store, const uint8_t* chunk, const int64_t* places, int64_t tokens, int64_t heads, int64_t slots,
    int64_t bytes, int64_t head_stride, int64_t token_stride) {
  for (int64_t token = 0; token < tokens; token++)
    for (int64_t head = 0; head < heads && places[token] >= 0; head++)
      std::memcpy(store + (head * slots + places[token]) * bytes, chunk + head * head_stride + token * token_stride, bytes);
}
