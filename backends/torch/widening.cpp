// Vectors of floats, and reading narrow numbers as those. Inductor builds without the compiler's own vectorising of loops.

#include <algorithm>
#include <cstring>

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

namespace {

using Vec = at::vec::Vectorized<float>;
constexpr int64_t LANES = Vec::size(), QUAD = 4;
using Fp8 = c10::Float8_e4m3fn;

constexpr int64_t padded(int64_t size) { return (size + LANES - 1) / LANES * LANES; }

#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
#define HAS_WORDS
using Words = int32_t __attribute__((vector_size(4 * LANES)));
using Halves = int16_t __attribute__((vector_size(2 * LANES)));
using Floats = float __attribute__((vector_size(4 * LANES)));

template <typename T>
inline T loaded(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

#if defined(CPU_CAPABILITY_AVX512)
inline Words words_of(const uint8_t* bytes) { return (Words)_mm512_cvtepu8_epi32(loaded<__m128i>(bytes)); }
inline Words words_of(const at::BFloat16* halves) { return (Words)_mm512_cvtepu16_epi32(loaded<__m256i>(halves)); }
inline Words shorts_of(const uint8_t* bytes) { return (Words)_mm512_cvtepu8_epi16(loaded<__m256i>(bytes)); }
inline Halves halves_of(const Fp8* bytes) { return (Halves)_mm256_cvtepi8_epi16(loaded<__m128i>(bytes)); }
inline Vec from_float16(Halves halves) { return _mm512_cvtph_ps((__m256i)halves); }
#else
inline Words words_of(const uint8_t* bytes) { return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)bytes)); }
inline Words words_of(const at::BFloat16* halves) { return (Words)_mm256_cvtepu16_epi32(loaded<__m128i>(halves)); }
inline Words shorts_of(const uint8_t* bytes) { return (Words)_mm256_cvtepu8_epi16(loaded<__m128i>(bytes)); }
inline Halves halves_of(const Fp8* bytes) { return (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)bytes)); }
inline Vec from_float16(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }
#endif

inline Vec as_floats(Words words) { return __builtin_convertvector(words, Floats); }
inline Vec widened(const uint8_t* from) { return as_floats(words_of(from)); }
inline Vec widened(const at::BFloat16* from) { return (Floats)(words_of(from) << 16); }
inline Vec widened(const at::Half* from) { return from_float16(loaded<Halves>(from)); }
// e4m3 is float16 with a shorter exponent, and so 256 times too small once its bits are moved over.
inline Vec widened(const Fp8* from) { return from_float16(halves_of(from) << 7 & int16_t(0xBF80)) * Vec(256.0f); }
#else
template <typename T>
inline Vec widened(const T* from) {
  float lanes[LANES];
  std::copy_n(from, LANES, lanes);
  return Vec::loadu(lanes);
}
#endif

// In each quad of lanes, the sums of that quad of a, b, c and d.
#if defined(CPU_CAPABILITY_AVX512)
inline Vec folded(Vec a, Vec b, Vec c, Vec d) {
  const auto pairs = [](Vec p, Vec q) {
    return Vec(_mm512_shuffle_ps(p, q, 0x88)) + Vec(_mm512_shuffle_ps(p, q, 0xDD));
  };
  return pairs(pairs(a, b), pairs(c, d));
}
#elif defined(CPU_CAPABILITY_AVX2)
inline Vec folded(Vec a, Vec b, Vec c, Vec d) {
  const auto pairs = [](Vec p, Vec q) {
    return Vec(_mm256_shuffle_ps(p, q, 0x88)) + Vec(_mm256_shuffle_ps(p, q, 0xDD));
  };
  return pairs(pairs(a, b), pairs(c, d));
}
#else
inline Vec folded(Vec a, Vec b, Vec c, Vec d) {
  float given[QUAD][LANES], lanes[LANES] = {};
  a.store(given[0]), b.store(given[1]), c.store(given[2]), d.store(given[3]);
  for (int64_t lane = 0; lane < LANES; lane++)
    for (int64_t i = 0; i < QUAD; i++) lanes[lane] += given[lane % QUAD][lane - lane % QUAD + i];
  return Vec::loadu(lanes);
}
#endif

// For x up to 0, within two roundings. It is 0 from -87 down, and keeps a NaN.
inline Vec exp_of_negative(Vec x) {
#if defined(HAS_WORDS)
  // Adding this leaves the nearest whole number in the low bits.
  const Vec shift(0x1.8p23f), shifted = at::vec::fmadd(x, Vec(1.44269504f), shift), whole = shifted - shift;
  const Vec rest = at::vec::fmadd(whole, Vec(2.12194440e-4f), at::vec::fmadd(whole, Vec(-0.693359375f), x));
  Vec sum(1.0f / 720);
#pragma GCC unroll 6
  for (float factor : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) sum = at::vec::fmadd(sum, rest, Vec(factor));
  const Floats power = (Floats)(((Words)Floats(shifted) + 127) << 23);
  return (Floats)((Words)(Floats(sum) * power) & ~(Floats(x) < -87.0f));
#else
  return x.exp();
#endif
}

// Left to itself, the compiler loads a value again for each use.
inline Vec in_register(Vec value) {
#if defined(HAS_WORDS)
  Floats held = value;
  asm("" : "+v"(held));
  return held;
#endif
  return value;
}

inline Vec widened(const float* from) { return Vec::loadu(from); }

template <typename T>
inline void widen(const T* from, int64_t count, float* into) {
  int64_t i = 0;
  for (; i + LANES <= count; i += LANES) widened(from + i).store(into + i);
  for (; i < count; i++) into[i] = float(from[i]);
}

}  // namespace
