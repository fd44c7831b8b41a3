// fp16 encodings, in 32-bit lanes.
#pragma once

#include "kernels/vector/rounding.hpp"

namespace fakelowp::FAKELOWP_ISA {

constexpr Narrowing kHalf{10, -14, 65504, kInfinity, true};

FAKELOWP_INLINE F32 half(F32 x) {
  if constexpr (kConvertsHalves) return through_half(x);
  return Narrower(kHalf)(x);
}

// One narrow unsigned integer per lane.
template <class Narrow>
FAKELOWP_INLINE I32 load_extended(const void* from) {
#if defined(__AVX512F__)
  if constexpr (sizeof(Narrow) == 1) return (I32)_mm512_cvtepu8_epi32(load<__m128i>(from));
  if constexpr (sizeof(Narrow) == 2) return (I32)_mm512_cvtepu16_epi32(load<__m256i>(from));
#elif defined(__AVX2__)
  if constexpr (sizeof(Narrow) == 1) return (I32)_mm256_cvtepu8_epi32(_mm_loadu_si64(from));
  if constexpr (sizeof(Narrow) == 2) return (I32)_mm256_cvtepu16_epi32(load<__m128i>(from));
#else
  Narrow lanes[kLanes];
  std::memcpy(lanes, from, sizeof lanes);
  return I32{lanes[0], lanes[1], lanes[2], lanes[3]};
#endif
}

FAKELOWP_INLINE F32 from_half_bits(I32 bits) {
  const I32 magnitude = bits & 0x7FFF;
  const I32 normal = (magnitude << 13) + (magnitude < 0x7C00 ? splat<I32>(112 << 23) : 224 << 23);
  return with_sign_of(magnitude < 0x400 ? to_float(magnitude) * 0x1p-24f : (F32)normal,
                      (F32)((U32)bits << 16));
}

FAKELOWP_INLINE F32 load_halves(const std::uint16_t* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  return from_half_bits(load_extended<std::uint16_t>(from));
#endif
}

// Rounds to nearest-even. NaN keeps its sign.
FAKELOWP_INLINE I32 to_half_bits(F32 x) {
#if defined(__AVX512F__)
  return (I32)_mm512_cvtepu16_epi32(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return (I32)_mm256_cvtepu16_epi32(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  const F32 m = Narrower(kHalf)(abs(x));
  const I32 normal = at_most(((I32)m >> 13) - (112 << 10), splat<I32>(0x7C00));
  const I32 subnormal = to_int((m < 1 ? m : F32{}) * 0x1p24f);
  return (m < 0x1p-14f ? subnormal : normal) | ((x != x) & 0x200) | (((I32)x >> 16) & 0x8000);
#endif
}

}  // namespace fakelowp::FAKELOWP_ISA
