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

#include "kernels/units/nvidia_step.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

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
  const Advance quick = unit.scale_block ? choose_scaled(unit) : choose_quick(unit);
  return quick ? quick : choose_general_nvidia(unit);
}

}  // namespace fakelowp::FAKELOWP_ISA
