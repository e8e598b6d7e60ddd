// One function for each op of an expression, under the op's name. printer.py writes the calls.

#include <cmath>

namespace {

// What an expression reads at run time, so that layers which differ only in these share a build.
struct Constants {
  const int64_t* numbers;
  const int64_t* int_tables;
  const float* float_tables;
};

namespace op {

using std::abs, std::cos, std::exp, std::exp2, std::floor, std::fmod, std::log, std::log1p, std::log2, std::sin;
using std::sqrt;

inline bool logical_and(bool a, bool b) { return a & b; }
inline bool logical_or(bool a, bool b) { return a | b; }
inline bool logical_not(bool a) { return !a; }
template <typename T> bool lt(T a, T b) { return a < b; }
template <typename T> bool le(T a, T b) { return a <= b; }
template <typename T> bool eq(T a, T b) { return a == b; }
template <typename T> T where(bool condition, T a, T b) { return condition ? a : b; }
// As in torch, a NaN wins.
template <typename T> T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <typename T> T maximum(T a, T b) { return a > b || a != a ? a : b; }

// Integers wrap around, as in torch. C++ promises that only of unsigned ones.
inline int64_t add(int64_t a, int64_t b) { return uint64_t(a) + uint64_t(b); }
inline int64_t sub(int64_t a, int64_t b) { return uint64_t(a) - uint64_t(b); }
inline int64_t mul(int64_t a, int64_t b) { return uint64_t(a) * uint64_t(b); }
inline int64_t floor_divide(int64_t a, int64_t b) {
  if (b < 0) a = sub(0, a);
  const int64_t flip = a >> 63;
  return (uint64_t(a ^ flip) / uint64_t(b < 0 ? sub(0, b) : b)) ^ flip;
}
inline int64_t remainder(int64_t a, int64_t b) { return sub(a, mul(floor_divide(a, b), b)); }
inline int64_t bit_and(int64_t a, int64_t b) { return a & b; }
inline int64_t bit_or(int64_t a, int64_t b) { return a | b; }
inline int64_t bit_xor(int64_t a, int64_t b) { return a ^ b; }

inline float add(float a, float b) { return a + b; }
inline float sub(float a, float b) { return a - b; }
inline float mul(float a, float b) { return a * b; }
inline float div(float a, float b) { return a / b; }
inline float sigmoid(float a) { return 1 / (1 + std::exp(-a)); }
// The library's tanh is slow. Near 0 the quotient cancels, so there the series takes over.
inline float tanh(float a) {
  const float square = a * a;
  if (square < 0.0625f) return a + a * square * (-1.0f / 3 + square * (2.0f / 15 - square * (17.0f / 315)));
  return std::copysign(1 - 2 / (std::exp(2 * std::abs(a)) + 1), a);
}
inline float round_bfloat16(float a) { return c10::BFloat16(a); }
inline float round_float16(float a) { return c10::Half(a); }

template <typename T> float to_float(T a) { return a; }
// The plain cast is undefined for a NaN or an infinity, which a hidden key may give.
inline int64_t to_int(float a) { return std::abs(a) < 0x1p63f ? int64_t(a) : INT64_MIN; }

}  // namespace op
}  // namespace
