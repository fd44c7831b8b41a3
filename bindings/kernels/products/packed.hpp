// Packed operands: [panel][depth][kPanelColumns], in 16 bits where those hold the values.
#pragma once

#include "kernels/products/gemm.hpp"
#include "kernels/vector/half_bits.hpp"

namespace fakelowp::FAKELOWP_ISA {

// Moderate values are below 2^kModerateExponent.
constexpr int kModerateExponent = 32;

FAKELOWP_INLINE I32 is_large(F32 x) { return ~(abs(x) < power_of_two<float>(kModerateExponent)); }

FAKELOWP_INLINE F32 load_bfloats(const std::uint16_t* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // The load fills both halves for free, which leaves one shuffle in place of two operations.
  constexpr int kZeros = 0x8080;  // A byte whose top bit is set selects zero.
  const U32 sources = (U32)lane_numbers() * 0x02020000 + (0x01000000 | kZeros);
  return (F32)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(from)),
                                  (__m256i)sources);
#else
  return (F32)((U32)load_extended<std::uint16_t>(from) << 16);
#endif
}

// Calls body(fetch), where fetch(i) is the vector that starts at the i-th packed element.
template <class Body>
FAKELOWP_INLINE void with_elements(const Packed& packed, Body body) {
  const std::uint16_t* const narrow = packed.panels.as<std::uint16_t>();
  switch (packed.encoding) {
    case Encoding::float32:
      return body([wide = packed.panels.as<float>()](Index i) { return load(wide + i); });
    case Encoding::half:
      return body([narrow](Index i) { return load_halves(narrow + i); });
    case Encoding::bfloat:
      return body([narrow](Index i) { return load_bfloats(narrow + i); });
  }
}

// Points the block at its part of `packed`, which is widened into `scratch` if it has to be.
void unpack(const Packed& packed, Index first_column, float* scratch, Block& block);

}  // namespace fakelowp::FAKELOWP_ISA
