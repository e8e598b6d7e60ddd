// How decode.cpp and prefill.cpp read the slots of a store as floats, whatever the store holds. `ir/codecs.py` has the formats.

namespace {

// Some bits of each of LANES bytes.
template <int SHIFT, int MASK>
inline Vec codes_of(const uint8_t* bytes) {
#if defined(HAS_WORDS)
  return as_floats(SHIFT ? words_of(bytes) >> SHIFT : words_of(bytes) & MASK);
#else
  float codes[LANES];
  for (int64_t i = 0; i < LANES; i++) codes[i] = bytes[i] >> SHIFT & MASK;
  return Vec::loadu(codes);
#endif
}

template <int64_t COUNT, int SHIFT, int MASK>
inline void unpack(const uint8_t* bytes, float scale, float offset, float* out) {
  constexpr int64_t WHOLE = COUNT / LANES * LANES;
#pragma GCC unroll 8
  for (int64_t i = 0; i < WHOLE; i += LANES)
    at::vec::fmadd(codes_of<SHIFT, MASK>(bytes + i), Vec(scale), Vec(offset)).store(out + i);
  for (int64_t i = WHOLE; i < COUNT; i++) out[i] = (bytes[i] >> SHIFT & MASK) * scale + offset;
}

// The keys or the values of a store. They are codes of CODE_BITS, unless that is 0. A pooled one takes PIECES slots.
template <int64_t SIZE, typename T, int64_t CODE_BITS>
struct Side {
  static constexpr int64_t STRIDE = CODE_BITS ? SIZE * CODE_BITS / 8 : SIZE / PIECES;
  static constexpr bool IS_READY = std::is_same_v<T, float> && SIZE == padded(SIZE);
  static constexpr bool HAS_WHOLE_VECTORS = (CODE_BITS ? STRIDE : SIZE) % LANES == 0, HAS_CODES = CODE_BITS > 0;
  const T* data;
  const Scale* ranges;  // Under FP8, a scale alone.

  // One vector of a slot, with codes as they are. It needs HAS_WHOLE_VECTORS.
  Vec unscaled(int64_t at, int64_t channel) const {
    const T* own = data + at * STRIDE;
    if constexpr (CODE_BITS == 4) return channel < STRIDE ? codes_of<0, 15>(own + channel) : codes_of<4, 15>(own + channel - STRIDE);
    else return widened(own + channel);
  }

  // One slot as padded(SIZE) floats.
  void copy(int64_t at, float* buffer) const {
    const T* own = data + at * STRIDE;
    if constexpr (CODE_BITS > 0) {
      const float scale = ranges[2 * at], offset = ranges[2 * at + 1];
      unpack<STRIDE, 0, (1 << CODE_BITS) - 1>(own, scale, offset, buffer);
      if constexpr (CODE_BITS == 4) unpack<STRIDE, 4, 15>(own, scale, offset, buffer + STRIDE);
    } else {
      widen(own, SIZE, buffer);
    }
    std::fill(buffer + SIZE, buffer + padded(SIZE), 0.0f);
  }

  // The same, copied to `buffer` only if it is not that already.
  const float* floats(int64_t at, float* buffer) const {
    if constexpr (IS_READY) return data + at * STRIDE;
    copy(at, buffer);
    return buffer;
  }

  void prefetch(int64_t at) const {
    for (int64_t byte = 0; byte < STRIDE * int64_t(sizeof(T)); byte += 64)
      __builtin_prefetch((const char*)(data + at * STRIDE) + byte);
    if (CODE_BITS && at % 16 == 0) __builtin_prefetch(ranges + 2 * at);
  }
};

template <typename KeyType, typename ValueType, int64_t CODE_BITS>
struct Store {
  Side<VALUES_IN_KEYS ? KEY_SIZE - VALUE_SIZE : KEY_SIZE, KeyType, CODE_BITS> keys;
  Side<VALUE_SIZE, ValueType, CODE_BITS> values;
  const int64_t* pages;
  int64_t most_pages, slots, capacity, sinks;

  // A key that begins with its value. `buffer` has a vector to spare.
  const float* latent(int64_t at, float* buffer) const {
    if constexpr (!VALUES_IN_KEYS) return keys.floats(at, buffer);
    values.copy(at, buffer);
    keys.copy(at, buffer + VALUE_SIZE);
    if constexpr (std::is_same_v<KeyType, c10::Float8_e4m3fn>) {
      const float of_value = values.ranges[at], of_rest = keys.ranges[at];
      for (int64_t i = 0; i < VALUE_SIZE; i++) buffer[i] *= of_value;
      for (int64_t i = VALUE_SIZE; i < KEY_SIZE; i++) buffer[i] *= of_rest;
    }
    std::fill(buffer + KEY_SIZE, buffer + padded(KEY_SIZE), 0.0f);
    return buffer;
  }
};

}  // namespace
