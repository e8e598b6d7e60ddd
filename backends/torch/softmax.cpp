// The running softmax of one token's heads, a tile of keys at a time, for decode.cpp and gather.cpp.
// Each KV head is read once for its whole group, in the store's own type.
// In front of this file, native.py puts the sizes, the types Value, KeyStore, ValueStore and Scale, functions.cpp,
// widening.cpp and stores.cpp.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <utility>

namespace {

constexpr int64_t TILE = 64, KEY = padded(KEY_SIZE), VALUE = padded(VALUE_SIZE);
constexpr float HIDDEN = -1e30f;

inline float sum(Vec x) { return at::vec::vec_reduce_all<float>([](Vec a, Vec b) { return a + b; }, x); }
inline float largest(Vec x) { return at::vec::vec_reduce_all<float>([](Vec a, Vec b) { return at::vec::maximum(a, b); }, x); }

// The running softmax of one query head over part of its keys.
struct Partial {
  float peak = HIDDEN, mass = 0, out[VALUE] = {};

  // Turns scores into weights, and returns what `out` must be multiplied by before their values are added.
  float weigh(float* scores, int64_t count) {
    std::fill(scores + count, scores + padded(count), -INFINITY);
    Vec top(peak), total(0.0f);
    for (int64_t j = 0; j < count; j += LANES) top = at::vec::maximum(top, Vec::loadu(scores + j));
    float new_peak = largest(top), decay = std::exp(peak - new_peak);
    for (int64_t j = 0; j < count; j += LANES) {
      Vec weights = exp_of_negative(Vec::loadu(scores + j) - Vec(new_peak));
      weights.store(scores + j);
      total += weights;
    }
    peak = new_peak;
    mass = mass * decay + sum(total);
    return decay;
  }
};

// So many heads share each load of a key or a value. Their sums fill most of the registers.
constexpr int64_t TOGETHER = GROUP % 3 == 0 ? 3 : std::gcd(GROUP, LANES == 8 ? 2 : 4);

// `key(j, channel)` gives a vector of key j. `scores` is written for whole quads of keys.
template <typename Keys>
void score(const float (*queries)[KEY], Keys key, int64_t count, float (*scores)[TILE]) {
  for (int64_t j = 0; j < count; j += QUAD) {
    key.before(j);
    for (int64_t first = 0; first < GROUP; first += TOGETHER) {
      Vec sums[TOGETHER][QUAD], own[TOGETHER];
#pragma GCC unroll 16
      for (int64_t i = 0; i < TOGETHER * QUAD; i++) sums[i / QUAD][i % QUAD] = Vec(0.0f);
#pragma GCC unroll 16
      for (int64_t channel = 0; channel < KEY; channel += LANES) {
#pragma GCC unroll 4
        for (int64_t g = 0; g < TOGETHER; g++) own[g] = in_register(Vec::loadu(queries[first + g] + channel));
#pragma GCC unroll 4
        for (int64_t i = 0; i < QUAD; i++) {
          const Vec part = in_register(key(j + i, channel));
#pragma GCC unroll 4
          for (int64_t g = 0; g < TOGETHER; g++) sums[g][i] = at::vec::fmadd(own[g], part, sums[g][i]);
        }
      }
#pragma GCC unroll 4
      for (int64_t g = 0; g < TOGETHER; g++) {
        using Quad = float __attribute__((vector_size(16)));
        Quad quads[LANES / QUAD];
        folded(sums[g][0], sums[g][1], sums[g][2], sums[g][3]).store(quads);
#pragma GCC unroll 4
        for (int64_t i = 1; i < LANES / QUAD; i++) quads[0] += quads[i];
        std::memcpy(scores[first + g] + j, quads, sizeof(Quad));
      }
    }
  }
}

// Each head's `out` becomes `out * decay + shift`, plus its weighted values.
template <typename Values>
void add(Partial* heads, float (*weights)[TILE], const float* decays, const float* shifts, Values value, int64_t count) {
  constexpr int64_t VECTORS = VALUE / LANES, AT_ONCE = std::gcd(VECTORS, TOGETHER == 1 ? 8 : 4), SUMS = TOGETHER * AT_ONCE;
  for (int64_t first = 0; first < GROUP; first += TOGETHER)
#pragma GCC unroll 4
    for (int64_t channel = 0; channel < VALUE; channel += AT_ONCE * LANES) {
      const auto out = [&](int64_t i) { return heads[first + i / AT_ONCE].out + channel + i % AT_ONCE * LANES; };
      Vec sums[SUMS], own[TOGETHER];
#pragma GCC unroll 16
      for (int64_t i = 0; i < SUMS; i++)
        sums[i] = at::vec::fmadd(Vec::loadu(out(i)), Vec(decays[first + i / AT_ONCE]), Vec(shifts[first + i / AT_ONCE]));
      for (int64_t j = 0; j < count; j++) {
#pragma GCC unroll 4
        for (int64_t g = 0; g < TOGETHER; g++) own[g] = Vec(weights[first + g][j]);
#pragma GCC unroll 8
        for (int64_t i = 0; i < AT_ONCE; i++) {
          const Vec part = in_register(value(j, channel + i * LANES));
#pragma GCC unroll 4
          for (int64_t g = 0; g < TOGETHER; g++) sums[g * AT_ONCE + i] = at::vec::fmadd(own[g], part, sums[g * AT_ONCE + i]);
        }
      }
#pragma GCC unroll 16
      for (int64_t i = 0; i < SUMS; i++) sums[i].store(out(i));
    }
}

// The keys or the values of a tile. A number that it gives stands for `number * scales[j] + offsets[j]`.
// Where few heads share them, they are widened in registers. Otherwise that is done once, into a buffer.
template <typename Side, int64_t SIZE, bool IS_SCALED>
struct Reader {
  static constexpr bool IS_DIRECT = !IS_LATENT && Side::HAS_WHOLE_VECTORS && (Side::IS_READY || GROUP <= 2 * TOGETHER);
  static constexpr bool HAS_RANGES = IS_DIRECT && Side::HAS_CODES, HAS_SCALES = HAS_RANGES || IS_SCALED;
  const Side& side;
  const int64_t* slots;
  const float* floats[TILE];
  float scales[TILE], offsets[TILE], buffer[IS_DIRECT ? 1 : TILE][SIZE];

  Reader(const Side& side, const int64_t* slots) : side(side), slots(slots) {}

  // `scale(slot)` gives that of an FP8 slot.
  template <typename Scales>
  void prepare(int64_t count, Scales scale) {
    for (int64_t j = 0; j < padded(count) && (HAS_SCALES || !IS_DIRECT); j++) {
      if constexpr (HAS_RANGES) scales[j] = side.ranges[2 * slots[j]], offsets[j] = side.ranges[2 * slots[j] + 1];
      if constexpr (IS_SCALED) scales[j] = scale(slots[j]);
      if constexpr (!IS_DIRECT && !IS_LATENT) floats[j] = side.floats(slots[j], buffer[j]);
    }
  }

  Vec operator()(int64_t j, int64_t channel) const {
    if constexpr (IS_DIRECT) return side.unscaled(slots[j], channel);
    else return Vec::loadu(floats[j] + channel);
  }
};

// A Reader, and something to do before each quad of its keys.
template <typename Read, typename Before>
struct Fetching {
  const Read& read;
  Before before;

  Vec operator()(int64_t j, int64_t channel) const { return read(j, channel); }
};

// One of the types that printer.py writes for each head of a group.
template <typename Keys>
using Group = std::array<Keys, size_t(GROUP)>;

template <typename Keys, size_t... G>
Group<Keys> for_group(Constants constants, int64_t first_head, int64_t token, std::index_sequence<G...>) {
  return {Keys{constants, first_head + int64_t(G), token}...};
}

// The queries of a group, and one store.
template <typename Source>
struct Attending {
  const Source& from;
  Partial* partials;
  float queries[GROUP][KEY], query_sums[GROUP], scores[GROUP][TILE] = {};
  int64_t slots[TILE];  // Of the next tile, filled up to a whole vector.
  Reader<decltype(Source::keys), VALUES_IN_KEYS ? KEY + LANES : KEY, KEYS_SCALED> keys{from.keys, slots};
  Reader<decltype(Source::values), IS_LATENT ? 1 : VALUE, VALUES_SCALED> values{from.values, slots};

  Attending(const Source& from, const Value* query, int64_t head_stride, Partial* partials) : from(from), partials(partials) {
    for (int64_t g = 0; g < GROUP; g++) {
      widen(query + g * head_stride, KEY_SIZE, queries[g]);
      std::fill(queries[g] + KEY_SIZE, queries[g] + KEY, 0.0f);
      Vec total(0.0f);
      for (int64_t i = 0; i < KEY; i += LANES) {
        const Vec scaled = Vec::loadu(queries[g] + i) * Vec(SCALE);
        scaled.store(queries[g] + i);
        total += scaled;
      }
      query_sums[g] = sum(total);
    }
  }

  // `ahead(j)` is a slot to fetch for the next tile. `change(g, scores, count)` applies a head's score function and mask.
  template <typename Ahead, typename KeyScale, typename ValueScale, typename Change>
  __attribute__((always_inline)) void add_tile(int64_t count, Ahead ahead, KeyScale key_scale, ValueScale value_scale, Change change) {
    keys.prepare(count, key_scale);
    if constexpr (IS_LATENT)
      for (int64_t j = 0; j < padded(count); j++) keys.floats[j] = from.latent(slots[j], keys.buffer[j]);
    const auto fetch = [&](int64_t first) {
      for (int64_t j = first; j < first + QUAD && !IS_LATENT; j++) {
        from.values.prefetch(slots[j]);
        from.keys.prefetch(ahead(j));
      }
    };
    score(queries, Fetching<decltype(keys), decltype(fetch)>{keys, fetch}, count, scores);
    values.prepare(count, value_scale);
    float decays[GROUP], shifts[GROUP];
    for (int64_t g = 0; g < GROUP; g++) {
      for (int64_t j = 0; keys.HAS_SCALES && j < count; j += LANES) {
        const Vec shift = keys.HAS_RANGES ? Vec::loadu(keys.offsets + j) * Vec(query_sums[g]) : Vec(0.0f);
        at::vec::fmadd(Vec::loadu(scores[g] + j), Vec::loadu(keys.scales + j), shift).store(scores[g] + j);
      }
      change(g, scores[g], count);
      decays[g] = partials[g].weigh(scores[g], count);
      Vec shift(0.0f);
      for (int64_t j = 0; values.HAS_SCALES && j < count; j += LANES) {
        const Vec weights = Vec::loadu(scores[g] + j);
        if (values.HAS_RANGES) shift = at::vec::fmadd(weights, Vec::loadu(values.offsets + j), shift);
        (weights * Vec::loadu(values.scales + j)).store(scores[g] + j);
      }
      shifts[g] = values.HAS_RANGES ? sum(shift) : 0;
    }
    if constexpr (IS_LATENT) add(partials, scores, decays, shifts, std::cref(keys), count);
    else add(partials, scores, decays, shifts, std::cref(values), count);
  }
};

}  // namespace
