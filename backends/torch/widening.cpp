// Reads a vector's worth of narrow numbers as floats. Inductor builds without the compiler's own vectorising of loops.

#include <algorithm>
#include <cstring>

namespace {

using Vec = at::vec::Vectorized<float>;
constexpr int64_t LANES = Vec::size();
using Fp8 = c10::Float8_e4m3fn;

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
inline Halves halves_of(const Fp8* bytes) { return (Halves)_mm256_cvtepi8_epi16(loaded<__m128i>(bytes)); }
inline Vec from_float16(Halves halves) { return _mm512_cvtph_ps((__m256i)halves); }
#else
inline Words words_of(const uint8_t* bytes) { return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)bytes)); }
inline Words words_of(const at::BFloat16* halves) { return (Words)_mm256_cvtepu16_epi32(loaded<__m128i>(halves)); }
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

inline Vec widened(const float* from) { return Vec::loadu(from); }

template <typename T>
inline void widen(const T* from, int64_t count, float* into) {
  int64_t i = 0;
  for (; i + LANES <= count; i += LANES) widened(from + i).store(into + i);
  for (; i < count; i++) into[i] = float(from[i]);
}

}  // namespace
