// Causal attention on a CPU in float32, for rows of several tokens that see all their earlier ones.
// In front of this file, native.py puts the sizes.
//
// Each lane of a vector belongs to one query. Keys and values are then only ever broadcast, so they are read from
// their pages as they lie, and the softmax needs no sum across lanes.

#include <algorithm>
#include <cmath>

namespace {

using Vec = at::vec::Vectorized<float>;
constexpr int64_t LANES = Vec::size(), VECTORS = 3, QUERIES = VECTORS * LANES, STRIP = 4;
static_assert(PAGE % STRIP == 0);

// One number for each query of a block.
struct Line {
  Vec parts[VECTORS];

  float& lane(int64_t query) { return reinterpret_cast<float*>(parts)[query]; }
};

// Sets line i of a strip to the sum of left(i, k) * right[k]. The strip's sums stay in registers.
template <typename Left>
inline void multiply(Left left, const Line* right, int64_t depth, Line* strip) {
  Vec sums[STRIP][VECTORS];
#pragma GCC unroll 16
  for (int64_t i = 0; i < STRIP * VECTORS; i++) sums[i / VECTORS][i % VECTORS] = Vec(0.0f);
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; k++)
#pragma GCC unroll 4
    for (int64_t i = 0; i < STRIP; i++) {
      const Vec factor(left(i, k));
#pragma GCC unroll 4
      for (int64_t v = 0; v < VECTORS; v++) sums[i][v] = at::vec::fmadd(factor, right[k].parts[v], sums[i][v]);
    }
#pragma GCC unroll 16
  for (int64_t i = 0; i < STRIP * VECTORS; i++) strip[i / VECTORS].parts[i % VECTORS] = sums[i / VECTORS][i % VECTORS];
}

// Some queries of one KV head, and their running softmax.
struct Block {
  Line queries[SIZE], tokens, peak, mass, decay, weights[PAGE], out[SIZE];

  Block() {
    for (int64_t v = 0; v < VECTORS; v++) {
      peak.parts[v] = Vec(-INFINITY);
      mass.parts[v] = Vec(0.0f);
      for (Line& line : out) line.parts[v] = Vec(0.0f);
    }
  }

  void add_page(const float* keys, const float* values, int64_t first_token, int64_t count) {
    for (int64_t j = 0; j < count; j += STRIP) {
      const auto key = [&](int64_t i, int64_t channel) { return keys[std::min(j + i, count - 1) * SIZE + channel]; };
      multiply(key, queries, SIZE, weights + j);
    }
    for (int64_t v = 0; v < VECTORS; v++) weigh(v, first_token, count);
    for (int64_t channel = 0; channel < SIZE; channel += STRIP) {
      const int64_t height = SIZE % STRIP ? std::min(STRIP, SIZE - channel) : STRIP;
      const auto value = [&](int64_t i, int64_t j) { return values[j * SIZE + channel + std::min(i, height - 1)]; };
      Line added[STRIP];
      multiply(value, weights, count, added);
      for (int64_t i = 0; i < height; i++)
        for (int64_t v = 0; v < VECTORS; v++) {
          Vec& sum = out[channel + i].parts[v];
          sum = at::vec::fmadd(sum, decay.parts[v], added[i].parts[v]);
        }
    }
  }

  // Turns one vector's scores into weights.
  void weigh(int64_t v, int64_t first_token, int64_t count) {
    for (int64_t j = std::max<int64_t>(int64_t(tokens.lane(0)) + 1 - first_token, 0); j < count; j++)
      weights[j].parts[v] = Vec::blendv(weights[j].parts[v], Vec(-INFINITY), Vec(first_token + j) > tokens.parts[v]);
    Vec top = peak.parts[v], total(0.0f);
    for (int64_t j = 0; j < count; j++) top = at::vec::clamp_min(top, weights[j].parts[v]);
    for (int64_t j = 0; j < count; j++) {
      weights[j].parts[v] = (weights[j].parts[v] - top).exp_u20();
      total += weights[j].parts[v];
    }
    decay.parts[v] = (peak.parts[v] - top).exp_u20();
    mass.parts[v] = at::vec::fmadd(mass.parts[v], decay.parts[v], total);
    peak.parts[v] = top;
  }
};

}  // namespace

// q: [rows, heads, count, SIZE] with any strides. It follows `start` earlier tokens.
// out: [rows, count, heads, SIZE].
// pages: for each row, the slot at which each of its pages begins. No row has gone round its ring.
extern "C" void kernel(
    const float* q, const float* k, const float* v, const int64_t* pages, float* out, int64_t row_stride,
    int64_t head_stride, int64_t token_stride, int64_t channel_stride, int64_t rows, int64_t start, int64_t count,
    int64_t kv_heads, int64_t slots, int64_t most_pages, int64_t threads) {
  // A KV head's queries are numbered token by token, so that few of a block's keys are hidden.
  const int64_t queries = count * GROUP, blocks = (queries + QUERIES - 1) / QUERIES;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (int64_t task = 0; task < rows * kv_heads * blocks; task++) {
    const int64_t row = task / blocks / kv_heads, kv_head = task / blocks % kv_heads;
    // The longest blocks come first, so that the threads end together.
    const int64_t first = (blocks - 1 - task % blocks) * QUERIES, last = std::min(first + QUERIES, queries) - 1;
    Block block;
    for (int64_t lane = 0; lane < QUERIES; lane++) {
      const int64_t query = std::min(first + lane, last), head = kv_head * GROUP + query % GROUP;
      const float* own = q + row * row_stride + head * head_stride + query / GROUP * token_stride;
      for (int64_t i = 0; i < SIZE; i++) block.queries[i].lane(lane) = own[i * channel_stride] * SCALE;
      block.tokens.lane(lane) = start + query / GROUP;
    }
    for (int64_t token = 0, stop = start + last / GROUP + 1; token < stop; token += PAGE) {
      const int64_t slot = kv_head * slots + pages[row * most_pages + token / PAGE];
      block.add_page(k + slot * SIZE, v + slot * SIZE, token, std::min(PAGE, stop - token));
    }
    for (int64_t query = first; query <= last; query++) {
      float* own = out + (((row * count + query / GROUP) * kv_heads + kv_head) * GROUP + query % GROUP) * SIZE;
      const float share = 1 / block.mass.lane(query - first);
      for (int64_t i = 0; i < SIZE; i++) own[i] = block.out[i].lane(query - first) * share;
    }
  }
}
