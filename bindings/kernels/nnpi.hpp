// The roundings from which NNPI's operators are built.
#pragma once

#include "kernels/half_bits.hpp"
#include "kernels/wide.hpp"

namespace fakelowp::FAKELOWP_ISA {

// To fp16, with overflow limited to `limit`, which is 65504 or infinity.
struct Clamped {
  float limit;
  FAKELOWP_INLINE F32 operator()(F32 x) const { return half(clamp(x, -limit, limit)); }
  FAKELOWP_INLINE float operator()(float x) const { return (*this)(splat(x))[0]; }
};

// A multiply-add to fp16's precision that never overflows and never gives -0. Adding and removing
// a number 2^42 times as large leaves 11 bits; the upper limit keeps that number finite.
FAKELOWP_INLINE F64 mac(F64 a, F64 b, F64 c) {
#if defined(__AVX512F__)
  const F64 t = _mm512_fmadd_pd(a, b, c);  // The product of two floats is exact either way.
#elif defined(__AVX2__)
  const F64 t = _mm256_fmadd_pd(a, b, c);
#else
  const F64 t = a * b + c;
#endif
  const F64 magic = clamp(binade(t), 0x1p-14, 0x1p900) * 0x1.8p42;
  return (t + magic) - magic;
}

FAKELOWP_INLINE Wide mac(Wide a, Wide b, Wide c) {
  return {mac(a.low, b.low, c.low), mac(a.high, b.high, c.high)};
}

FAKELOWP_INLINE F32 mac(F32 a, F32 b, F32 c) { return to_float(mac(widen(a), widen(b), widen(c))); }

// mac for fp16 operands, except that it may give -0, and infinity beyond fp16's range.
FAKELOWP_INLINE F32 mac_in_range(F32 a, F32 b, F32 c) {
#if defined(__AVX512F__)
  // Of the two roundings, the odd one stands in for the exact value.
  const F32 below = _mm512_fmadd_round_ps(a, b, c, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  const F32 above = _mm512_fmadd_round_ps(a, b, c, _MM_FROUND_TO_POS_INF | _MM_FROUND_NO_EXC);
  const __mmask16 odd = _mm512_test_epi32_mask((__m512i)below, _mm512_set1_epi32(1));
  return through_half(_mm512_mask_mov_ps(above, odd, below));
#else
  return mac(a, b, c);
#endif
}

}  // namespace fakelowp::FAKELOWP_ISA
