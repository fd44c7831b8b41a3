// The quick step of NVIDIA's units. nvidia.cpp has the design.
#pragma once

#include "kernels/units/nvidia_general.hpp"
#include "kernels/units/strips.hpp"

namespace fakelowp::FAKELOWP_ISA {

constexpr int kLowestExponent = -149, kMostAlignmentBits = 26;
constexpr int kLowestPlainExponent =
    kLowestNormal + kMostAlignmentBits;  // From here up, a step is normal.

// Whatever the floating-point state.
FAKELOWP_INLINE F32 to_float_toward_zero(I32 x) {
#if defined(__AVX512F__)
  return _mm512_cvt_roundepi32_ps((__m512i)x, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
#else
  const F32 nearest = to_float(x);
  return (F32)((I32)nearest + (to_int(abs(nearest)) > (x < 0 ? (I32) - (U32)x : x)));
#endif
}

// An ending rounds a sum of lifted steps to the unit's result, in the state kFloatState.

// Toward zero, with float32's range.
template <std::uint64_t kState>
struct Truncating {
  static constexpr std::uint64_t kFloatState = kState;
  explicit Truncating(const Narrowing& to)
      : kept_bits(splat<U32>(~0u << (kMantissaBits - to.mantissa_bits))),
        smallest(splat<I32>(lifted_power(to.min_exponent - to.mantissa_bits))) {}

  template <bool kPlain>
  FAKELOWP_INLINE F32 round(I32 steps, I32 step) const {
    F32 count = kState == kTowardZeroFloatState ? to_float(steps) : to_float_toward_zero(steps);
    if constexpr (!kPlain) {
      const I32 coarser = at_least(step, smallest);
      count = to_float(to_int(count * quotient(step, coarser)));
      step = coarser;
    }
    return (F32)((U32)(count * (F32)step) & kept_bits);
  }

  U32 kept_bits;
  I32 smallest;
};

// kCheckedParts is 0 for a block whose sum always fits.
template <int kCount, class Ending, int kCheckedParts>
class AlignedStep {
 public:
  static constexpr int kBlock = kCount;
  static constexpr std::uint64_t kFloatState = Ending::kFloatState;
  static constexpr int kLowestExponentOfB = kLowestNormal;
  using Largest = U8;
  using General = GeneralAlignedStep;

  explicit AlignedStep(const MatrixUnit& unit)
      : floor_(splat<U8>(std::max(unit.exponent_floor, kLowestExponent) + kProductBias)),
        lowest_of_c_(splat<I32>(lifted_power(unit.result.min_exponent))),
        lowest_plain_(at_least(lowest_of_c_, splat<I32>(lifted_power(kLowestPlainExponent)))),
        steps_per_power_((I32)splat(power_of_two<float>(unit.alignment_bits))),
        ending_(unit.result) {}

  U8 floor() const { return floor_; }

  template <class B, class Order = Consecutive>
  FAKELOWP_INLINE U8 largest(LiftedRow a, const B& b, Order order = {}) const {
    return largest_codes<kCount>(a, b, order, floor_);
  }

  template <class Order = Consecutive, int kRows>
  FAKELOWP_INLINE bool add(LiftedRow a, const DecodedBlock<kRows>& b, U8 largest, StripRow& sums,
                           Order order = {}) const {
    return try_add<true>(a, b, largest, sums, order) || add_rare(a, b, largest, sums, order);
  }

  // The plain form declines a row in which some sum is near the subnormals, or is not finite.
  template <bool kPlain, class B, class Order = Consecutive>
  FAKELOWP_INLINE bool try_add(LiftedRow a, const B& b, U8 largest, StripRow& sums,
                               Order order = {}) const {
    // Find 2^E, and the scale that turns a term into steps.
    I32 powers[kStripVectors];
    StripRow scales;
#pragma GCC unroll 4
    for (int j = 0; j < kStripVectors; ++j) {
      I32 own = power_below(sums[j]);
      if constexpr (!kPlain) own = at_least(own, lowest_of_c_) & (own > 0);
      powers[j] = at_least(powers_of(largest, j), own);
      scales[j] = quotient(steps_per_power_, powers[j]);
    }
    if constexpr (kPlain) {
      const I32 low = at_most(at_most(powers[0], powers[1]), at_most(powers[2], powers[3]));
      const I32 high = at_least(at_least(powers[0], powers[1]), at_least(powers[2], powers[3]));
      if (any((low < lowest_plain_) | (high == kNonFinitePower))) [[unlikely]]
        return false;
    }

    // Add the products.
    U32 steps[kStripVectors], fullest{};
#pragma GCC unroll 2
    for (int first = 0; first < kCount; first += kPart) {
      U32 part[kStripVectors];
      sum_steps<kPart>(a, b, [=](int i) { return order(first + i); }, scales, part);
#pragma GCC unroll 4
      for (int j = 0; j < kStripVectors; ++j) {
        if (kCheckedParts) fullest = at_least(fullest, part[j] + kRoom);
        steps[j] = first ? steps[j] + part[j] : part[j];
      }
    }
    if (any(fullest > 2 * kRoom)) [[unlikely]]
      return false;

    // Add c, and round. A c that is not finite survives moderate products.
#pragma GCC unroll 4
    for (int j = 0; j < kStripVectors; ++j) {
      const I32 finite = kPlain ? ~I32{} : power_below(sums[j]) != kNonFinitePower;
      const U32 total = steps[j] + (U32)to_int((F32)((I32)sums[j] & finite) * scales[j]);
      const I32 step = (I32)quotient((I32)splat(1), (I32)scales[j]);
      sums[j] = finite ? ending_.template round<kPlain>((I32)total, step) : sums[j];
    }
    return true;
  }

 private:
  static constexpr int kParts = std::max(kCheckedParts, 1), kPart = kCount / kParts;
  static constexpr std::uint32_t kRoom = ((1u << 31) - (1u << 28)) / kParts;  // The rest is for c.

  // Inlined, it would make the plain form keep its operands, and spill them.
  template <class B, class Order>
  __attribute__((noinline)) bool add_rare(LiftedRow a, const B& b, U8 largest, StripRow& sums,
                                          Order order) const {
    return try_add<false>(a, b, largest, sums, order);
  }

  U8 floor_;
  I32 lowest_of_c_, lowest_plain_, steps_per_power_;
  Ending ending_;
};

inline bool truncates(const MatrixUnit& unit) {
  return unit.toward_zero && unit.result.min_exponent == kLowestNormal;
}

// Whether int32 holds so many terms, each of which is below 4 * 2^alignment_bits.
inline bool fits_int32(int terms, const MatrixUnit& unit) {
  return (std::int64_t{4} * terms << unit.alignment_bits) <= std::int64_t{1} << 31;
}

// Null unless there is a quick step for this scaled unit.
Advance choose_scaled(const MatrixUnit& unit);

}  // namespace fakelowp::FAKELOWP_ISA
