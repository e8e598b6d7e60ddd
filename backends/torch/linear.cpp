// out = x @ weight.T + bias on a CPU, with sums in float32, for up to three weights that share x. It follows rounded.cpp.
//
// BLAS first copies the weight into a layout of its own, which for a few rows costs more than the product. Here the
// weight is read where it lies, and the next part of it is fetched from memory while this part is multiplied.

#include <omp.h>

#include <numeric>

namespace {

// With no more rows than this, the memory sets the pace.
constexpr int64_t FEW_ROWS = 4;
// Fewer multiplications, as in a router, take less time than waking a thread does.
constexpr int64_t LEAST_SHARED_WORK = 1 << 14;

template <int64_t STREAMS, int64_t ROWS>
inline void multiply_floats(const Reader* readers, const float* x, int64_t inputs, float (*out)[ROWS]) {
  constexpr int64_t AHEAD_BYTES = 1024;
  const int64_t width = whole_runs(inputs), runs = inputs / RUN;
  Vec sums[STREAMS][ROWS];
#pragma GCC unroll 16
  for (int64_t i = 0; i < STREAMS * ROWS; i++) sums[i / ROWS][i % ROWS] = Vec(0.0f);
  const auto add = [&](int64_t s, int64_t run, Run weights) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int64_t row = 0; row < ROWS; row++) {
      const float* own = x + row * width + run * RUN;
      sums[s][row] = at::vec::fmadd(weights.first, Vec::loadu(own), sums[s][row]);
      sums[s][row] = at::vec::fmadd(weights.second, Vec::loadu(own + LANES), sums[s][row]);
    }
  };
  for (int64_t run = 0; run < runs; run++)
#pragma GCC unroll 4
    for (int64_t s = 0; s < STREAMS; s++) {
      if (sizeof(Stored) < 4) __builtin_prefetch((const char*)(readers[s].stored + run * RUN) + AHEAD_BYTES);
      add(s, run, readers[s].read(run));
    }
  if (BITS == 0 && inputs % RUN)
#pragma GCC unroll 4
    for (int64_t s = 0; s < STREAMS; s++) add(s, runs, readers[s].rest(inputs));
#pragma GCC unroll 16
  for (int64_t i = 0; i < STREAMS * ROWS; i++)
    out[i / ROWS][i % ROWS] = at::vec::vec_reduce_all<float>(std::plus<Vec>(), sums[i / ROWS][i % ROWS]);
}

// A processor fetches several streams that lie far apart more quickly than one.
class FewRows {
 public:
  explicit FewRows(const Rows& rows) : rows(rows) {
    const int64_t width = whole_runs(rows.inputs), each = IS_INTEGER ? dots::Row::bytes(rows.inputs) / sizeof(float) : 0;
    float* memory = scratch<1>(rows.count * (each + width));
    x = memory + rows.count * each;
    for (int64_t row = 0; row < rows.count; row++) {
      rows.read(row, x + row * width);
      if constexpr (IS_INTEGER) rounded[row] = dots::Row::of(x + row * width, rows.inputs, memory + row * each);
    }
  }

  // The matrix is a copy, since the compiler would read one behind a reference again after each store of a vector.
  template <int64_t ROWS = FEW_ROWS>
  void compute(const Matrix matrix, int64_t first, int64_t stop) const {
    if constexpr (ROWS > 1)
      if (rows.count < ROWS) return compute<ROWS - 1>(matrix, first, stop);
    constexpr int64_t STREAMS = LANES * 2 >= ROWS * 8 ? 4 : 2, AT_ONCE = 16;
    const int64_t apart = parts_of(stop - first, STREAMS), groups = matrix.groups(), ranges = AT_ONCE * groups + 2 * LANES;
    float *scales = scratch<0>(2 * STREAMS * ranges), *offsets = scales + STREAMS * ranges;
    if (IS_INTEGER) std::fill_n(scales, 2 * STREAMS * ranges, 0.0f);
    for (int64_t step = 0; step < apart; step++) {
      std::conditional_t<IS_INTEGER, dots::Weights, Reader> weights[STREAMS];
      int64_t outputs[STREAMS];
#pragma GCC unroll 4
      for (int64_t s = 0; s < STREAMS; s++) {
        // The last stream may repeat some outputs of the one before.
        outputs[s] = std::min(first + s * apart, stop - apart) + step;
        const int64_t at = s * ranges + step % AT_ONCE * groups;
        if (BITS && step % AT_ONCE == 0)
          matrix.read_ranges(outputs[s], std::min(AT_ONCE, apart - step), scales + at, offsets + at);
        weights[s] = {matrix.row(outputs[s]), scales + at, offsets + at};
      }
      float sums[STREAMS][ROWS];
      multiply<STREAMS, ROWS>(weights, sums);
#pragma GCC unroll 16
      for (int64_t i = 0; i < STREAMS * ROWS; i++)
        matrix.store(rows.places[i % ROWS], outputs[i / ROWS], 1, &sums[i / ROWS][i % ROWS]);
    }
  }

 private:
  const Rows rows;
  float* x;
  dots::Row rounded[FEW_ROWS];

  template <int64_t STREAMS, int64_t ROWS, typename Weights>
  void multiply(const Weights* weights, float (*sums)[ROWS]) const {
    if constexpr (IS_INTEGER) dots::multiply<STREAMS, ROWS>(weights, rounded, rows.inputs, sums);
    else multiply_floats<STREAMS, ROWS>(weights, x, rows.inputs, sums);
  }
};

// For more rows, a vector is a run of quads. Each quad holds four neighbouring inputs of one row of x, and meets the
// same four of a weight row. So x needs no transposing, and the sums of four weight rows fold into four outputs.
constexpr int64_t VECTOR_ROWS = LANES / QUAD;
// A panel is the rows of x that are multiplied at once. Its sums with four weight rows fill most of the registers.
constexpr int64_t PANEL_VECTORS = LANES == 8 ? 3 : 4, PANEL_ROWS = PANEL_VECTORS * VECTOR_ROWS;
// A block is the weight rows that all panels share.
constexpr int64_t SMALLEST_BLOCK = 16, LARGEST_BLOCK = 48;
// A band is the panels that stay in the second cache while the whole weight passes.
constexpr int64_t BAND_BYTES = 512 << 10, FEWEST_BAND_ROWS = 64;

// Four values in every quad.
inline Vec repeated(const float* four) {
#if defined(CPU_CAPABILITY_AVX512)
  return _mm512_broadcast_f32x4(_mm_loadu_ps(four));
#elif defined(CPU_CAPABILITY_AVX2)
  return _mm256_broadcast_ps((const __m128*)four);
#else
  float lanes[LANES];
  for (int64_t lane = 0; lane < LANES; lane++) lanes[lane] = four[lane % QUAD];
  return Vec::loadu(lanes);
#endif
}

// Adds the products of a panel's stripe and four weight rows to `totals`.
template <int64_t VECTORS>
void multiply(int64_t vectors, const Vec* x, const float* const* weights, int64_t quads, Vec* totals, Prefetch ahead) {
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

// Some rows of x, laid out for products with any number of weights.
class Band {
 public:
  explicit Band(const Rows& rows) : rows(rows), width(whole_runs(rows.inputs)), quads(width / QUAD) {
    laid_out = scratch<1>(parts_of(rows.count, VECTOR_ROWS) * VECTOR_ROWS * width);
    fill_panels();
  }

  void compute(const Matrix& matrix, int64_t first, int64_t stop) const {
    const int64_t panels = parts_of(rows.count, PANEL_ROWS), block = std::min(SMALLEST_BLOCK * panels, LARGEST_BLOCK);
    for (int64_t output = first; output < stop; output += block) {
      // All panels together fetch the next block, in the time that they take over this one.
      const int64_t stride = output + block < stop ? parts_of(stored_size(QUAD * QUAD) * sizeof(Stored), panels) : 0;
      Prefetch ahead{uintptr_t(matrix.row(std::min(output + block, stop - 1))), uintptr_t(stride)};
      const int64_t count = std::min(block, stop - output);
      const float* weights = as_floats(matrix, output, count);
      for (int64_t row = 0; row < rows.count; row += PANEL_ROWS) compute_block(matrix, weights, row, output, count, ahead);
    }
  }

 private:
  const Rows rows;
  const int64_t width, quads;
  float* laid_out;

  int64_t vectors_from(int64_t row) const { return std::min(PANEL_VECTORS, parts_of(rows.count - row, VECTOR_ROWS)); }

  // Each panel becomes [quad, row, 4]. Its last vector is filled up with the last row, whose sums are dropped.
  void fill_panels() const {
    float* line = scratch<0>(width);
    for (int64_t first = 0; first < rows.count; first += PANEL_ROWS) {
      const int64_t height = vectors_from(first) * VECTOR_ROWS;
      for (int64_t row = 0; row < height; row++) {
        rows.read(std::min(first + row, rows.count - 1), line);
        for (int64_t quad = 0; quad < quads; quad++)
          std::memcpy(laid_out + first * width + (quad * height + row) * QUAD, line + quad * QUAD, QUAD * sizeof(float));
      }
    }
  }

  // A block of the weight as [count, width], which all panels then share. It is a copy unless it is that already.
  const float* as_floats(const Matrix& matrix, int64_t output, int64_t count) const {
    if (std::is_same_v<Stored, float> && width == rows.inputs) return reinterpret_cast<const float*>(matrix.row(output));
    const int64_t groups = matrix.groups(), runs = rows.inputs / RUN;
    float *scales = scratch<0>(2 * whole_runs(count * groups)), *offsets = scales + whole_runs(count * groups);
    float* block = scratch<2>(count * width);
    if (BITS) matrix.read_ranges(output, count, scales, offsets);
    for (int64_t row = 0; row < count; row++) {
      const Reader reader{matrix.row(output + row), scales + row * groups, offsets + row * groups};
      Run* into = reinterpret_cast<Run*>(block + row * width);
      for (int64_t run = 0; run < runs; run++) into[run] = reader.read(run);
      if (BITS == 0 && width > rows.inputs) into[runs] = reader.rest(rows.inputs);
    }
    return block;
  }

  void compute_block(
      const Matrix& matrix, const float* block, int64_t first_row, int64_t first_output, int64_t count, Prefetch& ahead) const {
    const Vec* panel = reinterpret_cast<const Vec*>(laid_out + first_row * width);
    const int64_t vectors = vectors_from(first_row), tiles = parts_of(count, QUAD);
    const int64_t stripe = parts_of(quads, parts_of(quads * vectors * sizeof(Vec), STRIPE_BYTES));
    Vec totals[LARGEST_BLOCK / QUAD][PANEL_VECTORS];
    std::fill_n(totals[0], tiles * PANEL_VECTORS, Vec(0.0f));
    for (int64_t quad = 0; quad < quads; quad += stripe) {
      const int64_t length = std::min(stripe, quads - quad);
      for (int64_t tile = 0; tile < tiles; tile++, ahead.address += length * ahead.stride) {
        const float* weights[QUAD];
        for (int64_t w = 0; w < QUAD; w++) weights[w] = block + std::min(tile * QUAD + w, count - 1) * width + quad * QUAD;
        multiply<PANEL_VECTORS>(vectors, panel + quad * vectors, weights, length, totals[tile], ahead);
      }
    }
    for (int64_t row = 0; row < std::min(PANEL_ROWS, rows.count - first_row); row++) {
      float sums[LARGEST_BLOCK];
      for (int64_t tile = 0; tile < tiles; tile++)
        std::memcpy(sums + tile * QUAD, (const char*)totals[tile] + row * QUAD * sizeof(float), QUAD * sizeof(float));
      matrix.store(rows.places[first_row + row], first_output, count, sums);
    }
  }
};

// Each thread takes one run of all the matrices' outputs.
template <typename Laid>
void multiply_share(const Laid& laid_out, const Matrix* matrices, int64_t count) {
  int64_t outputs = 0;
  for (int64_t m = 0; m < count; m++) outputs += matrices[m].outputs;
  const int64_t share = parts_of(parts_of(outputs, SMALLEST_BLOCK), omp_get_num_threads()) * SMALLEST_BLOCK;
  for (int64_t m = 0, first = omp_get_thread_num() * share; m < count; first -= matrices[m++].outputs) {
    const int64_t own = std::max<int64_t>(first, 0), stop = std::min(first + share, matrices[m].outputs);
    if (own < stop) laid_out.compute(matrices[m], own, stop);
  }
}

// The rows of a band, which is a whole number of panels.
int64_t band_height(int64_t rows, int64_t inputs, int64_t panel, int64_t input_bytes) {
  const int64_t most = std::max(FEWEST_BAND_ROWS, BAND_BYTES / (inputs * input_bytes));
  return parts_of(parts_of(rows, parts_of(rows, most)), panel) * panel;
}

// Floats are laid out by each thread for itself, so that none waits for another. Rounding costs more, and is shared.
void multiply_rows(const Rows& rows, const Matrix* matrices, int64_t count) {
  if (rows.count <= FEW_ROWS) return multiply_share(FewRows(rows), matrices, count);
#if defined(HAS_WORDS)
  if constexpr (IS_INTEGER) {
    const int64_t height = band_height(rows.count, rows.inputs, RoundedBand::PANEL_ROWS, sizeof(int16_t));
    for (int64_t row = 0; row < rows.count; row += height) {
      float* shared;
#pragma omp barrier
#pragma omp single copyprivate(shared)
      shared = scratch<3>(RoundedBand::bytes(height, rows.inputs) / sizeof(float));
      multiply_share(RoundedBand(rows.part(row, height), shared), matrices, count);
    }
    return;
  }
#endif
  const int64_t height = band_height(rows.count, rows.inputs, PANEL_ROWS, sizeof(float));
  for (int64_t row = 0; row < rows.count; row += height) multiply_share(Band(rows.part(row, height)), matrices, count);
}

}  // namespace

#define MATRIX(N) const Stored *stored##N, const Scale *scales##N, const uint8_t *zeros##N, const Value *bias##N, \
    Value *out##N, int64_t outputs##N, int64_t has_zeros##N, int64_t has_bias##N
#define MATRIX_OF(N) Matrix{stored##N, scales##N, has_zeros##N ? zeros##N : nullptr, has_bias##N ? bias##N : nullptr, \
    out##N, outputs##N, inputs}

// All tensors are contiguous, and no size is zero. Of the three matrices, `count` are used. If `expert_count` is not 0,
// the first is a stack of that many, of which `experts` chooses one for each row, or with -1 none.
static void kernel(
    const Value* x, const int64_t* experts, int64_t expert_count, int64_t rows, int64_t inputs, int64_t count,
    int64_t threads, MATRIX(0), MATRIX(1), MATRIX(2)) {
  const Matrix matrices[] = {MATRIX_OF(0), MATRIX_OF(1), MATRIX_OF(2)};
  std::vector<int64_t> places(rows);
  std::iota(places.begin(), places.end(), 0);
  if (expert_count) {
    std::stable_sort(places.begin(), places.end(), [&](int64_t a, int64_t b) { return experts[a] < experts[b]; });
    if (experts[places.back()] >= expert_count) throw std::out_of_range("the router chose an expert that does not exist");
    for (int64_t row = 0; row < rows; row++)
      if (experts[row] < 0) std::fill_n(out0 + row * outputs0, outputs0, Value(0));
  }
  // One token's choices. A thread that takes a whole expert starts fewer streams than one that takes a part of each.
  const auto is_shared = [&](int64_t a, int64_t b) { return experts[a] == experts[b]; };
  if (expert_count && rows % threads == 0 && experts[places[0]] >= 0 &&
      std::adjacent_find(places.begin(), places.end(), is_shared) == places.end()) {
#pragma omp parallel for num_threads(threads)
    for (int64_t row = 0; row < rows; row++)
      FewRows(Rows{x, &places[row], 1, inputs}).compute(matrices[0].expert(experts[places[row]]), 0, outputs0);
    return;
  }
#pragma omp parallel num_threads(count == 1 && rows * inputs * outputs0 < LEAST_SHARED_WORK ? 1 : threads)
  {
    if (!expert_count) multiply_rows(Rows{x, places.data(), rows, inputs}, matrices, count);
    for (int64_t first = 0, stop; expert_count && first < rows; first = stop) {
      const int64_t expert = experts[places[first]];
      for (stop = first + 1; stop < rows && experts[places[stop]] == expert;) stop++;
      if (expert < 0) continue;
      const Matrix own = matrices[0].expert(expert);
      multiply_rows(Rows{x, places.data() + first, stop - first, inputs}, &own, 1);
    }
  }
}
