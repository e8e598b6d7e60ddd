// Integer products of packed weights with a few rows of inputs. `ir/packed.py` describes codes.
// It needs the constants BITS and GROUP and nothing of torch's, so that its code for one processor can be tested on another.
//
// For 8-bit codes, each input is rounded to 16 bits, with a scale for each block of 32.
// For 4-bit codes, 16 bits would take longer than the memory does. So each input gets 8, and every four share a whole
// number that multiplies them. With one scale for 32, as in llama.cpp, a prompt's chunks would show in the logits.

#include <algorithm>
#include <cstdint>
#include <cstring>

#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

namespace {
namespace dots {

#if defined(CPU_CAPABILITY_AVX512)
constexpr int64_t BYTES = 64;
#elif defined(CPU_CAPABILITY_AVX2)
constexpr int64_t BYTES = 32;
#else
constexpr int64_t BYTES = 16;
#endif
using Sums = int32_t __attribute__((vector_size(BYTES)));
using Floats = float __attribute__((vector_size(BYTES)));
using Shorts = int16_t __attribute__((vector_size(BYTES)));
using BytePairs = uint16_t __attribute__((vector_size(BYTES)));
using Bytes = uint8_t __attribute__((vector_size(BYTES)));
using Quad = float __attribute__((vector_size(16)));

// A lane is four bytes of codes.
constexpr int64_t LANES = BYTES / 4, PER_LANE = BITS == 4 ? 8 : 4, PER_VECTOR = LANES * PER_LANE, BLOCK = 32;
// So that both bytes of an input can be signed.
constexpr float LARGEST = 32639;
// Adding this to a float leaves its nearest whole number in the low bits.
constexpr float SHIFT = 0x1.8p23f;

template <typename T>
inline T loaded(const void* from, size_t bytes = sizeof(T)) {
  T value{};
  std::memcpy(&value, from, bytes);
  return value;
}

// Left to itself, the compiler loads a value again for each use, and reorders sums until it runs out of registers.
template <typename T>
inline T in_register(T value) {
#if defined(__AVX2__) && (defined(__AVX512F__) || !defined(CPU_CAPABILITY_AVX512))
  asm("" : "+v"(value));
#endif
  return value;
}

inline Floats fmadd(Floats a, Floats b, Floats c) {
#if defined(CPU_CAPABILITY_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(CPU_CAPABILITY_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__ARM_FEATURE_DOTPROD)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Adds to each lane the products of its two signed halves in `a` and in `b`.
inline Sums add_pairs(Sums sums, Sums a, Sums b) {
#if defined(CPU_CAPABILITY_AVX512) && defined(__AVX512VNNI__)
  return (Sums)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif defined(CPU_CAPABILITY_AVX512)
  return sums + (Sums)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(CPU_CAPABILITY_AVX2)
  return sums + (Sums)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  using Unsigned = uint32_t __attribute__((vector_size(BYTES)));
  return sums + ((Sums)((Unsigned)a << 16) >> 16) * ((Sums)((Unsigned)b << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
}

// In each half of a lane, the products of two small codes and two signed bytes.
inline Shorts byte_pairs(Bytes codes, Bytes x) {
#if defined(CPU_CAPABILITY_AVX512)
  return (Shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)x);
#elif defined(CPU_CAPABILITY_AVX2)
  return (Shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x);
#else
  return ((Shorts)codes & 255) * ((Shorts)((BytePairs)x << 8) >> 8) + ((Shorts)codes >> 8) * ((Shorts)x >> 8);
#endif
}

// The inputs that meet one vector of codes, in the form that this processor multiplies.
struct Inputs {
  Bytes first, second;
  // For 4-bit codes, the whole numbers. For 8-bit codes, each lane's scale.
  Sums factors;
};

#if defined(__ARM_FEATURE_DOTPROD)
// The dot product takes signed bytes, and sums a whole lane. So 8-bit codes lose 128, and meet each input's two bytes apart.
constexpr float TAKEN_FROM_CODES = BITS == 8 ? 128 : 0;
constexpr int64_t SHARING = 8;
using Factor = int32_t;

inline Sums dot(Sums sums, Bytes a, Bytes b) { return vdotq_s32(sums, (int8x16_t)a, (int8x16_t)b); }
inline Sums times(Bytes codes, const Inputs& x) {
  if constexpr (BITS == 4) return dot(dot(Sums{}, codes & 15, x.first), codes >> 4, x.second) * x.factors;
  return dot(dot(Sums{}, codes ^ 128, x.first) * 256, codes ^ 128, x.second);
}
inline void lay_out(const int16_t* values, Inputs& into) {
  for (int64_t i = 0; i < BYTES; i++) into.first[i] = (values[i] + 128) >> 8, into.second[i] = values[i];
}
#else
constexpr float TAKEN_FROM_CODES = 0;
constexpr int64_t SHARING = 4;
using Factor = int16_t;

inline Sums times(Bytes codes, const Inputs& x) {
  const BytePairs pairs = (BytePairs)codes;
  if constexpr (BITS == 4) {
    const Shorts quads = byte_pairs(codes & 15, x.first) + byte_pairs((Bytes)(pairs >> 4) & 15, x.second);
    return add_pairs(Sums{}, (Sums)quads, x.factors);
  }
  return add_pairs(add_pairs(Sums{}, (Sums)(pairs & 255), (Sums)x.first), (Sums)(pairs >> 8), (Sums)x.second);
}
inline void lay_out(const int16_t* values, Inputs& into) {
  Shorts even, odd;
#pragma GCC unroll 32
  for (int64_t i = 0; i < 2 * LANES; i++) even[i] = values[2 * i], odd[i] = values[2 * i + 1];
  into.first = (Bytes)even, into.second = (Bytes)odd;
}
#endif

constexpr auto larger = [](auto a, auto b) { return a > b ? a : b; };
constexpr auto added = [](auto a, auto b) { return a + b; };

// In each of four lanes, the result for all lanes of `x`.
template <typename Vector, typename Join>
inline Quad folded(Vector x, Join join) {
  Quad quads[sizeof x / sizeof(Quad)];
  std::memcpy(quads, &x, sizeof x);
  Quad all = quads[0];
#pragma GCC unroll 4
  for (size_t i = 1; i < sizeof x / sizeof(Quad); i++) all = join(all, quads[i]);
  all = join(all, Quad{all[2], all[3], all[0], all[1]});
  return join(all, Quad{all[1], all[0], all[3], all[2]});
}

// The largest magnitude among some vectors of inputs. It is NaN if one of them is not finite, and never 0.
inline float size_of(const float* x, int64_t count) {
  Floats sizes{}, faults{};
  for (int64_t i = 0; i < count; i += LANES) {
    const Floats part = loaded<Floats>(x + i);
    sizes = larger(sizes, (Floats)((Sums)part & INT32_MAX)), faults += part - part;
  }
  return std::max(folded(sizes, larger)[0], 1e-30f) + folded(faults, added)[0];
}

// A block of inputs in 16 bits.
struct Block {
  int16_t values[BLOCK];
  float scale, sum;

  explicit Block(const float* x) : scale(size_of(x, BLOCK) / LARGEST) {
    using Narrow = int16_t __attribute__((vector_size(BYTES / 2)));
    const float factor = 1 / scale;
    Floats sums{};
#pragma GCC unroll 8
    for (int64_t i = 0; i < BLOCK; i += LANES) {
      const Floats shifted = loaded<Floats>(x + i) * factor + SHIFT;
      const Narrow narrow = __builtin_convertvector((Sums)shifted, Narrow);
      std::memcpy(values + i, &narrow, sizeof narrow);
      sums += shifted - SHIFT;
    }
    sum = folded(sums, added)[0] * scale;
  }
};

constexpr int64_t group_of(int64_t input) { return GROUP ? uint64_t(input) / std::max<uint64_t>(GROUP, 1) : 0; }

// One row of inputs, rounded and laid out for a weight's codes.
struct Row {
  Inputs* vectors;
  // The sum of each group's rounded inputs, for the weights' zero points.
  float* sums;
  // What the products are multiplied by in the end.
  float scale;

  static int64_t vector_count(int64_t inputs) { return (inputs + PER_VECTOR - 1) / PER_VECTOR; }
  static int64_t sum_count(int64_t inputs) { return group_of(inputs - 1) / LANES * LANES + LANES; }
  static int64_t bytes(int64_t inputs) { return vector_count(inputs) * sizeof(Inputs) + sum_count(inputs) * sizeof(float); }

  // `memory` has `bytes(inputs)`, and is aligned for vectors.
  static Row of(const float* x, int64_t inputs, void* memory) {
    std::memset(memory, 0, bytes(inputs));
    Row row{(Inputs*)memory, (float*)((Inputs*)memory + vector_count(inputs)), 1};
    BITS == 4 ? row.round_to_bytes(x, inputs) : row.round_to_shorts(x, inputs);
    return row;
  }

 private:
  void round_to_bytes(const float* x, int64_t inputs) {
    using Whole = int32_t __attribute__((vector_size(16)));
    scale = size_of(x, inputs) / (127 * LARGEST);
    const float inverse = 1 / scale;
    for (int64_t block = 0; block < inputs; block += BLOCK) {
      Quad sum{};
#pragma GCC unroll 8
      for (int64_t i = 0; i < BLOCK; i += 4) {
        const uint64_t at = block + i;
        const auto sizes = [&](int64_t first) { return (Quad)((Whole)loaded<Quad>(x + first) & INT32_MAX); };
        const Quad size = folded(SHARING == 4 ? sizes(at) : larger(sizes(at), sizes(at ^ 4)), larger);
        // Rounded up, so that no byte passes 127.
        const Quad factor = size * (inverse / 127) + 0.51f + SHIFT;
        const Quad bytes = loaded<Quad>(x + at) * inverse / (factor - SHIFT) + SHIFT;
        sum += (bytes - SHIFT) * (factor - SHIFT);
        Inputs& into = vectors[at / PER_VECTOR];
        const int64_t place = at % PER_VECTOR / 2;
        for (int64_t pair = 0; pair < 2; pair++)
          into.first[place + pair] = ((Whole)bytes)[2 * pair], into.second[place + pair] = ((Whole)bytes)[2 * pair + 1];
        const Factor whole = int16_t(((Whole)factor)[0]);
        std::memcpy((Factor*)&into.factors + at % PER_VECTOR / SHARING, &whole, sizeof whole);
      }
      sums[group_of(block)] += folded(sum, added)[0];
    }
  }

  void round_to_shorts(const float* x, int64_t inputs) {
    constexpr int64_t SPAN = std::max(BLOCK, PER_VECTOR);
    for (int64_t first = 0; first < inputs; first += SPAN) {
      int16_t values[SPAN] = {};
      float scales[SPAN / PER_LANE] = {};
      for (int64_t at = 0; at < SPAN && first + at < inputs; at += BLOCK) {
        const Block block(x + first + at);
        std::memcpy(values + at, block.values, sizeof block.values);
        std::fill_n(scales + at / PER_LANE, BLOCK / PER_LANE, block.scale);
        sums[group_of(first + at)] += block.sum;
      }
      for (int64_t at = 0; at < SPAN; at += PER_VECTOR) {
        Inputs& into = vectors[(first + at) / PER_VECTOR];
        lay_out(values + at, into);
        into.factors = loaded<Sums>(scales + at / PER_LANE);
      }
    }
  }
};

// One output's weights. An offset is what is added to a scaled code. Both arrays are followed by a vector of finite numbers.
struct Weights {
  const uint8_t* codes;
  const float *scales, *offsets;

  // That of each lane in a vector of codes.
  Floats scales_at(int64_t vector) const {
    const float* own = scales + group_of(vector * PER_VECTOR);
    if constexpr (GROUP % PER_VECTOR == 0) return *own - Floats{};
#if defined(CPU_CAPABILITY_AVX512)
    constexpr int LANES_EACH = std::max<int64_t>(GROUP / PER_LANE, 1);
    const Sums lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    if constexpr (LANES % LANES_EACH == 0) return _mm512_permutexvar_ps((__m512i)(lanes / LANES_EACH), loaded<Floats>(own));
#elif defined(CPU_CAPABILITY_AVX2)
    if constexpr (2 * GROUP == PER_VECTOR)
      return _mm256_permutevar_ps((__m256)_mm256_set1_pd(loaded<double>(own)), (__m256i)Sums{0, 0, 0, 0, 1, 1, 1, 1});
#endif
    Floats spread;
    for (int64_t lane = 0; lane < LANES; lane++) spread[lane] = scales[group_of((vector * LANES + lane) * PER_LANE)];
    return spread;
  }
};

template <int64_t OUTPUTS, int64_t ROWS>
inline void multiply(const Weights* weights, const Row* rows, int64_t inputs, float (*out)[ROWS]) {
  constexpr int64_t AHEAD_BYTES = 1024, PER_LINE = 64 / BYTES;
  Floats totals[OUTPUTS][ROWS] = {};
  const auto add = [&](int64_t vector, size_t bytes, bool fetches) __attribute__((always_inline)) {
    Inputs x[ROWS];
#pragma GCC unroll 4
    for (int64_t r = 0; r < ROWS; r++) {
      x[r] = rows[r].vectors[vector];
      if (ROWS == 1) x[r] = {in_register(x[r].first), in_register(x[r].second), in_register(x[r].factors)};
    }
#pragma GCC unroll 4
    for (int64_t o = 0; o < OUTPUTS; o++) {
      if (fetches) __builtin_prefetch(weights[o].codes + vector * BYTES + AHEAD_BYTES);
      const Bytes codes = in_register(loaded<Bytes>(weights[o].codes + vector * BYTES, bytes));
      const Floats scales = weights[o].scales_at(vector);
#pragma GCC unroll 4
      for (int64_t r = 0; r < ROWS; r++) {
        const Floats sums = __builtin_convertvector(times(codes, x[r]), Floats);
        totals[o][r] = fmadd(sums, BITS == 4 ? scales : scales * (Floats)x[r].factors, totals[o][r]);
      }
    }
  };
  const int64_t whole = inputs / PER_VECTOR;
  int64_t vector = 0;
  for (; vector + PER_LINE <= whole; vector += PER_LINE)
#pragma GCC unroll 4
    for (int64_t i = 0; i < PER_LINE; i++) add(vector + i, BYTES, i == 0);
  for (; vector < whole; vector++) add(vector, BYTES, true);
  if (PER_VECTOR > BLOCK && inputs % PER_VECTOR) add(whole, inputs % PER_VECTOR * BITS / 8, true);
  for (int64_t i = 0; i < Row::sum_count(inputs); i += LANES)
#pragma GCC unroll 4
    for (int64_t o = 0; o < OUTPUTS; o++) {
      Floats offsets = loaded<Floats>(weights[o].offsets + i);
      if (TAKEN_FROM_CODES) offsets += TAKEN_FROM_CODES * loaded<Floats>(weights[o].scales + i);
#pragma GCC unroll 4
      for (int64_t r = 0; r < ROWS; r++) totals[o][r] = fmadd(offsets, loaded<Floats>(rows[r].sums + i), totals[o][r]);
    }
#pragma GCC unroll 16
  for (int64_t i = 0; i < OUTPUTS * ROWS; i++)
    out[i / ROWS][i % ROWS] = folded(totals[i / ROWS][i % ROWS], added)[0] * rows[i % ROWS].scale;
}

}  // namespace dots
}  // namespace
