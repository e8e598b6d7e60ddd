// One decode step's attention on a CPU. Each KV head is read once for its whole group, in the store's own type.
// native.py puts the constants and the types Value, KeyStore and ValueStore in front of this file.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

namespace {

using Vec = at::vec::Vectorized<float>;
constexpr int64_t LANES = Vec::size(), TILE = 64;
constexpr int64_t padded(int64_t size) { return (size + LANES - 1) / LANES * LANES; }
constexpr int64_t KEY = padded(KEY_SIZE), VALUE = padded(VALUE_SIZE);
constexpr float HIDDEN = -1e30f;

inline float from_bits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}
inline float widen(float x) { return x; }
inline float widen(uint16_t bfloat) { return from_bits(uint32_t(bfloat) << 16); }
inline float widen(uint8_t e4m3) {
  uint32_t magnitude = e4m3 & 0x7F;
  float value = magnitude < 8 ? int32_t(magnitude) * 0x1p-9f : from_bits((magnitude << 20) + (120u << 23));
  return e4m3 & 0x80 ? -value : value;
}

// Rows of SIZE values as float rows of padded(SIZE), copied to `buffer` only if they are not that already.
template <int64_t SIZE, typename T>
const float* as_floats(const T* rows, int64_t count, float* buffer) {
  if constexpr (std::is_same_v<T, float> && SIZE == padded(SIZE)) return rows;
  for (int64_t row = 0; row < count; row++) {
#pragma omp simd
    for (int64_t i = 0; i < SIZE; i++) buffer[row * padded(SIZE) + i] = widen(rows[row * SIZE + i]);
    std::fill(buffer + row * padded(SIZE) + SIZE, buffer + (row + 1) * padded(SIZE), 0.0f);
  }
  return buffer;
}

inline float sum(Vec x) { return at::vec::vec_reduce_all<float>([](Vec a, Vec b) { return a + b; }, x); }
inline float largest(Vec x) { return at::vec::vec_reduce_all<float>([](Vec a, Vec b) { return at::vec::maximum(a, b); }, x); }

// The running softmax of one query head over part of its keys.
struct Partial {
  float peak = HIDDEN, mass = 0, out[VALUE] = {};

  void add(float* scores, int64_t count, const float* values, const float* value_scales, int64_t scale_step) {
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
    if (VALUES_SCALED)
      for (int64_t j = 0; j < count; j++) scores[j] *= value_scales[j * scale_step];

    constexpr int64_t VECTORS = VALUE / LANES, AT_ONCE = VECTORS % 8 == 0 ? 8 : VECTORS % 4 == 0 ? 4 : VECTORS % 2 == 0 ? 2 : 1;
    for (int64_t first = 0; first < VALUE; first += AT_ONCE * LANES) {
      Vec sums[AT_ONCE];
#pragma GCC unroll 8
      for (int64_t i = 0; i < AT_ONCE; i++) sums[i] = Vec::loadu(out + first + i * LANES) * Vec(decay);
      for (int64_t j = 0; j < count; j++) {
#pragma GCC unroll 8
        for (int64_t i = 0; i < AT_ONCE; i++)
          sums[i] = at::vec::fmadd(Vec(scores[j]), Vec::loadu(values + j * VALUE + first + i * LANES), sums[i]);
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

template <typename T>
void prefetch(const T* first, int64_t count) {
  for (int64_t byte = 0; byte < count * int64_t(sizeof(T)); byte += 64) __builtin_prefetch((const char*)first + byte);
}

}  // namespace

// bounds: for each row and query head, [stop, first sink, first other key, the query's position for the sinks].
// A scale step is 1 where each slot has its own scale, and 0 where each head has one.
extern "C" void kernel(
    const Value* q, const Value* sink_q, const KeyStore* k, const ValueStore* v, const float* k_scales,
    const float* v_scales, const float* slopes, const float* sink_logits, const int64_t* bounds, float* out,
    int64_t batch, int64_t kv_heads, int64_t capacity, int64_t sinks, int64_t k_scale_step, int64_t v_scale_step,
    int64_t threads) {
  const int64_t stores = batch * kv_heads, splits = stores % threads == 0 || stores > 8 * threads ? 1 : threads;
  std::vector<Partial> partials(stores * splits * GROUP);

#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int64_t task = 0; task < stores * splits; task++) {
    const int64_t store = task / splits, split = task % splits, row = store / kv_heads, kv_head = store % kv_heads;
    const int64_t* bound = bounds + store * GROUP * 4;
    const int64_t stop = bound[0];
    float queries[GROUP][KEY], scores[GROUP][TILE], key_buffer[TILE * KEY], value_buffer[TILE * VALUE];

    auto attend = [&](const Value* query, int64_t first, int64_t last, int64_t lowest_at, int64_t position) {
      for (int64_t g = 0; g < GROUP; g++) {
        const Value* own = query + ((kv_head * GROUP + g) * batch + row) * KEY_SIZE;
        for (int64_t i = 0; i < KEY; i++) queries[g][i] = i < KEY_SIZE ? widen(own[i]) * SCALE : 0;
      }
      for (int64_t token = first, count; token < last; token += count) {
        const int64_t slot = token < capacity ? token : sinks + (token - sinks) % (capacity - sinks);
        const int64_t at = store * capacity + slot;
        count = std::min({TILE, last - token, capacity - slot});
        const float* keys = as_floats<KEY_SIZE>(k + at * KEY_SIZE, count, key_buffer);
        for (int64_t j = 0; j < count; j++) {
          prefetch(v + (at + j) * VALUE_SIZE, VALUE_SIZE);
          prefetch(k + (at + j + TILE) * KEY_SIZE, KEY_SIZE);
          for (int64_t g = 0; g < GROUP; g++) scores[g][j] = dot(queries[g], keys + j * KEY);
        }
        const float* values = as_floats<VALUE_SIZE>(v + at * VALUE_SIZE, count, value_buffer);
        for (int64_t g = 0; g < GROUP; g++) {
          for (int64_t j = 0; j < count; j++) {
            float score = KEYS_SCALED ? scores[g][j] * k_scales[k_scale_step ? at + j : kv_head] : scores[g][j];
            if (SOFTCAP > 0) score = SOFTCAP * std::tanh(score / SOFTCAP);
            if (ALIBI) score += slopes[kv_head * GROUP + g] * (token + j - position);
            scores[g][j] = score;
          }
          std::fill(scores[g], scores[g] + std::clamp(bound[g * 4 + lowest_at] - token, int64_t(0), count), -INFINITY);
          partials[task * GROUP + g].add(scores[g], count, values, v_scales + (v_scale_step ? at : kv_head), v_scale_step);
        }
      }
    };

    if (split == 0 && sinks > 0) attend(sink_q, bound[1], std::min(sinks, stop), 1, bound[3]);
    int64_t low = stop;
    for (int64_t g = 0; g < GROUP; g++) low = std::min(low, bound[g * 4 + 2]);
    attend(q, low + (stop - low) * split / splits, low + (stop - low) * (split + 1) / splits, 2, stop - 1);
  }

  for (int64_t head = 0; head < stores * GROUP; head++) {
    const Partial* parts = &partials[head / GROUP * splits * GROUP + head % GROUP];
    const float sink_logit = SINK_LOGITS ? sink_logits[head % (kv_heads * GROUP)] : -INFINITY;
    float peak = sink_logit, *result = out + head * VALUE_SIZE;
    for (int64_t split = 0; split < splits; split++) peak = std::max(peak, parts[split * GROUP].peak);
    float mass = std::exp(sink_logit - peak);
    std::fill(result, result + VALUE_SIZE, 0.0f);
    for (int64_t split = 0; split < splits; split++) {
      const Partial& part = parts[split * GROUP];
      const float share = std::exp(part.peak - peak);
      mass += share * part.mass;
      for (int64_t i = 0; i < VALUE_SIZE; i++) result[i] += share * part.out[i];
    }
    // A row of padding has no keys.
    for (int64_t i = 0; i < VALUE_SIZE; i++) result[i] = mass == 0 ? 0 : result[i] / mass;
  }
}
