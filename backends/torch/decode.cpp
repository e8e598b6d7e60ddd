// Attention on a CPU, for a step's rows of one token.
// Each KV head is read once for its whole group, in the store's own type.
// In front of this file, native.py puts the sizes, the types Value, KeyStore, ValueStore and Scale, functions.cpp,
// the types Sinks and Recent, which printer.py writes from the masks, score functions and key ranges, widening.cpp
// and stores.cpp.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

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

// One Sinks or Recent for each head of a group.
template <typename Keys>
using Group = std::array<Keys, size_t(GROUP)>;

template <typename Keys, size_t... G>
Group<Keys> for_group(Constants constants, int64_t first_head, int64_t token, std::index_sequence<G...>) {
  return {Keys{constants, first_head + int64_t(G), token}...};
}

// The next tokens that some head of a group sees. They lie in one run of the row's own slots.
template <typename Keys>
struct Tile {
  int64_t first_token, first_slot, count, stop, offsets[TILE];
  const int64_t* pages;

  Tile(const Group<Keys>& heads, int64_t first, int64_t last, int64_t sinks, int64_t capacity, const int64_t* pages)
      : pages(pages) {
    first_token = first;
    first_slot = first < capacity ? first : sinks + (first - sinks) % (capacity - sinks);
    last = std::min(last, first + capacity - first_slot);
    if constexpr (Keys::MAY_HAVE_GAPS) {
      const auto sees = [&](const Keys& head) { return head.sees(stop); };
      for (count = 0, stop = first; count < TILE && stop < last; stop++) {
        offsets[count] = stop - first;
        count += std::any_of(heads.begin(), heads.end(), sees);
      }
    } else {
      count = std::min(TILE, last - first);
      stop = first + count;
    }
  }

  int64_t offset(int64_t j) const { return Keys::MAY_HAVE_GAPS ? offsets[j] : j; }
  int64_t token(int64_t j) const { return first_token + offset(j); }
  int64_t slot(int64_t j) const {
    const uint64_t own = first_slot + offset(j);
    return pages[own / PAGE] + own % PAGE;
  }
};

}  // namespace

// extents: each row's earlier tokens, then its new ones, then where those begin among the packed tokens.
// pages: for each row, the slot at which each of its pages begins. Without EXACT, nothing named exact is read.
// A scale step is 1 where each slot has its own scale, and 0 where each head has one.
static void kernel(
    const Value* q, const Value* sink_q, const KeyStore* k, const ValueStore* v, const Scale* k_scales,
    const Scale* v_scales, const Value* exact_k, const Value* exact_v, const float* sink_logits,
    const int64_t* numbers, const int64_t* int_tables, const float* float_tables, const int64_t* extents,
    const int64_t* pages, const int64_t* exact_pages, float* out, int64_t batch, int64_t tokens, int64_t kv_heads,
    int64_t most_pages, int64_t slots, int64_t capacity, int64_t sinks,
    int64_t most_exact_pages, int64_t exact_slots, int64_t exact_capacity, int64_t first_exact,
    int64_t k_scale_step, int64_t v_scale_step, int64_t threads) {
  const Store<KeyStore, ValueStore, BITS> usual{{k, k_scales}, {v, v_scales}, pages, most_pages, slots, capacity, sinks};
  const Store<Value, Value, 0> exact{
      {exact_k, nullptr}, {exact_v, nullptr}, exact_pages, most_exact_pages, exact_slots, exact_capacity, first_exact};
  const Constants constants{numbers, int_tables, float_tables};
  const int64_t *starts = extents, *counts = starts + batch, *offsets = counts + batch;
  std::vector<int64_t> rows;
  for (int64_t row = 0; row < batch; row++)
    if (counts[row] == 1) rows.push_back(row);
  const int64_t stores = rows.size() * kv_heads, splits = stores % threads == 0 || stores > 8 * threads ? 1 : threads;
  std::vector<Partial> partials(stores * splits * GROUP);

#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int64_t task = 0; task < stores * splits; task++) {
    const int64_t store = task / splits, split = task % splits, row = rows[store / kv_heads], kv_head = store % kv_heads;
    const int64_t stop = starts[row] + 1;
    float queries[GROUP][KEY], query_sums[GROUP], scores[GROUP][TILE] = {};

    auto attend = [&](const Value* query, const auto& heads, const auto& from, int64_t first, int64_t last) {
      if (first >= last) return;
      for (int64_t g = 0; g < GROUP; g++) {
        const Value* own = query + ((kv_head * GROUP + g) * tokens + offsets[row]) * KEY_SIZE;
        widen(own, KEY_SIZE, queries[g]);
        std::fill(queries[g] + KEY_SIZE, queries[g] + KEY, 0.0f);
        Vec total(0.0f);
        for (int64_t i = 0; i < KEY; i += LANES) {
          const Vec scaled = Vec::loadu(queries[g] + i) * Vec(SCALE);
          scaled.store(queries[g] + i);
          total += scaled;
        }
        query_sums[g] = sum(total);
      }
      int64_t slots[TILE];
      Reader<decltype(from.keys), VALUES_IN_KEYS ? KEY + LANES : KEY, KEYS_SCALED> keys(from.keys, slots);
      Reader<decltype(from.values), IS_LATENT ? 1 : VALUE, VALUES_SCALED> values(from.values, slots);
      for (int64_t token = first; token < last;) {
        const Tile tile(heads, token, last, from.sinks, from.capacity, from.pages + row * from.most_pages);
        token = tile.stop;
        const int64_t count = tile.count;
        if (count == 0) continue;
        // The last key stands in for those that would fill its vector.
        for (int64_t j = 0; j < padded(count); j++) slots[j] = kv_head * from.slots + tile.slot(std::min(j, count - 1));
        keys.prepare(count, [&](int64_t slot) { return k_scales[k_scale_step ? slot : kv_head]; });
        if constexpr (IS_LATENT)
          for (int64_t j = 0; j < padded(count); j++) keys.floats[j] = from.latent(slots[j], keys.buffer[j]);
        const auto fetch = [&](int64_t first) {
          for (int64_t j = first; j < first + QUAD && !IS_LATENT; j++) {
            from.values.prefetch(slots[j]);
            from.keys.prefetch(slots[j] + tile.stop - tile.first_token);  // If the next tile is like this one.
          }
        };
        score(queries, Fetching<decltype(keys), decltype(fetch)>{keys, fetch}, count, scores);
        values.prepare(count, [&](int64_t slot) { return v_scales[v_scale_step ? slot : kv_head]; });
        float decays[GROUP], shifts[GROUP];
        for (int64_t g = 0; g < GROUP; g++) {
          for (int64_t j = 0; keys.HAS_SCALES && j < count; j += LANES) {
            const Vec shift = keys.HAS_RANGES ? Vec::loadu(keys.offsets + j) * Vec(query_sums[g]) : Vec(0.0f);
            at::vec::fmadd(Vec::loadu(scores[g] + j), Vec::loadu(keys.scales + j), shift).store(scores[g] + j);
          }
          for (int64_t j = 0; j < count; j++) scores[g][j] = heads[g].changed(scores[g][j], tile.token(j));
          for (int64_t j = 0; j < count && tile.token(j) < heads[g].first_open; j++)
            if (!heads[g].sees(tile.token(j))) scores[g][j] = -INFINITY;
          decays[g] = partials[task * GROUP + g].weigh(scores[g], count);
          Vec shift(0.0f);
          for (int64_t j = 0; values.HAS_SCALES && j < count; j += LANES) {
            const Vec weights = Vec::loadu(scores[g] + j);
            if (values.HAS_RANGES) shift = at::vec::fmadd(weights, Vec::loadu(values.offsets + j), shift);
            (weights * Vec::loadu(values.scales + j)).store(scores[g] + j);
          }
          shifts[g] = values.HAS_RANGES ? sum(shift) : 0;
        }
        if constexpr (IS_LATENT) add(&partials[task * GROUP], scores, decays, shifts, std::cref(keys), count);
        else add(&partials[task * GROUP], scores, decays, shifts, std::cref(values), count);
      }
    };

    constexpr auto members = std::make_index_sequence<GROUP>();
    if (split == 0 && sinks > 0) {
      const auto heads = for_group<Sinks>(constants, kv_head * GROUP, stop - 1, members);
      if constexpr (EXACT > 0) attend(sink_q, heads, exact, 0, std::min(sinks, stop));
      else attend(sink_q, heads, usual, 0, std::min(sinks, stop));
    }
    const auto heads = for_group<Recent>(constants, kv_head * GROUP, stop - 1, members);
    int64_t low = stop, high = stop;
    for (const Recent& head : heads) low = std::min(low, head.first_seen);
    if constexpr (EXACT > 0) {
      if (split == 0) attend(q, heads, exact, low, std::min(first_exact, stop));
      low = std::max(low, first_exact);
      high = std::max(low, stop - EXACT);
      if (split == splits - 1) attend(q, heads, exact, high, stop);
    }
    attend(q, heads, usual, low + (high - low) * split / splits, low + (high - low) * (split + 1) / splits);
  }

  for (int64_t head = 0; head < stores * GROUP; head++) {
    const Partial* parts = &partials[head / GROUP * splits * GROUP + head % GROUP];
    const int64_t heads = kv_heads * GROUP, row = rows[head / heads];
    const float sink_logit = SINK_LOGITS ? sink_logits[head % heads] : -INFINITY;
    float peak = sink_logit, *result = out + (offsets[row] * heads + head % heads) * VALUE_SIZE;
    for (int64_t split = 0; split < splits; split++) peak = std::max(peak, parts[split * GROUP].peak);
    float mass = std::exp(sink_logit - peak), total[VALUE] = {};
    for (int64_t split = 0; split < splits; split++) {
      const Partial& part = parts[split * GROUP];
      const float share = std::exp(part.peak - peak);
      mass += share * part.mass;
      for (int64_t i = 0; i < VALUE; i += LANES)
        at::vec::fmadd(Vec(share), Vec::loadu(part.out + i), Vec::loadu(total + i)).store(total + i);
    }
    // A mask may hide every key.
    for (int64_t i = 0; i < VALUE_SIZE; i += LANES)
      (mass == 0 ? Vec(0.0f) : Vec::loadu(total + i) / Vec(mass)).store(result + i, std::min(LANES, VALUE_SIZE - i));
  }
}
