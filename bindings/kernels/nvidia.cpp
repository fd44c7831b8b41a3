// NVIDIA's units, quickly: in float32 and int32, with exponents in bytes.
//
// For each block, the unit finds E, the largest of its floor, of e(c) and of each e(a) + e(b). It
// truncates c and each product to whole steps of 2^(E - F), adds them, and rounds the sum. Here a
// term is int(a * b * 2^(F - E)). That is exact if operands are below 2^32 and c starts below 2^64:
//
// 1. Operands have at most 12 significant bits, so float32 holds a product unless it underflows.
// 2. A and c are first lifted: multiplied by 2^52. E is at least -149 and F at most 26, so a step
//    is then at least 2^-123. A product that underflows is less than a step, and gives 0 however it
//    is rounded. Over the 512 k between two lifts, a sum stays below 2^126. Lifting also rids A and
//    c of subnormals, which CPUs multiply slowly.
// 3. The scale is a power of two and a normal float32, so it changes no bit of a product, unless
//    the result is far below 1. The conversion to int32 is the unit's truncation.
// 4. A term is below 2^(F + 2), so int32 holds the sum of a short block, in any order. Longer
//    blocks are summed in parts that cannot wrap around, and each part is checked to leave room
//    for the other and for c.
// 5. With the CPU set to round toward zero, the conversion back to float32 is the unit's rounding.
//    A shorter result, or one that stands for a subnormal, is truncated again: that equals
//    truncating once.
// 6. Only E needs the exponents, and a byte holds every e(a) + e(b) from -178 to 62. Lower sums,
//    and zero products, saturate to a code below the floor, where they cannot be the largest.
//
// A product costs four vector operations, and its exponent half of one. A row's block that breaks
// a condition is done by nvidia_general.hpp.
#include <array>

#include "kernels/nvidia_general.hpp"
#include "kernels/strips.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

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

// To the nearest fp16, by way of float32 rounded to odd.
struct ToHalf {
  static constexpr std::uint64_t kFloatState = kDefaultFloatState;
  explicit ToHalf(const Narrowing&) {}

  template <bool>
  FAKELOWP_INLINE F32 round(I32 steps, I32 step) const {
    const F32 inward = to_float_toward_zero(steps);
    const F32 odd = to_int(inward) == steps ? inward : (F32)((U32)inward | 1);
    return half(odd * (F32)step * kDown) * kUp + 0;
  }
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

// Two chained steps, each over half of the block, whose result is then added to c.
template <class Half>
class WidenedStep {
 public:
  static constexpr int kBlock = 2 * Half::kBlock;
  static constexpr std::uint64_t kFloatState = kDefaultFloatState;
  static_assert(Half::kFloatState == kFloatState);
  static constexpr int kLowestExponentOfB = kLowestNormal;
  using Largest = std::array<U8, 2>;
  using General = GeneralWidenedStep;

  explicit WidenedStep(const MatrixUnit& unit) : half_(unit), narrow_(unit.result) {}

  FAKELOWP_INLINE Largest largest(LiftedRow a, const DecodedBlock<kBlock>& b) const {
    return {half_.largest(a, b, AlternatePairs{0}), half_.largest(a, b, AlternatePairs{1})};
  }

  FAKELOWP_INLINE bool add(LiftedRow a, const DecodedBlock<kBlock>& b, const Largest& largest,
                           StripRow& sums) const {
    StripRow products = {F32{}, F32{}, F32{}, F32{}};
    for (const int half : {0, 1}) {
      if (!half_.add(a, b, largest[half], products, AlternatePairs{half})) return false;
    }
    for (int j = 0; j < kStripVectors; ++j)
      sums[j] = narrow_((products[j] + sums[j]) * kDown) * kUp;
    return true;
  }

 private:
  Half half_;
  Narrower narrow_;
};

template <class Step>
void advance(const DotCall& call, const Block& block) {
  // Only float32 sums, which models run on, are worth a kernel for each encoding of the weights.
  if constexpr (Step::kFloatState == kTowardZeroFloatState) {
    if (reads_packed(call)) {
      if constexpr (kConvertsHalves) {
        if (call.packed->encoding == Encoding::half)
          return advance_by_strips<Step, PackedStrip<Encoding::half>>(call, block);
      }
      return advance_by_strips<Step, PackedStrip<Encoding::bfloat>>(call, block);
    }
  }
  advance_by_strips<Step>(call, block);
}

bool truncates(const MatrixUnit& unit) {
  return unit.toward_zero && unit.result.min_exponent == kLowestNormal;
}

// Whether int32 holds so many terms, each of which is below 4 * 2^alignment_bits.
bool fits_int32(int terms, const MatrixUnit& unit) {
  return (std::int64_t{4} * terms << unit.alignment_bits) <= std::int64_t{1} << 31;
}

// These three give null unless there is a quick step for the unit.

template <class Ending>
Advance choose_aligned(const MatrixUnit& unit) {
  const bool always_fits = fits_int32(unit.block + 1, unit), sixteen_fit = fits_int32(16, unit);
  if (unit.block == 4 && always_fits) return advance<AlignedStep<4, Ending, 0>>;
  if (unit.block == 8 && always_fits) return advance<AlignedStep<8, Ending, 0>>;
  if (unit.block == 16 && sixteen_fit) return advance<AlignedStep<16, Ending, 1>>;
  return unit.block == 32 && sixteen_fit ? advance<AlignedStep<32, Ending, 2>> : nullptr;
}

template <class Ending>
Advance choose_widened(const MatrixUnit& unit) {
  const bool fits = unit.block == 32 && fits_int32(16, unit);
  return fits ? advance<WidenedStep<AlignedStep<16, Ending, 1>>> : nullptr;
}

Advance choose_quick(const MatrixUnit& unit) {
  const int lowest = std::max(unit.exponent_floor, unit.min_exponent_a + unit.min_exponent_b);
  if (unit.scale_block || unit.alignment_bits > kMostAlignmentBits || unit.exponent_floor > 0 ||
      lowest < kLowestExponent) {
    return nullptr;
  }
  const bool to_half = !unit.toward_zero && is_half(unit.result);
  if (!to_half && !truncates(unit)) return nullptr;
  if (unit.family == Family::widened)
    return to_half ? choose_widened<ToHalf>(unit)
                   : choose_widened<Truncating<kDefaultFloatState>>(unit);
  return to_half ? choose_aligned<ToHalf>(unit)
                 : choose_aligned<Truncating<kTowardZeroFloatState>>(unit);
}

}  // namespace

bool reads_packed(const DotCall& call) {
  const MatrixUnit* const unit = std::get_if<MatrixUnit>(&call.unit);
  return call.packed && call.packed->moderate && call.packed->encoding != Encoding::float32 &&
         unit && unit->family == Family::aligned && truncates(*unit) && !unit->flush_b_below &&
         // fp16's subnormals all have one exponent field, so the unit must not tell them apart.
         (call.packed->encoding == Encoding::bfloat ||
          unit->min_exponent_b >= kHalf.min_exponent) &&
         choose_quick(*unit);
}

Advance choose_nvidia(const MatrixUnit& unit) {
  const Advance quick = choose_quick(unit);
  return quick ? quick : choose_general_nvidia(unit);
}

}  // namespace fakelowp::FAKELOWP_ISA
