// Integer products of packed weights with many rows, on x86. It follows dots.cpp and weights.cpp.
//
// Each lane of a vector belongs to one row, and holds two of its inputs in 16 bits. Pairs of codes are broadcast.

#if defined(HAS_WORDS)
namespace {

class RoundedBand {
 public:
  static constexpr int64_t VECTORS = LANES == 8 ? 2 : 4, PANEL_ROWS = VECTORS * LANES;

  static int64_t bytes(int64_t rows, int64_t inputs) { return parts_of(rows, LANES) * inputs / BLOCK * LINES * sizeof(Words); }

  // All threads of the team lay the rows out together, in `memory`.
  RoundedBand(const Rows& rows, void* memory) : rows(rows), blocks(rows.inputs / BLOCK), lines((Words*)memory) {
#pragma omp for collapse(2)
    for (int64_t first = 0; first < rows.count; first += LANES)
      for (int64_t block = 0; block < blocks; block++) lay_out(first, block);
  }

  void compute(const Matrix& matrix, int64_t first, int64_t stop) const {
    const int64_t groups = matrix.groups(), panels = parts_of(rows.count, PANEL_ROWS);
    float *scales = scratch<0>(2 * padded(OUTPUTS * groups)), *zeros = scales + padded(OUTPUTS * groups);
    Words* pairs = (Words*)scratch<2>(OUTPUTS * blocks * PAIRS);
    for (int64_t output = first; output < stop; output += OUTPUTS) {
      const int64_t count = std::min(OUTPUTS, stop - output);
      matrix.read_ranges<false>(output, count, scales, zeros);
      unpack(matrix, output, count, zeros, pairs);
      // All panels together fetch the next outputs' codes, in the time that they take over these.
      Prefetch ahead{uintptr_t(matrix.row(output + count)), uintptr_t(parts_of(TILE * stored_size(BLOCK), panels))};
      for (int64_t row = 0; row < rows.count; row += PANEL_ROWS) {
        Floats totals[OUTPUTS][VECTORS] = {};
        multiply<VECTORS>(row, (const int32_t*)pairs, scales, groups, count, totals, ahead);
        store(matrix, row, output, count, totals);
      }
    }
  }

 private:
  static constexpr int64_t BLOCK = dots::BLOCK, PAIRS = BLOCK / 2, LINES = PAIRS + 1;
  // So many outputs are unpacked at once, and a tile of them is multiplied at once.
  static constexpr int64_t OUTPUTS = 32, TILE = 4;
  const Rows rows;
  const int64_t blocks;
  // For each panel and each block, a line for each pair of inputs and one for their scales. A line has a panel's vectors.
  Words* const lines;

  int64_t vectors_from(int64_t row) const { return std::min(VECTORS, parts_of(rows.count - row, LANES)); }
  Words* panel(int64_t row) const { return lines + row / LANES * blocks * LINES; }

  // The last vector is filled up with the last row, whose sums are dropped.
  void lay_out(int64_t first, int64_t block) const {
    const int64_t top = first / PANEL_ROWS * PANEL_ROWS, vectors = vectors_from(top);
    float pairs[LANES][PAIRS], *into = (float*)(panel(top) + block * LINES * vectors) + first - top;
    for (int64_t lane = 0; lane < LANES; lane++) {
      float x[BLOCK];
      widen(rows.x + rows.places[std::min(first + lane, rows.count - 1)] * rows.inputs + block * BLOCK, BLOCK, x);
      const dots::Block rounded(x);
      std::memcpy(pairs[lane], rounded.values, sizeof rounded.values);
      into[PAIRS * vectors * LANES + lane] = rounded.scale;
    }
    for (int64_t pair = 0; pair < PAIRS; pair += LANES)
      at::vec::transpose_mxn<float, LANES, LANES>(pairs[0] + pair, PAIRS, into + pair * vectors * LANES, vectors * LANES);
  }

  // As [tile, block, output, pair], less their zero points.
  void unpack(const Matrix& matrix, int64_t first, int64_t count, const float* zeros, Words* pairs) const {
    using Shorts = int16_t __attribute__((vector_size(4 * LANES)));
    constexpr int64_t EACH = PAIRS / LANES;
    for (int64_t output = 0; output < parts_of(count, TILE) * TILE; output++) {
      const int64_t own = std::min(output, count - 1);
      const uint8_t* codes = (const uint8_t*)matrix.row(first + own);
      Words* into = pairs + (output / TILE * blocks * TILE + output % TILE) * EACH;
      for (int64_t block = 0; block < blocks; block++, into += TILE * EACH) {
        const int16_t zero = zeros[own * matrix.groups() + dots::group_of(block * BLOCK)];
#pragma GCC unroll 2
        for (int64_t i = 0; i < EACH; i++, codes += stored_size(2 * LANES)) {
          const Words both = BITS == 4 ? (words_of(codes) | words_of(codes) << 12) & 0xF000F : shorts_of(codes);
          into[i] = (Words)((Shorts)both - zero);
        }
      }
    }
  }

  template <int64_t V>
  void multiply(int64_t row, const int32_t* pairs, const float* scales, int64_t groups, int64_t count,
                Floats (*totals)[VECTORS], Prefetch& ahead) const {
    if constexpr (V > 1)
      if (vectors_from(row) < V) return multiply<V - 1>(row, pairs, scales, groups, count, totals, ahead);
    const int64_t stripe = parts_of(blocks, parts_of(blocks * LINES * V * sizeof(Words), STRIPE_BYTES));
    for (int64_t first = 0; first < blocks; first += stripe)
      for (int64_t tile = 0; tile < count; tile += TILE)
        for (int64_t block = first; block < std::min(first + stripe, blocks); block++, ahead.address += ahead.stride) {
          __builtin_prefetch((const void*)ahead.address, 0, 2);
          const Words* x = panel(row) + block * LINES * V;
          const int32_t* codes = pairs + (tile * blocks + block * TILE) * PAIRS;
          Words sums[TILE][V], inputs[V];
#pragma GCC unroll 16
          for (int64_t pair = 0; pair < PAIRS; pair++) {
#pragma GCC unroll 4
            for (int64_t v = 0; v < V; v++) inputs[v] = dots::in_register(x[pair * V + v]);
#pragma GCC unroll 16
            for (int64_t i = 0; i < TILE * V; i++) {
              Words& sum = sums[i / V][i % V];
              sum = dots::in_register(dots::add_pairs(pair ? sum : Words{}, codes[i / V * PAIRS + pair] - Words{}, inputs[i % V]));
            }
          }
#pragma GCC unroll 16
          for (int64_t i = 0; i < TILE * V; i++) {
            const int64_t o = tile + i / V, v = i % V;
            const Floats scale = scales[o * groups + dots::group_of(block * BLOCK)] * (Floats)x[PAIRS * V + v];
            totals[o][v] = dots::fmadd(__builtin_convertvector(sums[i / V][v], Floats), scale, totals[o][v]);
          }
        }
  }

  void store(const Matrix& matrix, int64_t first_row, int64_t output, int64_t count, Floats (*totals)[VECTORS]) const {
    for (int64_t v = 0; v < vectors_from(first_row); v++) {
      float sums[LANES][OUTPUTS];
      for (int64_t o = 0; o < count; o += LANES)
        at::vec::transpose_mxn<float, LANES, LANES>((const float*)&totals[o][v], PANEL_ROWS, sums[0] + o, OUTPUTS);
      for (int64_t lane = 0; lane < LANES && first_row + v * LANES + lane < rows.count; lane++)
        matrix.store(rows.places[first_row + v * LANES + lane], output, count, sums[lane]);
    }
  }
};

}  // namespace
#endif
