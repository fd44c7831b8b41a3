// NVIDIA's units: align a block's terms to the largest, truncate each, and add.
#include "kernels/blocks.hpp"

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

  template <class Order>
  void advance(const Slab& slab, int count, Order order, Row& sums) const {
    RowOfInts weights;
    slab.largest_weights(count, order, weights);
    for (int j = 0; j < slab.vectors; ++j)
      sums[j] = sum(slab, count, order, j, weights[j], sums[j]);
  }

  void operator()(const Slab& slab, Row& sums) const {
    advance(slab, unit.block, Consecutive{}, sums);
  }
};

// In float32 and int32, for truncation to float32's range. A vector that this cannot do is redone.
template <int kBlock>
struct QuickStep : Aligner {
  static constexpr int kRoomForC = (1u << 31) - (1u << 28);

  explicit QuickStep(const MatrixUnit& unit)
      : Aligner{unit},
        lowest(std::max(unit.exponent_floor, kLowestQuick)),
        kept_bits(~0u << (23 - unit.result.mantissa_bits)) {}

  FAKELOWP_INLINE void operator()(const Slab& slab, Row& sums) const {
    RowOfInts weights, exponents, steps;
    Row scales, results;
    I32 unusual{};
    slab.largest_weights(kBlock, Consecutive{}, weights);
    for (int j = 0; j < kTileVectors; ++j) {
      const I32 largest = at_least(weights[j], exponent_of(sums[j]));
      unusual |= outside_quick_range(largest);
      exponents[j] = at_least(largest, splat<I32>(lowest));
      scales[j] = float_power(unit.alignment_bits - exponents[j]);
    }
    slab.quick_sums(kBlock, Consecutive{}, scales, steps);
    for (int j = 0; j < kTileVectors; ++j) {
      unusual |= crowded(steps[j]);
      const F32 total =
          to_float_toward_zero((I32)((U32)steps[j] + (U32)to_int(sums[j] * scales[j])));
      results[j] = (F32)((U32)total & kept_bits) * float_power(exponents[j] - unit.alignment_bits);
    }
    if (any(unusual)) [[unlikely]] {
      for (int j = 0; j < kTileVectors; ++j)
        results[j] = mended(slab, j, weights[j], steps[j], sums[j], results[j]);
    }
    for (int j = 0; j < kTileVectors; ++j) sums[j] = results[j];
  }

  static FAKELOWP_INLINE I32 crowded(I32 steps) { return (U32)steps + kRoomForC > 2u * kRoomForC; }

  // Sums that are all zero, or already not finite, need no second pass.
  FAKELOWP_INLINE F32 mended(const Slab& slab, int vector, I32 weight, I32 steps, F32 c,
                             F32 result) const {
    const I32 finite = abs(c) < kInfinity, empty = (weight < kNoTerm) & (c == 0);
    const I32 hard = outside_quick_range(at_least(weight, exponent_of(c))) | crowded(steps);
    if (any((hard & finite & ~empty) | (weight > kHighestQuick))) {
      return sum(slab, kBlock, Consecutive{}, vector, weight, c);
    }
    return finite ? result : c;
  }

  int lowest;
  std::uint32_t kept_bits;
};

struct WidenedStep : GeneralStep {
  using GeneralStep::GeneralStep;

  void operator()(const Slab& slab, Row& sums) const {
    Row products{};
    for (const int first : {0, 2}) {
      advance(slab, unit.block / 2, [first](int i) { return first + i / 2 * 4 + i % 2; }, products);
    }
    const Narrower narrow(unit.result);
    for (int j = 0; j < slab.vectors; ++j) sums[j] = narrow(products[j] + sums[j]);
  }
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

}  // namespace

Advance choose_nvidia(const MatrixUnit& unit) {
  if (unit.family == Family::widened) return advance_by_blocks<WidenedStep>;
  if (unit.scale_block) return advance_by_blocks<ScaledStep>;
  const bool fits_int32 = unit.alignment_bits <= 26 &&
                          (std::int64_t{4} * unit.block << unit.alignment_bits) <= std::int64_t{1}
                                                                                       << 31;
  if (fits_int32 && unit.toward_zero && unit.result.min_exponent == -126 &&
      unit.exponent_floor <= 0) {
    if (unit.block == 4) return advance_by_blocks<QuickStep<4>>;
    if (unit.block == 8) return advance_by_blocks<QuickStep<8>>;
    if (unit.block == 16) return advance_by_blocks<QuickStep<16>>;
    if (unit.block == 32) return advance_by_blocks<QuickStep<32>>;
  }
  return advance_by_blocks<GeneralStep>;
}

}  // namespace fakelowp::FAKELOWP_ISA
