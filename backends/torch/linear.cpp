// out = x @ weight.T + bias on a CPU, with sums in float32, for up to three weights that share x. It follows weights.cpp.
//
// BLAS first copies the weight into a layout of its own, which for a few rows costs more than the product. Here the
// weight is read where it lies, and the next part of it is fetched from memory while this part is multiplied.

#include <omp.h>

#include <numeric>
#include <vector>

namespace {

constexpr int64_t parts_of(int64_t size, int64_t part) { return (size + part - 1) / part; }
constexpr int64_t whole_runs(int64_t inputs) { return parts_of(inputs, RUN) * RUN; }

// Memory that a thread keeps from call to call.
template <int USE>
float* scratch(int64_t floats) {
  static thread_local std::vector<Vec> kept;
  kept.resize(std::max<size_t>(kept.size(), parts_of(floats, LANES)));
  return reinterpret_cast<float*>(kept.data());
}

// Some rows of x. `places` has the number of each, in x and in the results.
struct Rows {
  const Value* x;
  const int64_t* places;
  int64_t count, inputs;

  // One of them as whole runs of floats, in the order in which a weight's are read.
  void read(int64_t row, float* __restrict into) const {
    const Value* from = x + places[row] * inputs;
    int64_t first = 0;
    for (; first + RUN <= inputs; first += RUN) {
      std::pair run{widened(from + first), widened(from + first + LANES)};
      if (IS_PAIRED) run = at::vec::deinterleave2(run.first, run.second);
      run.first.store(into + first);
      run.second.store(into + first + LANES);
    }
    for (int64_t place = 0; first < inputs && place < RUN; place++)
      into[first + place] = first + input_at(place) < inputs ? float(from[first + input_at(place)]) : 0;
  }
};

// With no more rows than this, the memory sets the pace.
constexpr int64_t FEW_ROWS = 4;

// A processor fetches several streams that lie far apart more quickly than one.
template <int64_t ROWS>
void multiply_streams(const Matrix& matrix, const Rows& rows, const float* x, int64_t first, int64_t stop) {
  if constexpr (ROWS > 1)
    if (rows.count < ROWS) return multiply_streams<ROWS - 1>(matrix, rows, x, first, stop);
  constexpr int64_t STREAMS = LANES * 2 >= ROWS * 8 ? 4 : 2, AT_ONCE = 16, AHEAD_BYTES = 1024;
  const int64_t apart = parts_of(stop - first, STREAMS), width = whole_runs(rows.inputs), runs = rows.inputs / RUN;
  const int64_t groups = matrix.groups(), ranges = AT_ONCE * groups;
  float *scales = scratch<0>(2 * STREAMS * ranges), *offsets = scales + STREAMS * ranges;
  for (int64_t step = 0; step < apart; step++) {
    Reader readers[STREAMS];
    int64_t outputs[STREAMS];
    Vec sums[STREAMS][ROWS];
#pragma GCC unroll 4
    for (int64_t s = 0; s < STREAMS; s++) {
      // The last stream may repeat some outputs of the one before.
      outputs[s] = std::min(first + s * apart, stop - apart) + step;
      const int64_t at = s * ranges + step % AT_ONCE * groups;
      if (BITS && step % AT_ONCE == 0)
        matrix.read_ranges(outputs[s], std::min(AT_ONCE, apart - step), scales + at, offsets + at);
      readers[s] = {matrix.row(outputs[s]), scales + at, offsets + at};
    }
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
    for (int64_t run = 0; run < runs; run += SHARING_RUNS)
#pragma GCC unroll 4
      for (int64_t s = 0; s < STREAMS; s++) {
        if (BITS) __builtin_prefetch((const char*)(readers[s].stored + run * stored_size(RUN)) + AHEAD_BYTES);
#pragma GCC unroll 4
        for (int64_t later = 0; later < SHARING_RUNS; later++) add(s, run + later, readers[s].read(run, later));
      }
    if (BITS == 0 && rows.inputs % RUN)
#pragma GCC unroll 4
      for (int64_t s = 0; s < STREAMS; s++) add(s, runs, readers[s].rest(rows.inputs));
#pragma GCC unroll 16
    for (int64_t i = 0; i < STREAMS * ROWS; i++) {
      const float sum = at::vec::vec_reduce_all<float>([](Vec a, Vec b) { return a + b; }, sums[i / ROWS][i % ROWS]);
      matrix.out[rows.places[i % ROWS] * matrix.outputs + outputs[i / ROWS]] = matrix.with_bias(sum, outputs[i / ROWS]);
    }
  }
}

// For more rows, a vector is a run of quads. Each quad holds four neighbouring inputs of one row of x, and meets the
// same four of a weight row. So x needs no transposing, and the sums of four weight rows fold into four outputs.
constexpr int64_t QUAD = 4, VECTOR_ROWS = LANES / QUAD;
// A panel is the rows of x that are multiplied at once. Its sums with four weight rows fill most of the registers.
constexpr int64_t PANEL_VECTORS = LANES == 8 ? 3 : 4, PANEL_ROWS = PANEL_VECTORS * VECTOR_ROWS;
// A stripe is the inputs of a panel that stay in the first cache while a block of weight rows passes.
constexpr int64_t STRIPE_BYTES = 20 << 10, SMALLEST_BLOCK = 16, LARGEST_BLOCK = 48;
// A band is the panels that stay in the second cache while the whole weight passes.
constexpr int64_t BAND_BYTES = 512 << 10, FEWEST_BAND_ROWS = 64;

// repeated: four values in every quad. folded: in each quad, the sums of that quad of a, b, c and d.
#if defined(CPU_CAPABILITY_AVX512)
inline Vec repeated(const float* four) { return _mm512_broadcast_f32x4(_mm_loadu_ps(four)); }
inline Vec folded(Vec a, Vec b, Vec c, Vec d) {
  const auto pairs = [](Vec p, Vec q) {
    return Vec(_mm512_shuffle_ps(p, q, 0x88)) + Vec(_mm512_shuffle_ps(p, q, 0xDD));
  };
  return pairs(pairs(a, b), pairs(c, d));
}
#elif defined(CPU_CAPABILITY_AVX2)
inline Vec repeated(const float* four) { return _mm256_broadcast_ps((const __m128*)four); }
inline Vec folded(Vec a, Vec b, Vec c, Vec d) { return _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d)); }
#else
inline Vec repeated(const float* four) {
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

// Asks for memory a little at each turn of the inner loop. An address that is not mapped does no harm.
struct Prefetch {
  uintptr_t address, stride;
};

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
    if (rows.count > FEW_ROWS) fill_panels();
    else for (int64_t row = 0; row < rows.count; row++) rows.read(row, laid_out + row * width);
  }

  void compute(const Matrix& matrix, int64_t first, int64_t stop) const {
    if (rows.count <= FEW_ROWS) return multiply_streams<FEW_ROWS>(matrix, rows, laid_out, first, stop);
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
      Value* to = matrix.out + rows.places[first_row + row] * matrix.outputs + first_output;
      if (matrix.bias) for (int64_t i = 0; i < count; i++) to[i] = matrix.with_bias(sums[i], first_output + i);
      else std::copy_n(sums, count, to);
    }
  }
};

// Each thread takes one run of all the matrices' outputs, and lays x out for itself, so that none waits for another.
void multiply_share(const Rows& rows, const Matrix* matrices, int64_t count) {
  int64_t outputs = 0;
  for (int64_t m = 0; m < count; m++) outputs += matrices[m].outputs;
  const int64_t share = parts_of(parts_of(outputs, SMALLEST_BLOCK), omp_get_num_threads()) * SMALLEST_BLOCK;
  const int64_t most_rows = std::max(FEWEST_BAND_ROWS, BAND_BYTES / int64_t(rows.inputs * sizeof(float)));
  const int64_t height = parts_of(parts_of(rows.count, parts_of(rows.count, most_rows)), PANEL_ROWS) * PANEL_ROWS;
  for (int64_t row = 0; row < rows.count && omp_get_thread_num() * share < outputs; row += height) {
    const Band band(Rows{rows.x, rows.places + row, std::min(height, rows.count - row), rows.inputs});
    for (int64_t m = 0, first = omp_get_thread_num() * share; m < count; first -= matrices[m++].outputs) {
      const int64_t own = std::max<int64_t>(first, 0), stop = std::min(first + share, matrices[m].outputs);
      if (own < stop) band.compute(matrices[m], own, stop);
    }
  }
}

}  // namespace

#define MATRIX(N) const Stored *stored##N, const Scale *scales##N, const uint8_t *zeros##N, const Value *bias##N, \
    Value *out##N, int64_t outputs##N, int64_t has_zeros##N, int64_t has_bias##N
#define MATRIX_OF(N) Matrix{stored##N, scales##N, has_zeros##N ? zeros##N : nullptr, has_bias##N ? bias##N : nullptr, \
    out##N, outputs##N, inputs}

// All tensors are contiguous, and no size is zero. Of the three matrices, `count` are used. If `expert_count` is not 0,
// the first is a stack of that many, of which `experts` chooses one for each row, or with -1 none.
extern "C" void kernel(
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
#pragma omp parallel num_threads(threads)
  {
    if (!expert_count) multiply_share(Rows{x, places.data(), rows, inputs}, matrices, count);
    for (int64_t first = 0, stop; expert_count && first < rows; first = stop) {
      const int64_t expert = experts[places[first]];
      for (stop = first + 1; stop < rows && experts[places[stop]] == expert;) stop++;
      if (expert < 0) continue;
      const Matrix own = matrices[0].expert(expert);
      multiply_share(Rows{x, places.data() + first, stop - first, inputs}, &own, 1);
    }
  }
}
