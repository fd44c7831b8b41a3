// Loading and storing vectors of floats, whatever an array holds them as.
#pragma once

#include "kernels/vector/half_bits.hpp"

namespace fakelowp::FAKELOWP_ISA {

template <Element kElement>
using Stored = std::conditional_t<
    kElement == Element::float32, float,
    std::conditional_t<kElement == Element::boolean, std::uint8_t, std::uint16_t>>;

template <Element kElement>
FAKELOWP_INLINE F32 load_whole(const Stored<kElement>* from) {
  if constexpr (kElement == Element::float32) {
    return load(from);
  } else if constexpr (kElement == Element::half) {
    return load_halves(from);
  } else if constexpr (kElement == Element::bfloat) {
    return (F32)((U32)load_extended<std::uint16_t>(from) << 16);
  } else {
    return to_float(load_extended<std::uint8_t>(from));
  }
}

// Lane i comes from from[offset(i)]; those from `count` on are +0.
template <Element kElement, class Offset>
FAKELOWP_INLINE F32 load_each(const Stored<kElement>* from, Offset offset, Index count) {
  if constexpr (kElement == Element::float32) {
    if (count >= kLanes) {
      return [&]<int... i>(std::integer_sequence<int, i...>) {
        return F32{from[offset(i)]...};
      }(std::make_integer_sequence<int, kLanes>());
    }
  }
  Stored<kElement> lanes[kLanes] = {};
  for (int i = 0; i < std::min<Index>(count, kLanes); ++i) lanes[i] = from[offset(i)];
  return load_whole<kElement>(lanes);
}

template <Element kElement>
FAKELOWP_INLINE F32 load_elements(const Stored<kElement>* from, Index stride, Index count) {
  if (stride == 1 && count >= kLanes) return load_whole<kElement>(from);
  if constexpr (kElement == Element::float32) {
    if (stride == 1) return load_first(from, count);
    // The second vector ends one element after the last that is wanted, so there must be more.
    if (stride == 2 && count > kLanes) return every_other<0>(load(from), load(from + kLanes));
  }
  return load_each<kElement>(from, [stride](int i) { return i * stride; }, count);
}

FAKELOWP_INLINE void store_low_halves(std::uint16_t* to, I32 bits) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i lanes = (__m256i)bits;
  store(to, _mm_packus_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1)));
#else
  using Narrow = std::uint16_t __attribute__((vector_size(2 * kLanes)));
  store(to, __builtin_convertvector(bits, Narrow));
#endif
}

// Rounds to nearest-even.
template <Element kElement>
FAKELOWP_INLINE void store_whole(Stored<kElement>* to, F32 x) {
  if constexpr (kElement == Element::float32) {
    store(to, x);
  } else if constexpr (kElement == Element::half) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
    store_low_halves(to, to_half_bits(x));
#endif
  } else if constexpr (kElement == Element::bfloat) {
    constexpr std::uint32_t kBelowHalf = 0x7FFF, kQuiet = 0x40;
    const U32 bits = (U32)x, rounded = (bits + kBelowHalf + ((bits >> 16) & 1)) >> 16;
    store_low_halves(to, (I32)(x == x ? rounded : (bits >> 16) | kQuiet));
  } else {
    for (int i = 0; i < kLanes; ++i) to[i] = x[i] != 0;
  }
}

template <Element kElement>
FAKELOWP_INLINE void store_elements(Stored<kElement>* to, Index stride, F32 x, Index count) {
  if (stride == 1 && count >= kLanes) return store_whole<kElement>(to, x);
  Stored<kElement> lanes[kLanes];
  store_whole<kElement>(lanes, x);
  for (int i = 0; i < std::min<Index>(count, kLanes); ++i) to[i * stride] = lanes[i];
}

// Calls body.template operator()<element>().
template <class Body>
FAKELOWP_INLINE auto with_element(Element element, Body body) {
  if (element == Element::float32) return body.template operator()<Element::float32>();
  if (element == Element::half) return body.template operator()<Element::half>();
  if (element == Element::bfloat) return body.template operator()<Element::bfloat>();
  return body.template operator()<Element::boolean>();
}

}  // namespace fakelowp::FAKELOWP_ISA
