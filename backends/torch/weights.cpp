// The operands of linear.cpp: rows of inputs, and a weight, whatever it holds. `ir/packed.py` describes codes.
// In front of this file, products.py puts widening.cpp, dots.cpp, the types Value, Stored and Scale, and the constants
// BITS and GROUP. BITS is 0 for a weight that is not packed, and GROUP is 0 if each output has one scale.

#include <vector>

namespace {

// A run is the inputs that are read at once. Two inputs that share a word are cheapest to take apart with all the
// even ones in the first vector and the odd ones in the second. The inputs of x are then put in that order too.
constexpr int64_t RUN = 2 * LANES;
constexpr bool IS_INTEGER = std::is_same_v<Stored, uint8_t>, IS_PAIRED = std::is_same_v<Stored, at::BFloat16>;
constexpr int64_t input_at(int64_t place) { return IS_PAIRED ? place % LANES * 2 + place / LANES : place; }
constexpr int64_t stored_size(int64_t inputs) { return BITS == 4 ? inputs / 2 : inputs; }
constexpr int64_t parts_of(int64_t size, int64_t part) { return (size + part - 1) / part; }
constexpr int64_t whole_runs(int64_t inputs) { return parts_of(inputs, RUN) * RUN; }
static_assert(dots::BLOCK % RUN == 0 && GROUP % dots::BLOCK == 0);
// A stripe is the inputs of some rows that stay in the first cache while a block of the weight passes.
constexpr int64_t STRIPE_BYTES = 20 << 10;

// Memory that a thread keeps from call to call. It only ever holds zeros, or what was put there.
template <int USE>
float* scratch(int64_t floats) {
  struct alignas(64) Line {
    float values[16];
  };
  static thread_local std::vector<Line> kept;
  kept.resize(std::max<size_t>(kept.size(), parts_of(floats, 16)));
  return reinterpret_cast<float*>(kept.data());
}

// Asks for memory a little at each turn of the inner loop. An address that is not mapped does no harm.
struct Prefetch {
  uintptr_t address, stride;
};

struct Run {
  Vec first, second;
};

inline Run read_run(const Stored* from, float scale, float offset) {
  const auto scaled = [&](Vec held) { return BITS ? at::vec::fmadd(held, Vec(scale), Vec(offset)) : held; };
  if constexpr (!IS_PAIRED && BITS != 4) return {scaled(widened(from)), scaled(widened(from + LANES))};
#if defined(HAS_WORDS)
  if constexpr (IS_PAIRED) return {(Floats)(loaded<Words>(from) << 16), (Floats)(loaded<Words>(from) & -65536)};
#endif
  float run[RUN];
  for (int64_t place = 0; place < RUN; place++) {
    const int64_t input = input_at(place);
    run[place] = BITS ? uint8_t(from[input / 2]) >> input % 2 * 4 & 15 : float(from[input]);
  }
  return {scaled(Vec::loadu(run)), scaled(Vec::loadu(run + LANES))};
}

// A weight [outputs, inputs] and what goes with it. A packed one has whole runs. `zeros` and `bias` may be null.
struct Matrix {
  const Stored* stored;
  const Scale* scales;
  const uint8_t* zeros;
  const Value* bias;
  Value* out;
  int64_t outputs, inputs;

  int64_t groups() const { return BITS == 0 ? 0 : GROUP ? inputs / std::max<int64_t>(GROUP, 1) : 1; }
  const Stored* row(int64_t output) const { return stored + output * stored_size(inputs); }

  void store(int64_t place, int64_t output, int64_t count, const float* sums) const {
    Value* to = out + place * outputs + output;
    if (bias) for (int64_t i = 0; i < count; i++) to[i] = sums[i] + float(bias[output + i]);
    else for (int64_t i = 0; i < count; i++) to[i] = sums[i];
  }

  Matrix expert(int64_t index) const {
    const int64_t first = index * outputs * groups();
    return {row(index * outputs), scales + first, zeros ? zeros + first : nullptr, bias, out, outputs, inputs};
  }

  // For each group of some outputs, the scale, and either what is added to a scaled code or the zero point.
  template <bool AS_OFFSETS = true>
  void read_ranges(int64_t output, int64_t count, float* scale, float* offset) const {
    const int64_t first = output * groups(), size = count * groups();
    // Copies, which no store of a vector can change.
    const Scale* scales = this->scales;
    const uint8_t* zeros = this->zeros;
    constexpr float MIDDLE = IS_INTEGER ? (1 << BITS) / 2 : 0;
    int64_t i = 0;
#pragma GCC unroll 2
    for (; i + LANES <= size; i += LANES) {
      const Vec own = widened(scales + first + i), zero = zeros ? widened(zeros + first + i) : Vec(MIDDLE);
      own.store(scale + i);
      (AS_OFFSETS ? (own * zero).neg() : zero).store(offset + i);
      // So that the next outputs' are there in time, which a few bytes for each row would not be.
      __builtin_prefetch(scales + first + size + i);
      if (zeros) __builtin_prefetch(zeros + first + size + i);
    }
    for (; i < size; i++) {
      scale[i] = scales[first + i];
      offset[i] = (zeros ? zeros[first + i] : MIDDLE) * (AS_OFFSETS ? -scale[i] : 1);
    }
  }
};

// One output's weights, run by run.
struct Reader {
  const Stored* stored;
  const float *scale, *offset;

  Run read(int64_t run) const {
    const int64_t group = dots::group_of(run * RUN);
    return read_run(stored + run * stored_size(RUN), BITS ? scale[group] : 0, BITS ? offset[group] : 0);
  }

  // The inputs after the last whole run, filled up with zeros.
  Run rest(int64_t inputs) const {
    Stored filled[RUN] = {};
    std::copy_n(stored + inputs / RUN * RUN, inputs % RUN, filled);
    return read_run(filled, 0, 0);
  }
};

// Some rows of x. `places` has the number of each, in x and in the results.
struct Rows {
  const Value* x;
  const int64_t* places;
  int64_t count, inputs;

  Rows part(int64_t first, int64_t most) const { return {x, places + first, std::min(most, count - first), inputs}; }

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

}  // namespace
