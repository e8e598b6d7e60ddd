// Writes one token of each row into a store. Both tensors are taken as bytes; a slot of -1 is a row of padding.

#include <cstring>

extern "C" void kernel(
    uint8_t* store, const uint8_t* chunk, const int64_t* slots, int64_t batch, int64_t heads, int64_t capacity,
    int64_t bytes) {
  for (int64_t row = 0; row < batch; row++)
    for (int64_t head = 0; head < heads && slots[row] >= 0; head++)
      std::memcpy(store + ((row * heads + head) * capacity + slots[row]) * bytes, chunk + (head * batch + row) * bytes, bytes);
}
