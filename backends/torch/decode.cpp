// Attention on a CPU, for a step's rows of one token.
// Each KV head is read once for its whole group, in the store's own type.
// In front of this file, native.py puts the sizes, the types Value, KeyStore, ValueStore and Scale, functions.cpp,
// the types Sinks and Recent, which printer.py writes from the masks, score functions and key ranges, widening.cpp
// and stores.cpp.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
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
      Vec weights = (Vec::loadu(scores + j) - Vec(new_peak)).exp();
      weights.store(scores + j);
      total += weights;
    }
    peak = new_peak;
    mass = mass * decay + sum(total);
    return decay;
  }

  // `value(j)` gives the floats of value j.
  template <typename Values>
  void add(float* scores, int64_t count, Values value, const float* value_scales) {
    const float decay = weigh(scores, count);
    if (VALUES_SCALED)
      for (int64_t j = 0; j < count; j++) scores[j] *= value_scales[j];

    constexpr int64_t VECTORS = VALUE / LANES, AT_ONCE = VECTORS % 8 == 0 ? 8 : VECTORS % 4 == 0 ? 4 : VECTORS % 2 == 0 ? 2 : 1;
    for (int64_t first = 0; first < VALUE; first += AT_ONCE * LANES) {
      Vec sums[AT_ONCE];
#pragma GCC unroll 8
      for (int64_t i = 0; i < AT_ONCE; i++) sums[i] = Vec::loadu(out + first + i * LANES) * Vec(decay);
      for (int64_t j = 0; j < count; j++) {
#pragma GCC unroll 8
        for (int64_t i = 0; i < AT_ONCE; i++)
          sums[i] = at::vec::fmadd(Vec(scores[j]), Vec::loadu(value(j) + first + i * LANES), sums[i]);
      }
#pragma GCC unroll 8
      for (int64_t i = 0; i < AT_ONCE; i++) sums[i].store(out + first + i * LANES);
    }
  }
};

inline float dot(const float* a, const float* b) {
  Vec sums[2] = {Vec(0.0f), Vec(0.0f)};
#pragma GCC unroll 32
  for (int64_t i = 0; i < KEY / LANES; i++)
    sums[i % 2] = at::vec::fmadd(Vec::loadu(a + i * LANES), Vec::loadu(b + i * LANES), sums[i % 2]);
  return sum(sums[0] + sums[1]);
}

// A latent is its own value, and every head reads it. So arithmetic sets the pace, and TOGETHER heads share each load.
constexpr int64_t TOGETHER = std::gcd(GROUP, 4);

void score_latents(const float (*queries)[KEY], const float* const* latents, int64_t count, float (*scores)[TILE]) {
  for (int64_t first = 0; first < GROUP; first += TOGETHER)
    for (int64_t j = 0; j < count; j += 2) {
      const int64_t next = std::min(j + 1, count - 1);
      Vec sums[2 * TOGETHER];
#pragma GCC unroll 8
      for (int64_t g = 0; g < 2 * TOGETHER; g++) sums[g] = Vec(0.0f);
      for (int64_t i = 0; i < KEY; i += LANES) {
        const Vec one = Vec::loadu(latents[j] + i), other = Vec::loadu(latents[next] + i);
#pragma GCC unroll 4
        for (int64_t g = 0; g < TOGETHER; g++) {
          const Vec query = Vec::loadu(queries[first + g] + i);
          sums[2 * g] = at::vec::fmadd(query, one, sums[2 * g]);
          sums[2 * g + 1] = at::vec::fmadd(query, other, sums[2 * g + 1]);
        }
      }
#pragma GCC unroll 8
      for (int64_t g = 0; g < 2 * TOGETHER; g++) scores[first + g / 2][g % 2 ? next : j] = sum(sums[g]);
    }
}

void add_latents(Partial* heads, float (*scores)[TILE], const float* const* latents, int64_t count) {
  float decays[GROUP];
  for (int64_t g = 0; g < GROUP; g++) decays[g] = heads[g].weigh(scores[g], count);
  constexpr int64_t AT_ONCE = std::gcd(VALUE / LANES, 2), SUMS = TOGETHER * AT_ONCE;
  for (int64_t channel = 0; channel < VALUE; channel += AT_ONCE * LANES)
    for (int64_t first = 0; first < GROUP; first += TOGETHER) {
      const auto head = [&](int64_t i) { return first + i / AT_ONCE; };
      const auto place = [&](int64_t i) { return channel + i % AT_ONCE * LANES; };
      Vec sums[SUMS];
#pragma GCC unroll 8
      for (int64_t i = 0; i < SUMS; i++) sums[i] = Vec::loadu(heads[head(i)].out + place(i)) * Vec(decays[head(i)]);
      for (int64_t j = 0; j < count; j++) {
#pragma GCC unroll 8
        for (int64_t i = 0; i < SUMS; i++)
          sums[i] = at::vec::fmadd(Vec(scores[head(i)][j]), Vec::loadu(latents[j] + place(i)), sums[i]);
      }
#pragma GCC unroll 8
      for (int64_t i = 0; i < SUMS; i++) sums[i].store(heads[head(i)].out + place(i));
    }
}

// One Sinks or Recent for each head of a group.
template <typename Keys>
using Group = std::array<Keys, size_t(GROUP)>;

template <typename Keys, size_t... G>
Group<Keys> for_group(Constants constants, int64_t first_head, int64_t token, std::index_sequence<G...>) {
  return {Keys{constants, first_head + int64_t(G), token}...};
}

// The next tokens that some head of a group sees. They lie in one stretch of the row's own slots.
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
extern "C" void kernel(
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
    float queries[GROUP][KEY], scores[GROUP][TILE], key_buffer[KEY], value_scales[TILE];
    float value_buffer[TILE][VALUES_IN_KEYS ? KEY + LANES : VALUE];

    auto attend = [&](const Value* query, const auto& heads, const auto& from, int64_t first, int64_t last) {
      if (first >= last) return;
      for (int64_t g = 0; g < GROUP; g++) {
        const Value* own = query + ((kv_head * GROUP + g) * tokens + offsets[row]) * KEY_SIZE;
        widen(own, KEY_SIZE, queries[g]);
        std::fill(queries[g] + KEY_SIZE, queries[g] + KEY, 0.0f);
        for (int64_t i = 0; i < KEY; i += LANES) (Vec::loadu(queries[g] + i) * Vec(SCALE)).store(queries[g] + i);
      }
      for (int64_t token = first; token < last;) {
        const Tile tile(heads, token, last, from.sinks, from.capacity, from.pages + row * from.most_pages);
        token = tile.stop;
        const int64_t count = tile.count;
        if (count == 0) continue;
        const auto change_and_mask = [&](int64_t g) {
          for (int64_t j = 0; j < count; j++) scores[g][j] = heads[g].changed(scores[g][j], tile.token(j));
          for (int64_t j = 0; j < count && tile.token(j) < heads[g].first_open; j++)
            if (!heads[g].sees(tile.token(j))) scores[g][j] = -INFINITY;
        };
        if constexpr (IS_LATENT) {
          const float* latents[TILE];
          for (int64_t j = 0; j < count; j++) latents[j] = from.latent(tile.slot(j), value_buffer[j]);
          score_latents(queries, latents, count, scores);
          for (int64_t g = 0; g < GROUP; g++) change_and_mask(g);
          add_latents(&partials[task * GROUP], scores, latents, count);
          continue;
        }
        for (int64_t j = 0; j < count; j++) {
          const int64_t at = kv_head * from.slots + tile.slot(j);
          from.values.prefetch(at);
          from.keys.prefetch(at + tile.stop - tile.first_token);  // If the next tile is like this one.
          const float* key = from.keys.floats(at, key_buffer);
          const float key_scale = KEYS_SCALED ? float(k_scales[k_scale_step ? at : kv_head]) : 1;
          for (int64_t g = 0; g < GROUP; g++) scores[g][j] = dot(queries[g], key) * key_scale;
        }
        for (int64_t j = 0; j < count; j++) {
          const int64_t at = kv_head * from.slots + tile.slot(j);
          from.values.floats(at, value_buffer[j]);
          if (VALUES_SCALED) value_scales[j] = v_scales[v_scale_step ? at : kv_head];
        }
        const auto value = [&](int64_t j) -> const float* {
          if constexpr (!decltype(from.values)::IS_READY) return value_buffer[j];
          else return from.values.floats(kv_head * from.slots + tile.slot(j), nullptr);
        };
        for (int64_t g = 0; g < GROUP; g++) {
          change_and_mask(g);
          partials[task * GROUP + g].add(scores[g], count, value, value_scales);
        }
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
