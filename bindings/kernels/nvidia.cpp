// NVIDIA's units: align a block's terms to the largest, truncate each, and add.
#include "kernels/blocks.hpp"
#include "kernels/half_bits.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

FAKELOWP_INLINE F32 to_float_toward_zero(I32 x) {
#if defined(__AVX512F__)
  return _mm512_cvt_roundepi32_ps((__m512i)x, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
#else
  const F32 nearest = to_float(x);
  return (F32)((I32)nearest + (to_int(abs(nearest)) > (x < 0 ? (I32) - (U32)x : x)));
#endif
}

// In float64, for any values and any parameters.
struct Aligner {
  MatrixUnit unit;

  FAKELOWP_INLINE I32 exponent(I32 largest_weight, F32 c) const {
    const I32 weight = at_least(largest_weight, weight_of(c, unit.result.min_exponent));
    return tamed(at_least(weight, splat<I32>(unit.exponent_floor)));
  }

  FAKELOWP_INLINE Wide scale(I32 exponent) const {
    return double_power(unit.alignment_bits - exponent);
  }

  FAKELOWP_INLINE F32 finish(Wide steps, F32 c, I32 exponent) const {
    const Wide sum =
        (steps + trunc(widen(c) * scale(exponent))) * double_power(exponent - unit.alignment_bits);
    return to_float(each(
               [this](F64 x) {
                 if (!unit.toward_zero) return round_bits<Rounding::nearest_even>(x, unit.result);
                 const F64 limit = splat<F64>(unit.result.largest);
                 // Unlike IEEE's rounding toward zero, this one overflows.
                 return abs(x) >= 2 * binade(limit)
                            ? x * kInfinity
                            : round_bits<Rounding::toward_zero>(x, unit.result);
               },
               sum)) +
           0;
  }

  // `factor` multiplies every product.
  template <class Order, class... Factor>
  F32 sum(const Slab& slab, int count, Order order, int vector, I32 largest_weight, F32 c,
          const Factor&... factor) const {
    const I32 e = exponent(largest_weight, c);
    const Wide gain = (scale(e) * ... * factor);
    Wide steps{};
    for (int i = 0; i < count; ++i) steps = steps + trunc(slab.product(order(i), vector) * gain);
    return finish(steps, c, e);
  }
};

struct GeneralStep : Aligner {
  explicit GeneralStep(const MatrixUnit& unit) : Aligner{unit} {}

  template <class Order = Consecutive>
  void operator()(const Slab& slab, Row& sums, Order order = {}) const {
    RowOfInts weights;
    slab.largest_weights(unit.block, order, weights);
    for (int j = 0; j < slab.vectors; ++j)
      sums[j] = sum(slab, unit.block, order, j, weights[j], sums[j]);
  }
};

// An ending rounds a sum of whole steps, each 2^exponent, to the unit's result.

// Toward zero, with float32's range.
struct Truncating {
  static constexpr bool kReachesSubnormals = true;
  explicit Truncating(const Narrowing& to)
      : kept_bits(~0u << (23 - to.mantissa_bits)), mantissa_bits(to.mantissa_bits) {}

  static FAKELOWP_INLINE I32 weight(F32 c) { return exponent_of(c); }

  // The steps are 2^kLift times too large.
  template <int kLift>
  FAKELOWP_INLINE F32 round(I32 steps, I32 exponent) const {
    const F32 x = (F32)((U32)to_float_toward_zero(steps) & kept_bits) * float_power(exponent);
    if constexpr (kLift == 0) return x;
    const float grid = power_of_two<float>(kLift - 126 - mantissa_bits);
    const I32 subnormal = abs(x) < power_of_two<float>(kLift - 126);
    const F32 on_grid = to_float(to_int((subnormal ? x : F32{}) * (1 / grid))) * grid;
    return (subnormal ? on_grid : x) * power_of_two<float>(-kLift);
  }

  std::uint32_t kept_bits;
  int mantissa_bits;
};

// To the nearest fp16, by way of float32 rounded to odd.
struct ToHalf {
  static constexpr bool kReachesSubnormals = false;
  explicit ToHalf(const Narrowing&) {}

  static FAKELOWP_INLINE I32 weight(F32 c) {
    return c == 0 ? kZeroWeight : at_least(exponent_of(c), splat<I32>(-14));
  }

  template <int kLift>
  FAKELOWP_INLINE F32 round(I32 steps, I32 exponent) const {
    const F32 inward = to_float_toward_zero(steps);
    const F32 odd = to_int(inward) == steps ? inward : (F32)((U32)inward | 1);
    return half(odd * float_power(exponent)) + 0;
  }
};

// In float32 and int32. A vector that this cannot do is redone. A block whose sum could wrap
// around unnoticed is summed in two parts.
template <int kBlock, class Ending, int kParts = 1>
struct QuickStep : Aligner {
  static constexpr std::uint32_t kRoom = ((1u << 31) - (1u << 28)) / kParts;  // The rest is for c.
  static constexpr int kFaintLift = 64;  // Brings bf16's subnormals within the quick range.

  explicit QuickStep(const MatrixUnit& unit) : Aligner{unit}, ending(unit.result) {}

  template <class Order = Consecutive>
  FAKELOWP_INLINE void operator()(const Slab& slab, Row& sums, Order order = {}) const {
    RowOfInts weights;
    slab.largest_weights(kBlock, order, weights);
    advance<0>(slab, order, weights, sums);
  }

  static constexpr bool kWeighsAhead = true;
  FAKELOWP_INLINE void weigh(const Slab& slab, RowOfInts& weights) const {
    slab.largest_weights(kBlock, Consecutive{}, weights);
  }
  FAKELOWP_INLINE void add(const Slab& slab, const RowOfInts& weights, Row& sums) const {
    advance<0>(slab, Consecutive{}, weights, sums);
  }

  template <int kLift, class Order>
  FAKELOWP_INLINE void advance(const Slab& slab, Order order, const RowOfInts& weights,
                               Row& sums) const {
    const I32 lowest = splat<I32>(std::max(unit.exponent_floor + kLift, kLowestQuick));
    RowOfInts exponents, hard, steps{};
    Row scales, results;
    I32 unusual{};
    for (int j = 0; j < kTileVectors; ++j) {
      const I32 own = kLift ? weight_of(sums[j], -126) : Ending::weight(sums[j]);
      I32 largest = at_least(weights[j], own) + kLift;
      if constexpr (kLift) largest = at_least(largest, splat<I32>(unit.exponent_floor + kLift));
      unusual |= hard[j] = outside_quick_range(largest);
      exponents[j] = at_least(largest, lowest) - unit.alignment_bits;
      scales[j] = float_power(-exponents[j]);
    }
    if constexpr (Ending::kReachesSubnormals && kLift == 0) {
      if (any(unusual) && any(faint(weights, sums)) && has_room(slab, order)) [[unlikely]]
        return lifted(slab, order, weights, sums);
    }
    for (int first = 0; first < kBlock; first += kBlock / kParts) {
      RowOfInts part;
      slab.quick_sums<kLift>(
          kBlock / kParts, [=](int i) { return order(first + i); }, scales, part);
      for (int j = 0; j < kTileVectors; ++j) {
        unusual |= hard[j] |= (U32)part[j] + kRoom > 2 * kRoom;
        steps[j] = (I32)((U32)steps[j] + (U32)part[j]);
      }
    }
    for (int j = 0; j < kTileVectors; ++j) {
      const F32 c = kLift ? sums[j] * power_of_two<float>(kLift) : sums[j];
      const I32 total = (I32)((U32)steps[j] + (U32)to_int(c * scales[j]));
      results[j] = ending.template round<kLift>(total, exponents[j]);
    }
    if (any(unusual)) [[unlikely]] {
      for (int j = 0; j < kTileVectors; ++j)
        results[j] = mended(slab, order, j, weights[j], hard[j], sums[j], results[j]);
    }
    for (int j = 0; j < kTileVectors; ++j) sums[j] = results[j];
  }

  static FAKELOWP_INLINE I32 faint(const RowOfInts& weights, const Row& sums) {
    I32 found{};
    for (int j = 0; j < kTileVectors; ++j) {
      found |= (at_least(weights[j], exponent_of(sums[j])) < kLowestQuick) & (weights[j] > kNoTerm);
    }
    return found;
  }

  template <class Order>
  static FAKELOWP_INLINE bool has_room(const Slab& slab, Order order) {
    const int count = order(kBlock - 1) + 1;
    I32 large{};
    for (int k = 0; k < count; k += kLanes) {
      large |= abs(load_first(slab.a + k, count - k)) >= power_of_two<float>(128 - kFaintLift);
    }
    return !any(large);
  }

  // Inlined, it would make the usual path load A early, and spill it.
  template <class Order>
  __attribute__((noinline)) void lifted(const Slab& slab, Order order, const RowOfInts& weights,
                                        Row& sums) const {
    advance<kFaintLift>(slab, order, weights, sums);
  }

  // Sums that are all zero, or already not finite, need no second pass.
  template <class Order>
  FAKELOWP_INLINE F32 mended(const Slab& slab, Order order, int vector, I32 weight, I32 hard, F32 c,
                             F32 result) const {
    const I32 finite = abs(c) < kInfinity, empty = (weight < kNoTerm) & (c == 0);
    if (any((hard & finite & ~empty) | (weight > kHighestQuick))) {
      return redone(slab, order, vector, weight, c);
    }
    return finite ? result : c;
  }

  template <class Order>
  __attribute__((noinline)) F32 redone(const Slab& slab, Order order, int vector, I32 weight,
                                       F32 c) const {
    return sum(slab, kBlock, order, vector, weight, c);
  }

  Ending ending;
};

// Two chained steps, each over half of the block, whose result is then added to c.
template <class Step>
struct WidenedStep {
  static MatrixUnit halved(MatrixUnit unit) {
    unit.block /= 2;
    return unit;
  }
  explicit WidenedStep(const MatrixUnit& unit) : step(halved(unit)), narrow(unit.result) {}

  void operator()(const Slab& slab, Row& sums) const {
    Row products{};
    for (const int first : {0, 2}) {
      step(slab, products, [first](int i) { return first + i / 2 * 4 + i % 2; });
    }
    for (int j = 0; j < slab.vectors; ++j) sums[j] = narrow(products[j] + sums[j]);
  }

  Step step;
  Narrower narrow;
};

struct ScaledStep : Aligner {
  explicit ScaledStep(const MatrixUnit& unit) : Aligner{unit} {}

  struct Scale {
    Wide factor;
    I32 weight;
  };

  // A scale of 2^-127 is a float32 subnormal, whose exponent field reads as just that.
  Scale scale_at(const Slab& slab, int k, int vector) const {
    const Block& panel = *slab.panel;
    const Index run = (panel.first_k + slab.first_k + k) / unit.scale_block;
    const F32 left = splat(*panel.scale_a.at(slab.row, run).data);
    const F32 right =
        load_first(panel.scale_b.at(run, vector * kLanes).data, panel.columns - vector * kLanes);
    return {widen(left) * widen(right),
            weight_of(left, unit.min_exponent_scale) + weight_of(right, unit.min_exponent_scale)};
  }

  void operator()(const Slab& slab, Row& sums) const {
    if (unit.group > 1) return by_groups(slab, sums);
    RowOfInts weights;
    slab.largest_weights(unit.block, Consecutive{}, weights);
    for (int j = 0; j < slab.vectors; ++j) {
      const Scale s = scale_at(slab, 0, j);
      sums[j] = sum(slab, unit.block, Consecutive{}, j, weights[j] + s.weight, sums[j], s.factor);
    }
  }

  void by_groups(const Slab& slab, Row& sums) const {
    const int groups = static_cast<int>(
        ceil_div(std::min<Index>(unit.block, slab.panel->depth - slab.first_k), unit.group));
    Wide terms[kLongestBlock / 2][kTileVectors];
    RowOfInts largest, weights;
    for (I32& weight : largest) weight = splat<I32>(kZeroWeight);
    for (int g = 0; g < groups; ++g) {
      slab.largest_weights(unit.group, Consecutive{g * unit.group}, weights);
      for (int j = 0; j < slab.vectors; ++j) {
        const Scale s = scale_at(slab, g * unit.group, j);
        Wide total{};
        for (int k = g * unit.group; k < (g + 1) * unit.group; ++k)
          total = total + slab.product(k, j);
        terms[g][j] = total * s.factor;
        largest[j] = weights[j] < kNoTerm ? largest[j] : at_least(largest[j], s.weight);
      }
    }
    for (int j = 0; j < slab.vectors; ++j) {
      const I32 e = exponent(largest[j], sums[j]);
      Wide steps{};
      for (int g = 0; g < groups; ++g) steps = steps + trunc(terms[g][j] * scale(e));
      sums[j] = finish(steps, sums[j], e);
    }
  }
};

bool fits_int32(int terms, const MatrixUnit& unit) {
  return unit.alignment_bits <= 26 &&
         (std::int64_t{4} * terms << unit.alignment_bits) <= std::int64_t{1} << 31;
}

// Null unless there is a quick step for the unit.
template <class Ending>
Advance choose_quick(const MatrixUnit& unit) {
  if (unit.family == Family::widened) {
    return unit.block == 32 && fits_int32(16, unit)
               ? advance_by_blocks<WidenedStep<QuickStep<16, Ending>>>
               : nullptr;
  }
  if (!fits_int32(unit.block, unit)) {
    return unit.block == 32 && fits_int32(16, unit) ? advance_by_blocks<QuickStep<32, Ending, 2>>
                                                    : nullptr;
  }
  if (unit.block == 4) return advance_by_blocks<QuickStep<4, Ending>>;
  if (unit.block == 8) return advance_by_blocks<QuickStep<8, Ending>>;
  if (unit.block == 16) return advance_by_blocks<QuickStep<16, Ending>>;
  return unit.block == 32 ? advance_by_blocks<QuickStep<32, Ending>> : nullptr;
}

}  // namespace

Advance choose_nvidia(const MatrixUnit& unit) {
  if (unit.scale_block) return advance_by_blocks<ScaledStep>;
  Advance quick = nullptr;
  if (unit.exponent_floor <= 0 && unit.toward_zero && unit.result.min_exponent == -126) {
    quick = choose_quick<Truncating>(unit);
  } else if (unit.exponent_floor <= 0 && !unit.toward_zero && is_half(unit.result)) {
    quick = choose_quick<ToHalf>(unit);
  }
  if (quick) return quick;
  return unit.family == Family::widened ? advance_by_blocks<WidenedStep<GeneralStep>>
                                        : advance_by_blocks<GeneralStep>;
}

}  // namespace fakelowp::FAKELOWP_ISA
