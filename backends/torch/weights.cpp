// How linear.cpp reads a weight as floats, whatever it holds. `ir/packed.py` describes codes.
// In front of this file, products.py puts widening.cpp, the types Value, Stored and Scale, and the constants BITS and GROUP.
// BITS is 0 for a weight that is not packed, and GROUP is 0 if each output has one scale.

namespace {

// A run is the inputs that are read at once. Two inputs that share a word are cheapest to take apart with all the
// even ones in the first vector and the odd ones in the second. The inputs of x are then put in that order too.
constexpr int64_t RUN = 2 * LANES;
constexpr bool IS_PAIRED = BITS == 4 || std::is_same_v<Stored, at::BFloat16>;
constexpr int64_t input_at(int64_t place) { return IS_PAIRED ? place % LANES * 2 + place / LANES : place; }
constexpr int64_t stored_size(int64_t inputs) { return BITS == 4 ? inputs / 2 : inputs; }
// Packed inputs come in multiples of 32 with one scale, so that many runs need it fetched only once.
constexpr int64_t SHARING_RUNS = BITS ? 32 / RUN : 1;
static_assert(SHARING_RUNS > 0 && GROUP % (SHARING_RUNS * RUN) == 0);

struct Run {
  Vec first, second;
};

inline Run read_run(const Stored* from, float scale, float offset) {
  const auto scaled = [&](Vec held) { return BITS ? at::vec::fmadd(held, Vec(scale), Vec(offset)) : held; };
  if constexpr (!IS_PAIRED) return {scaled(widened(from)), scaled(widened(from + LANES))};
#if defined(HAS_WORDS)
  if constexpr (BITS == 0) return {(Floats)(loaded<Words>(from) << 16), (Floats)(loaded<Words>(from) & -65536)};
  const Words pairs = words_of(reinterpret_cast<const uint8_t*>(from));
#if defined(CPU_CAPABILITY_AVX512)
  const Vec table = scaled(Vec::arange(0.0f, 1.0f));
  return {_mm512_permutexvar_ps((__m512i)pairs, table), _mm512_permutexvar_ps((__m512i)(pairs >> 4), table)};
#else
  return {scaled(as_floats(pairs & 15)), scaled(as_floats(pairs >> 4))};
#endif
#else
  float run[RUN];
  for (int64_t place = 0; place < RUN; place++) {
    const int64_t input = input_at(place);
    run[place] = BITS ? uint8_t(from[input / 2]) >> input % 2 * 4 & 15 : float(from[input]);
  }
  return {scaled(Vec::loadu(run)), scaled(Vec::loadu(run + LANES))};
#endif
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
  float with_bias(float sum, int64_t output) const { return bias ? sum + float(bias[output]) : sum; }

  Matrix expert(int64_t index) const {
    const int64_t first = index * outputs * groups();
    return {row(index * outputs), scales + first, zeros ? zeros + first : nullptr, bias, out, outputs, inputs};
  }

  // The scale and the offset of each group of some outputs. Both arrays have room for whole vectors.
  void read_ranges(int64_t output, int64_t count, float* scale, float* offset) const {
    const int64_t first = output * groups(), size = count * groups();
    const Vec middle(std::is_same_v<Stored, Fp8> ? 0 : (1 << BITS) / 2);
    widen(scales + first, size, scale);
    if (zeros) widen(zeros + first, size, offset);
    for (int64_t i = 0; i < size; i += LANES)
      (Vec::loadu(scale + i) * (zeros ? Vec::loadu(offset + i) : middle)).neg().store(offset + i);
    // So that the next outputs' are there in time, which a few bytes for each row would not be.
    for (int64_t i = size; i < 2 * size; i += 64 / sizeof(Scale)) __builtin_prefetch(scales + first + i);
    for (int64_t i = size; zeros && i < 2 * size; i += 64) __builtin_prefetch(zeros + first + i);
  }
};

// One output's weights, run by run.
struct Reader {
  const Stored* stored;
  const float *scale, *offset;

  // A run, or a later one of those that share its scale.
  Run read(uint64_t run, int64_t later = 0) const {
    const uint64_t group = GROUP ? run / std::max<uint64_t>(GROUP / RUN, 1) : 0;
    return read_run(stored + (run + later) * stored_size(RUN), BITS ? scale[group] : 0, BITS ? offset[group] : 0);
  }

  // The inputs after the last whole run, filled up with zeros.
  Run rest(int64_t inputs) const {
    Stored padded[RUN] = {};
    std::copy_n(stored + inputs / RUN * RUN, inputs % RUN, padded);
    return read_run(padded, 0, 0);
  }
};

}  // namespace
