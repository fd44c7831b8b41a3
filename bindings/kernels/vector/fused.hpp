// Multiply-adds that round once, to a format narrower than float32.
//
// Of the two float32 values on either side of an inexact result, one is odd. Rounding that one to a
// format with at least two bits fewer gives what rounding the exact result would, in every mode.
#pragma once

#include "core/float_state.hpp"
#include "kernels/vector/rounding.hpp"
#include "kernels/vector/wide.hpp"

namespace fakelowp::FAKELOWP_ISA {

constexpr bool can_follow_odd(const Narrowing& to) { return to.mantissa_bits <= 21; }

FAKELOWP_INLINE F64 fma_to_odd(F64 a, F64 b, F64 c) {
  const F64 error = add_with_error(c, a * b);  // The product of two floats is exact.
  return to_odd(c, error);
}

FAKELOWP_INLINE F32 fma_to_odd(F32 a, F32 b, F32 c) {
#if defined(__AVX512F__)
  const F32 below = _mm512_fmadd_round_ps(a, b, c, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  const F32 above = _mm512_fmadd_round_ps(a, b, c, _MM_FROUND_TO_POS_INF | _MM_FROUND_NO_EXC);
  const __mmask16 odd = _mm512_test_epi32_mask((__m512i)below, _mm512_set1_epi32(1));
  return _mm512_mask_mov_ps(above, odd, below);
#else
  const Wide wide = each([](auto... x) { return fma_to_odd(x...); }, widen(a), widen(b), widen(c));
  const F32 nearest = to_float(wide);
  // Scaled up, so that no error is too small for a float.
  const F32 error =
      to_float(each([](F64 x, F64 y) { return (x - y) * 0x1p400; }, wide, widen(nearest)));
  const I32 inexact = abs(error) > 0, overshot = ((I32)nearest ^ (I32)error) < 0;
  return (F32)(((I32)nearest + (inexact & overshot)) | (inexact & 1));
#endif
}

// The same, but only within the floating-point state kQuickState. That state does not disturb a
// `Narrower` that `is_quick`.
#if defined(__AVX2__) && !defined(__AVX512F__)
constexpr std::uint64_t kQuickState = kDownwardFloatState;
FAKELOWP_INLINE F32 quick_fma_to_odd(F32 a, F32 b, F32 c) {
  const F32 below = _mm256_fmadd_ps(a, b, c);
  F32 negated_above = _mm256_fnmsub_ps(a, b, c);
  keep_in_order(negated_above);  // The compiler assumes that rounding is symmetric.
  return _mm256_blendv_ps(-negated_above, below, (F32)((U32)below << 31));
}
#else
constexpr std::uint64_t kQuickState = kDefaultFloatState;
FAKELOWP_INLINE F32 quick_fma_to_odd(F32 a, F32 b, F32 c) { return fma_to_odd(a, b, c); }
#endif

template <class Work>
FAKELOWP_INLINE void in_quick_state(Work work) {
  kQuickState == kDefaultFloatState ? work() : in_float_state(kQuickState, work);
}

// To any format, in the default state.
FAKELOWP_INLINE F32 fma(F32 a, F32 b, F32 c, const Narrower& narrow) {
  if (can_follow_odd(narrow.narrowing())) return narrow(fma_to_odd(a, b, c));
  return in_double(
      [&](auto... x) { return round_in_its_mode(fma_to_odd(x...), narrow.narrowing()); }, a, b, c);
}

}  // namespace fakelowp::FAKELOWP_ISA
