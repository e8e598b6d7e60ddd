// Attention on a CPU for rows of several tokens, where each query sees the keys within some distances of its own.
// In front of this file, prefill.py puts the sizes, the types that decode.cpp has, widening.cpp and stores.cpp.
//
// Each lane of a vector belongs to one query. Keys and values are then only ever broadcast, so floats are read from
// their pages as they lie, and the softmax needs no sum across lanes.

#include <algorithm>
#include <cmath>
#include <memory>

namespace {

constexpr int64_t VECTORS = 3, QUERIES = VECTORS * LANES, STRIP = 4, SIZE = KEY_SIZE, WIDTH = padded(SIZE);
// So many blocks share a page, which is then fetched and widened once for all.
constexpr int64_t MOST_BLOCKS = 8;
constexpr float HIDDEN = -1e30f;
static_assert(PAGE % STRIP == 0);

// Keys in one run of a row's own slots. A query sees those that lie from `near` to `far - 1` tokens before it.
struct Tile {
  int64_t source, token, slot, count, near, far, is_sink;
};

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
  // `tokens` counts from the first query's, so that floats hold it exactly.
  Line queries[SIZE], tokens, peak, mass, out[SIZE];
  int64_t first_token, last_token;

  void begin() {
    for (int64_t v = 0; v < VECTORS; v++) {
      peak.parts[v] = Vec(HIDDEN);
      mass.parts[v] = Vec(0.0f);
      for (Line& line : out) line.parts[v] = Vec(0.0f);
    }
  }

  // At most a page of keys and values, which begin at `token`.
  void add(const float* keys, const float* values, int64_t token, int64_t count, const Tile& tile) {
    const int64_t unseen = std::max<int64_t>(first_token - tile.far + 1 - token, 0);
    count = std::min(count, last_token - tile.near + 1 - token) - unseen;
    if (count <= 0) return;
    keys += unseen * WIDTH, values += unseen * WIDTH, token += unseen;
    Line weights[PAGE], decay;
    for (int64_t j = 0; j < count; j += STRIP) {
      const auto key = [&](int64_t i, int64_t channel) { return keys[std::min(j + i, count - 1) * WIDTH + channel]; };
      multiply(key, queries, SIZE, weights + j);
    }
    for (int64_t j = 0; j < std::min(last_token - tile.far + 1 - token, count); j++)
      hide(weights[j], [&](Vec own) { return own >= Vec(token + j + tile.far - first_token); });
    for (int64_t j = std::max<int64_t>(first_token - tile.near + 1 - token, 0); j < count; j++)
      hide(weights[j], [&](Vec own) { return own < Vec(token + j + tile.near - first_token); });
    for (int64_t v = 0; v < VECTORS; v++) decay.parts[v] = weigh(weights, v, count);
    for (int64_t channel = 0; channel < SIZE; channel += STRIP) {
      const int64_t height = SIZE % STRIP ? std::min(STRIP, SIZE - channel) : STRIP;
      const auto value = [&](int64_t i, int64_t j) { return values[j * WIDTH + channel + std::min(i, height - 1)]; };
      Line added[STRIP];
      multiply(value, weights, count, added);
      for (int64_t i = 0; i < height; i++)
        for (int64_t v = 0; v < VECTORS; v++) {
          Vec& sum = out[channel + i].parts[v];
          sum = at::vec::fmadd(sum, decay.parts[v], added[i].parts[v]);
        }
    }
  }

  template <typename Test>
  void hide(Line& scores, Test is_hidden) const {
    for (int64_t v = 0; v < VECTORS; v++)
      scores.parts[v] = Vec::blendv(scores.parts[v], Vec(-INFINITY), is_hidden(tokens.parts[v]));
  }

  // Turns one vector's scores into weights, and returns what `out` must be multiplied by.
  Vec weigh(Line* weights, int64_t v, int64_t count) {
    Vec top = peak.parts[v], total(0.0f);
    for (int64_t j = 0; j < count; j++) top = at::vec::clamp_min(top, weights[j].parts[v]);
    for (int64_t j = 0; j < count; j++) {
      weights[j].parts[v] = exp_of_negative(weights[j].parts[v] - top);
      total += weights[j].parts[v];
    }
    const Vec decay = exp_of_negative(peak.parts[v] - top);
    mass.parts[v] = at::vec::fmadd(mass.parts[v], decay, total);
    peak.parts[v] = top;
    return decay;
  }
};

template <typename Source>
void add_tile(Block* blocks, int64_t count, const Tile& tile, const Source& from, int64_t row, int64_t kv_head) {
  const int64_t stop = std::min(tile.count, blocks[count - 1].last_token - tile.near + 1 - tile.token);
  for (int64_t at = std::max<int64_t>(blocks[0].first_token - tile.far + 1 - tile.token, 0), size; at < stop; at += size) {
    const int64_t own = tile.slot + at, slot = kv_head * from.slots + from.pages[row * from.most_pages + own / PAGE] + own % PAGE;
    size = std::min(stop - at, PAGE - own % PAGE);
    alignas(64) float key_buffer[PAGE][WIDTH], value_buffer[PAGE][WIDTH];
    const float *keys = from.keys.floats(slot, key_buffer[0]), *values = from.values.floats(slot, value_buffer[0]);
    for (int64_t j = 1; j < size; j++) from.keys.floats(slot + j, key_buffer[j]), from.values.floats(slot + j, value_buffer[j]);
    for (int64_t b = 0; b < count; b++) blocks[b].add(keys, values, tile.token + at, size, tile);
  }
}

}  // namespace

// A source is a store, or the chunk that waits to go into one. `pages` has the slot at which each page of each row begins.
#define SOURCE(N, Key, Val) const Key *k##N, const Val *v##N, const Scale *k_ranges##N, const Scale *v_ranges##N, \
    const int64_t *pages##N, int64_t most_pages##N, int64_t slots##N
#define SOURCE_OF(N) {{k##N, k_ranges##N}, {v##N, v_ranges##N}, pages##N, most_pages##N, slots##N, 0, 0}

// q and sink_q: [rows, heads, count, SIZE] with the same strides, of which the last is 1. They follow `start` tokens.
// out: [rows, count, heads, SIZE]. The last two sources hold exact tokens beside rounded ones.
static void kernel(
    const Value* q, const Value* sink_q, const float* sink_logits, const int64_t* tile_numbers, float* out,
    int64_t row_stride, int64_t head_stride, int64_t token_stride, int64_t rows, int64_t start, int64_t count,
    int64_t kv_heads, int64_t tile_count, int64_t has_sink_logits, int64_t threads,
    SOURCE(0, KeyStore, ValueStore), SOURCE(1, KeyStore, ValueStore), SOURCE(2, Value, Value), SOURCE(3, Value, Value)) {
  const Store<KeyStore, ValueStore, BITS> usual[] = {SOURCE_OF(0), SOURCE_OF(1)};
  const Store<Value, Value, 0> exact[] = {SOURCE_OF(2), SOURCE_OF(3)};
  const Tile* tiles = reinterpret_cast<const Tile*>(tile_numbers);
  // A KV head's queries are numbered token by token, so that few of a block's keys are hidden.
  const int64_t queries = count * GROUP, all_blocks = (queries + QUERIES - 1) / QUERIES;
  const int64_t each = std::clamp<int64_t>(rows * kv_heads * all_blocks / (8 * threads), 1, MOST_BLOCKS);
  const int64_t parts = (all_blocks + each - 1) / each;
#pragma omp parallel num_threads(threads)
  {
    const std::unique_ptr<Block[]> blocks(new Block[each]);
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < rows * kv_heads * parts; task++) {
      const int64_t row = task % (rows * kv_heads) / kv_heads, kv_head = task % kv_heads;
      // The latest queries see the most, and come first, so that the threads end together.
      const int64_t first = (parts - 1 - task / (rows * kv_heads)) * each * QUERIES;
      const int64_t size = std::min(each * QUERIES, queries - first), used = (size + QUERIES - 1) / QUERIES;
      const auto read_queries = [&](const Value* from) {
        for (int64_t at = 0; at < used * QUERIES; at++) {
          Block& block = blocks[at / QUERIES];
          const int64_t query = first + std::min(at, size - 1), lane = at % QUERIES;
          const Value* own = from + row * row_stride + (kv_head * GROUP + query % GROUP) * head_stride + query / GROUP * token_stride;
          for (int64_t i = 0; i < SIZE; i++) block.queries[i].lane(lane) = float(own[i]) * SCALE;
          block.last_token = start + query / GROUP;
          if (lane == 0) block.first_token = block.last_token;
          block.tokens.lane(lane) = block.last_token - block.first_token;
        }
      };
      for (int64_t b = 0; b < used; b++) blocks[b].begin();
      for (int64_t t = 0; t < tile_count; t++) {
        if (t == 0 || tiles[t].is_sink != tiles[t - 1].is_sink) read_queries(tiles[t].is_sink ? sink_q : q);
        if (tiles[t].source < 2) add_tile(blocks.get(), used, tiles[t], usual[tiles[t].source], row, kv_head);
        else if constexpr (EXACT > 0) add_tile(blocks.get(), used, tiles[t], exact[tiles[t].source - 2], row, kv_head);
      }
      for (int64_t at = 0; at < size; at++) {
        Block& block = blocks[at / QUERIES];
        const int64_t query = first + at, lane = at % QUERIES, head = kv_head * GROUP + query % GROUP;
        float* own = out + ((row * count + query / GROUP) * kv_heads * GROUP + head) * SIZE;
        const float sink = has_sink_logits ? std::exp(sink_logits[head] - block.peak.lane(lane)) : 0;
        const float share = 1 / (block.mass.lane(lane) + sink);
        for (int64_t i = 0; i < SIZE; i++) own[i] = block.out[i].lane(lane) * share;
      }
    }
  }
}
