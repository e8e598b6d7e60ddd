// The AVX-512 instructions for which LLVM has no generic operation, under its names for them.

#include <immintrin.h>

#include <algorithm>
#include <cstdint>

using Floats = float __attribute__((vector_size(64)));
using Words = int32_t __attribute__((vector_size(64)));
using Shorts = int16_t __attribute__((vector_size(64)));
using Bytes = int8_t __attribute__((vector_size(64)));
using Halves = int16_t __attribute__((vector_size(32)));

#define LANEWISE(Result, value) \
  Result result; \
  for (unsigned i = 0; i < sizeof result / sizeof result[0]; i++) result[i] = value; \
  return result

extern "C" {
Floats max_ps_512(Floats a, Floats b, int) { LANEWISE(Floats, a[i] > b[i] ? a[i] : b[i]); }
Floats min_ps_512(Floats a, Floats b, int) { LANEWISE(Floats, a[i] < b[i] ? a[i] : b[i]); }
Floats permvar_sf_512(Floats a, Words places) { LANEWISE(Floats, a[places[i] & 15]); }
Floats vpermi2var_ps_512(Floats a, Words places, Floats b) { LANEWISE(Floats, (places[i] & 16 ? b : a)[places[i] & 15]); }
Words pmaddw_d_512(Shorts a, Shorts b) { LANEWISE(Words, int64_t(a[2 * i]) * b[2 * i] + a[2 * i + 1] * b[2 * i + 1]); }
Words vpdpwssd_512(Words sums, Words a, Words b) { return sums + pmaddw_d_512((Shorts)a, (Shorts)b); }
Shorts pmaddubs_w_512(Bytes a, Bytes b) {
  LANEWISE(Shorts, std::clamp(uint8_t(a[2 * i]) * b[2 * i] + uint8_t(a[2 * i + 1]) * b[2 * i + 1], -32768, 32767));
}
Halves mask_vcvtps2ph_512(Floats a, int, Halves others, uint16_t mask) {
  LANEWISE(Halves, mask >> i & 1 ? _cvtss_sh(a[i], _MM_FROUND_TO_NEAREST_INT) : others[i]);
}
}
