// A vector of numbers, and elementary functions of it, in the vector extensions of GCC and Clang.
//
// The build defines WCGIBBS_REAL as float or double. Everything here and in the headers that use it
// is private to one translation unit, so that the builds for different processors cannot be mixed.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace wcgibbs {
namespace {

using Real = WCGIBBS_REAL;
using Limits = std::numeric_limits<Real>;
constexpr bool kSingle = std::is_same_v<Real, float>;
constexpr Real kInf = Limits::infinity(), kNan = Limits::quiet_NaN(), kEps = Limits::epsilon();
constexpr int kMantissa = Limits::digits - 1, kBias = Limits::max_exponent - 1;

constexpr Real operator""_r(long double value) { return static_cast<Real>(value); }
constexpr Real kLog2 = 0.69314718055994530942_r;

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
constexpr int kWidth = kBytes / sizeof(Real);  // How many numbers, or slots, a vector has.

// A cast between these three types keeps the bits.
using Word = std::conditional_t<kSingle, uint32_t, uint64_t>;
using Vec = Real __attribute__((vector_size(kBytes)));
using Bits = Word __attribute__((vector_size(kBytes)));
using Mask = decltype(Vec{} < Vec{});  // Every bit of a slot is set where it is true.

inline Vec splat(Real value) { return value - Vec{}; }
inline Vec splat(Vec value) { return value; }

inline Vec load(const Real* from) {
  Vec value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline Vec load(const uint8_t* from) {
  Mask wide;
  for (int j = 0; j < kWidth; ++j) wide[j] = from[j];
  return wide != 0 ? splat(1) : Vec{};
}

// Writes the first `count` slots.
template <class Entry>
void store(Vec value, int64_t count, Entry* into) {
  Entry entries[kWidth];
  for (int j = 0; j < kWidth; ++j) entries[j] = static_cast<Entry>(value[j]);
  // A copy of a constant length is a single instruction.
  count == kWidth ? std::memcpy(into, entries, sizeof entries)
                  : std::memcpy(into, entries, count * sizeof(Entry));
}

template <class A, class B>
Vec where(Mask condition, A chosen, B otherwise) {
  return condition ? splat(chosen) : splat(otherwise);
}

// `value` where the condition holds, and otherwise 0, even if `value` is NaN.
inline Vec only(Mask condition, Vec value) { return (Vec)(condition & (Mask)value); }

// `max` and `min` return their second argument if either is NaN.
#if defined(__AVX512F__)
inline bool any(Mask mask) { return _mm512_movepi32_mask((__m512i)mask) != 0; }
// A mask of -1 keeps every slot. The unmasked forms can draw a false warning from GCC 12.
inline Vec max(Vec a, Vec b) {
  return kSingle ? (Vec)_mm512_maskz_max_ps(-1, (__m512)a, (__m512)b)
                 : (Vec)_mm512_maskz_max_pd(-1, (__m512d)a, (__m512d)b);
}
inline Vec min(Vec a, Vec b) {
  return kSingle ? (Vec)_mm512_maskz_min_ps(-1, (__m512)a, (__m512)b)
                 : (Vec)_mm512_maskz_min_pd(-1, (__m512d)a, (__m512d)b);
}
#elif defined(__AVX2__)
inline bool any(Mask mask) { return _mm256_movemask_ps((__m256)mask) != 0; }
inline Vec max(Vec a, Vec b) {
  return kSingle ? (Vec)_mm256_max_ps((__m256)a, (__m256)b)
                 : (Vec)_mm256_max_pd((__m256d)a, (__m256d)b);
}
inline Vec min(Vec a, Vec b) {
  return kSingle ? (Vec)_mm256_min_ps((__m256)a, (__m256)b)
                 : (Vec)_mm256_min_pd((__m256d)a, (__m256d)b);
}
#else
inline bool any(Mask mask) {
  for (int j = 1; j < kWidth; ++j) mask[0] |= mask[j];
  return mask[0] != 0;
}
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }
inline Vec min(Vec a, Vec b) { return a < b ? a : b; }
#endif

inline Vec max(Vec a, Real b) { return max(a, splat(b)); }
inline Vec min(Vec a, Real b) { return min(a, splat(b)); }

template <class Bound>
Vec clip(Vec x, Bound low, Bound high) {
  return min(max(x, low), high);
}

inline Vec abs(Vec x) { return (Vec)((Bits)x & (~Word{0} >> 1)); }
inline Mask is_nan(Vec x) { return x != x; }
inline Mask is_finite(Vec x) { return abs(x) < kInf; }

inline Vec sqrt(Vec x) {
  Vec root;
  for (int j = 0; j < kWidth; ++j) root[j] = std::sqrt(x[j]);
  return root;
}

// The sum of `coefficient(k) * x^(k - kFirst)`, for k from kFirst to kLast.
template <double (*coefficient)(int), int kFirst, int kLast>
Vec polynomial(Vec x) {
  constexpr Real lowest = coefficient(kFirst);
  if constexpr (kFirst == kLast) {
    return splat(lowest);
  } else {
    return lowest + x * polynomial<coefficient, kFirst + 1, kLast>(x);
  }
}

constexpr double inverse_factorial(int k) { return k < 2 ? 1 : inverse_factorial(k - 1) / k; }
constexpr double inverse_odd(int k) { return 1.0 / (2 * k + 1); }

// Adding this number rounds a small value to an integer, which is left in the lowest bits.
constexpr Real kRounder = Real(Word{3} << (kMantissa - 1));

inline Vec round(Vec x) { return (x + kRounder) - kRounder; }

// 2^k for an integer k. It is 0 at k = -kBias, and infinite at k = kBias + 1.
inline Vec power_of_two(Vec k) { return (Vec)((Bits)(k + (kRounder + kBias)) << kMantissa); }

// floor(log2(x)), for an x that is not negative. It is -kBias at 0.
inline Vec exponent_of(Vec x) {
  return (Vec)(((Bits)x >> kMantissa) | (Bits)splat(kRounder)) - (kRounder + kBias);
}

// The log, to within 0.35.
inline Vec rough_log(Vec x) { return exponent_of(x) * kLog2 + kLog2 / 2; }

// exp(x) = 2^k exp(x - k log 2). It is 0 at NaN.
inline Vec exp(Vec x) {
  x = clip(x, -kBias * kLog2, (kBias + 1) * kLog2);
  Vec shifted = x * (1 / kLog2) + (kRounder + kBias);
  Vec rest = x - (shifted - (kRounder + kBias)) * kLog2;
  Vec power = (Vec)((Bits)shifted << kMantissa);
  return power * polynomial<inverse_factorial, 0, (kSingle ? 6 : 12)>(rest);
}

// The log of `x`, given `x - 1` as well.
// With x = 2^k (1 + f), it is k log 2 + 2 atanh(f / (2 + f)).
inline Vec log(Vec x, Vec x_less_one) {
  Bits lowest = (Bits)splat(0.70710678118654752_r);
  Bits shifted = (Bits)x + ((Bits)splat(1) - lowest);
  Vec k = exponent_of((Vec)shifted);
  Vec f = where(k == 0, x_less_one, (Vec)((shifted & ((Word{1} << kMantissa) - 1)) + lowest) - 1);
  Vec s = f / (2 + f);
  Vec value = k * kLog2 + 2 * s * polynomial<inverse_odd, 0, (kSingle ? 4 : 10)>(s * s);
  return where(x > 0, where(x < kInf, value, x), where(x == 0, -kInf, kNan));
}

inline Vec log(Vec x) { return log(x, x - 1); }
inline Vec log1p(Vec x) { return log(1 + x, x); }

}  // namespace
}  // namespace wcgibbs
