// Copies some slots of each head of a store, and gives zeros for the slot -1. A slot has `bytes`.

#include <cstring>

static void kernel(
    const uint8_t* store, uint8_t* out, const int64_t* places, int64_t count, int64_t heads, int64_t slots, int64_t bytes) {
  for (int64_t head = 0; head < heads; head++)
    for (int64_t at = 0; at < count; at++, out += bytes)
      if (places[at] < 0) std::memset(out, 0, bytes);
      else std::memcpy(out, store + (head * slots + places[at]) * bytes, bytes);
}
