// Arithmetic on the lanes of a float vector, held as doubles.
#pragma once

#include "kernels/formulas/functions.hpp"

namespace fakelowp::FAKELOWP_ISA {

FAKELOWP_INLINE Wide operator+(Wide a, Wide b) { return {a.low + b.low, a.high + b.high}; }
FAKELOWP_INLINE Wide operator*(Wide a, Wide b) { return {a.low * b.low, a.high * b.high}; }
FAKELOWP_INLINE Wide operator*(Wide a, F64 b) { return {a.low * b, a.high * b}; }

template <class F, class... Wides>
FAKELOWP_INLINE Wide each(F f, Wides... x) {
  return {f(x.low...), f(x.high...)};
}

FAKELOWP_INLINE Wide widen(I32 x) {
  using HalfI32 = std::int32_t __attribute__((vector_size(2 * kLanes)));
  HalfI32 halves[2];
  store(halves, x);
#if defined(__AVX512F__)
  return {_mm512_cvtepi32_pd((__m256i)halves[0]), _mm512_cvtepi32_pd((__m256i)halves[1])};
#else
  return {__builtin_convertvector(halves[0], F64), __builtin_convertvector(halves[1], F64)};
#endif
}

template <bool kTowardZero>
FAKELOWP_INLINE F64 whole_part(F64 x) {
#if defined(__AVX512F__)
  return _mm512_roundscale_pd(x, kTowardZero ? _MM_FROUND_TRUNC : _MM_FROUND_FLOOR);
#elif defined(__AVX2__)
  return _mm256_round_pd(x, kTowardZero ? _MM_FROUND_TRUNC : _MM_FROUND_FLOOR);
#elif defined(__aarch64__)
  return kTowardZero ? vrndq_f64(x) : vrndmq_f64(x);
#else
  const F64 value = kTowardZero ? abs(x) : x, nearest = rint(value);
  const F64 below = nearest > value ? nearest - 1 : nearest;
  return kTowardZero ? with_sign_of(below, x) : below;
#endif
}

FAKELOWP_INLINE Wide trunc(Wide x) { return {whole_part<true>(x.low), whole_part<true>(x.high)}; }
FAKELOWP_INLINE Wide floor(Wide x) { return {whole_part<false>(x.low), whole_part<false>(x.high)}; }

// The power of two at or below a magnitude.
FAKELOWP_INLINE F64 binade(F64 x) { return (F64)((U64)x & (U64)splat<F64>(kInfinity)); }

// Returns what rounding took from the sum.
FAKELOWP_INLINE F64 add_with_error(F64& sum, F64 term) {
  const F64 before = sum;
  sum = before + term;
  const F64 term_part = sum - before;
  return (before - (sum - term_part)) + (term - term_part);
}

// Turns a sum rounded to nearest into the one rounded to odd, given the sign of what it lacks.
FAKELOWP_INLINE F64 to_odd(F64 sum, F64 error) {
  const I64 inexact = abs(error) > 0, overshot = ((I64)sum ^ (I64)error) < 0;
  return (F64)(((I64)sum + (inexact & overshot)) | (inexact & 1));
}

}  // namespace fakelowp::FAKELOWP_ISA
