// out = x @ weight.T + bias on a CPU, with sums in float32. In front of this file, linear.py defines the type Value.
//
// BLAS first copies the weight into a layout of its own, which for a few rows costs more than the product. Here the
// weight is read where it lies, and the next part of it is fetched from memory while this part is multiplied.
//
// A vector is a run of quads. Each quad holds four neighbouring inputs of one row of x, and meets the same four inputs
// of a weight row. So x needs no transposing, and the sums of four weight rows fold into four neighbouring outputs.

#include <ATen/cpu/vec/vec.h>
#include <omp.h>

#include <algorithm>
#include <cstring>
#include <vector>

namespace {

using Vec = at::vec::Vectorized<float>;
constexpr int64_t QUAD = 4, LANES = Vec::size(), VECTOR_ROWS = LANES / QUAD;

// A panel is the rows of x that are multiplied at once. Its sums with four weight rows fill most of the registers.
constexpr int64_t PANEL_VECTORS = LANES == 8 ? 3 : 4, PANEL_ROWS = PANEL_VECTORS * VECTOR_ROWS;
// A stripe is the inputs of a panel that stay in the first cache while a block of weight rows passes.
constexpr int64_t STRIPE_BYTES = 20 << 10, SMALLEST_BLOCK = 16, LARGEST_BLOCK = 48;
// A band is the panels that stay in the second cache while the whole weight passes.
constexpr int64_t BAND_BYTES = 512 << 10, FEWEST_BAND_ROWS = 64;
// With no more rows than this, the memory sets the pace.
constexpr int64_t FEW_ROWS = 4;
static_assert(FEW_ROWS <= PANEL_ROWS);

constexpr int64_t parts_of(int64_t size, int64_t part) { return (size + part - 1) / part; }

// repeated: four values in every quad. folded: in each quad, the sums of that quad of a, b, c and d.
#if defined(CPU_CAPABILITY_AVX512)
inline Vec repeated(const float* four) { return _mm512_broadcast_f32x4(_mm_loadu_ps(four)); }
inline Vec repeated(const at::BFloat16* four) {
  const __m512i halves = _mm512_broadcastq_epi64(_mm_loadl_epi64((const __m128i*)four));
  return _mm512_castsi512_ps(_mm512_unpacklo_epi16(_mm512_setzero_si512(), halves));
}
inline Vec folded(Vec a, Vec b, Vec c, Vec d) {
  const auto pairs = [](Vec p, Vec q) {
    return Vec(_mm512_shuffle_ps(p, q, 0x88)) + Vec(_mm512_shuffle_ps(p, q, 0xDD));
  };
  return pairs(pairs(a, b), pairs(c, d));
}
#elif defined(CPU_CAPABILITY_AVX2)
inline Vec repeated(const float* four) { return _mm256_broadcast_ps((const __m128*)four); }
inline Vec repeated(const at::BFloat16* four) {
  const __m256i halves = _mm256_broadcastq_epi64(_mm_loadl_epi64((const __m128i*)four));
  return _mm256_castsi256_ps(_mm256_unpacklo_epi16(_mm256_setzero_si256(), halves));
}
inline Vec folded(Vec a, Vec b, Vec c, Vec d) { return _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d)); }
#else
inline Vec repeated(const Value* four) {
  float lanes[LANES];
  for (int64_t lane = 0; lane < LANES; lane++) lanes[lane] = four[lane % QUAD];
  return Vec::loadu(lanes);
}
inline Vec folded(Vec a, Vec b, Vec c, Vec d) {
  float given[QUAD][LANES], lanes[LANES] = {};
  a.store(given[0]), b.store(given[1]), c.store(given[2]), d.store(given[3]);
  for (int64_t lane = 0; lane < LANES; lane++)
    for (int64_t i = 0; i < QUAD; i++) lanes[lane] += given[lane % QUAD][lane - lane % QUAD + i];
  return Vec::loadu(lanes);
}
#endif

inline void copy_quad(const Value* from, float* to) {
  if constexpr (std::is_same_v<Value, float>) std::memcpy(to, from, QUAD * sizeof(float));
  else std::copy_n(from, QUAD, to);
}

// Asks for memory a little at each turn of the inner loop. An address that is not mapped does no harm.
struct Prefetch {
  uintptr_t address, stride;
};

// Adds the products of a panel's stripe and four weight rows to `totals`.
template <int64_t VECTORS>
void multiply(int64_t vectors, const Vec* x, const Value* const* weights, int64_t quads, Vec* totals, Prefetch ahead) {
  if constexpr (VECTORS > 1)
    if (vectors < VECTORS) return multiply<VECTORS - 1>(vectors, x, weights, quads, totals, ahead);
  Vec sums[VECTORS][QUAD];
#pragma GCC unroll 16
  for (int64_t i = 0; i < VECTORS * QUAD; i++) sums[i / QUAD][i % QUAD] = Vec(0.0f);
#pragma GCC unroll 2
  for (int64_t quad = 0; quad < quads; quad++, x += VECTORS, ahead.address += ahead.stride) {
    __builtin_prefetch((const void*)ahead.address, 0, 2);
#pragma GCC unroll 4
    for (int64_t w = 0; w < QUAD; w++) {
      const Vec weight = repeated(weights[w] + quad * QUAD);
#pragma GCC unroll 4
      for (int64_t v = 0; v < VECTORS; v++) sums[v][w] = at::vec::fmadd(weight, x[v], sums[v][w]);
    }
  }
#pragma GCC unroll 4
  for (int64_t v = 0; v < VECTORS; v++) totals[v] += folded(sums[v][0], sums[v][1], sums[v][2], sums[v][3]);
}

// Some rows of x, and their outputs.
struct Band {
  const Value *x, *weight, *bias;
  Value* out;
  int64_t rows, inputs, outputs;

  int64_t quads() const { return inputs / QUAD; }
  int64_t vectors_from(int64_t row) const { return std::min(PANEL_VECTORS, parts_of(rows - row, VECTOR_ROWS)); }
  float with_bias(float sum, int64_t output) const { return bias ? sum + float(bias[output]) : sum; }

  // Each panel becomes [quad, row, 4]. Its last vector is filled up with the last row, whose sums are dropped.
  const Vec* packed() const {
    static thread_local std::vector<Vec> buffer;
    buffer.resize(std::max<size_t>(buffer.size(), parts_of(rows, VECTOR_ROWS) * quads()));
    for (int64_t first = 0; first < rows; first += PANEL_ROWS) {
      const int64_t height = vectors_from(first) * VECTOR_ROWS;
      float* panel = (float*)buffer.data() + first * inputs;
      for (int64_t row = 0; row < height; row++) {
        const Value* from = x + std::min(first + row, rows - 1) * inputs;
        for (int64_t quad = 0; quad < quads(); quad++)
          copy_quad(from + quad * QUAD, panel + (quad * height + row) * QUAD);
      }
    }
    return buffer.data();
  }

  void compute(int64_t first_output, int64_t stop) const {
    const Vec* panels = packed();
    if (rows <= FEW_ROWS) return compute_in_streams(panels, first_output, stop);
    const int64_t panel_count = parts_of(rows, PANEL_ROWS);
    const int64_t block = std::min(SMALLEST_BLOCK * panel_count, LARGEST_BLOCK);
    for (int64_t output = first_output; output < stop; output += block) {
      // All panels together fetch the next block, in the time that they take over this one.
      const int64_t stride = output + block < stop ? parts_of(QUAD * QUAD * sizeof(Value), panel_count) : 0;
      Prefetch ahead{uintptr_t(weight + std::min(output + block, stop - 1) * inputs), uintptr_t(stride)};
      for (int64_t row = 0; row < rows; row += PANEL_ROWS)
        compute_block(panels + row / VECTOR_ROWS * quads(), row, output, std::min(block, stop - output), ahead);
    }
  }

  // A processor fetches four streams that lie far apart more quickly than one, and needs no help with them.
  void compute_in_streams(const Vec* panel, int64_t first_output, int64_t stop) const {
    const int64_t apart = parts_of(stop - first_output, QUAD);
    for (int64_t output = first_output; output < first_output + apart; output++) {
      const Value* weights[QUAD];
      for (int64_t w = 0; w < QUAD; w++) weights[w] = weight + std::min(output + w * apart, stop - 1) * inputs;
      Vec totals[PANEL_VECTORS];
      std::fill_n(totals, PANEL_VECTORS, Vec(0.0f));
      multiply<PANEL_VECTORS>(vectors_from(0), panel, weights, quads(), totals, Prefetch{uintptr_t(panel), 0});
      float sums[PANEL_ROWS][QUAD];
      std::memcpy(sums, totals, sizeof sums);
      for (int64_t w = 0, own = output; w < QUAD && own < stop; w++, own += apart)
        for (int64_t row = 0; row < rows; row++) out[row * outputs + own] = with_bias(sums[row][w], own);
    }
  }

  void compute_block(const Vec* panel, int64_t first_row, int64_t first_output, int64_t width, Prefetch& ahead) const {
    const int64_t vectors = vectors_from(first_row), tiles = parts_of(width, QUAD);
    const int64_t stripe = parts_of(quads(), parts_of(quads() * vectors * sizeof(Vec), STRIPE_BYTES));
    Vec totals[LARGEST_BLOCK / QUAD][PANEL_VECTORS];
    std::fill_n(totals[0], tiles * PANEL_VECTORS, Vec(0.0f));
    for (int64_t quad = 0; quad < quads(); quad += stripe) {
      const int64_t count = std::min(stripe, quads() - quad);
      for (int64_t tile = 0; tile < tiles; tile++, ahead.address += count * ahead.stride) {
        const Value* weights[QUAD];
        for (int64_t w = 0; w < QUAD; w++)
          weights[w] = weight + (first_output + std::min(tile * QUAD + w, width - 1)) * inputs + quad * QUAD;
        multiply<PANEL_VECTORS>(vectors, panel + quad * vectors, weights, count, totals[tile], ahead);
      }
    }
    for (int64_t row = 0; row < std::min(PANEL_ROWS, rows - first_row); row++) {
      float sums[LARGEST_BLOCK];
      for (int64_t tile = 0; tile < tiles; tile++)
        std::memcpy(sums + tile * QUAD, (const char*)totals[tile] + row * QUAD * sizeof(float), QUAD * sizeof(float));
      Value* to = out + (first_row + row) * outputs + first_output;
#pragma omp simd
      for (int64_t i = 0; i < width; i++) to[i] = with_bias(sums[i], first_output + i);
    }
  }
};

}  // namespace

// All tensors are contiguous, `inputs` is a multiple of four, and no size is zero.
extern "C" void kernel(
    const Value* x, const Value* weight, const Value* bias, Value* out, int64_t has_bias, int64_t rows, int64_t inputs,
    int64_t outputs, int64_t threads) {
  const int64_t most_rows = std::max(FEWEST_BAND_ROWS, BAND_BYTES / int64_t(inputs * sizeof(float)));
  const int64_t band = parts_of(parts_of(rows, parts_of(rows, most_rows)), PANEL_ROWS) * PANEL_ROWS;
  // Each thread takes one run of the weight, and packs x for itself, so that none waits for another.
#pragma omp parallel num_threads(threads)
  {
    const int64_t share = parts_of(parts_of(outputs, SMALLEST_BLOCK), omp_get_num_threads()) * SMALLEST_BLOCK;
    const int64_t first = omp_get_thread_num() * share, stop = std::min(first + share, outputs);
    for (int64_t row = 0; row < rows && first < stop; row += band) {
      const int64_t height = std::min(band, rows - row);
      Band part{x + row * inputs, weight, has_bias ? bias : nullptr, out + row * outputs, height, inputs, outputs};
      part.compute(first, stop);
    }
  }
}
