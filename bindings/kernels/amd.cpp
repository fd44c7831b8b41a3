// AMD's units: CDNA3's lanes, CDNA1's exact sum, and CDNA2's pairwise sum.
#include "kernels/blocks.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

template <int kUnitLanes>
struct LaneStep {
  static constexpr int kBits = 24;
  explicit LaneStep(const MatrixUnit& unit) : count(unit.block / kUnitLanes) {}

  // A lane's sum, in steps of 2^(weight - kBits).
  FAKELOWP_INLINE void lane_sums(const Slab& slab, int lane, RowOfInts& weights,
                                 Wide (&sums)[kTileVectors]) const {
    const auto order = [lane](int i) { return i * kUnitLanes + lane; };
    slab.largest_weights(count, order, weights);
    Row scales;
    RowOfInts steps;
    for (int j = 0; j < kTileVectors; ++j)
      scales[j] = float_power(kBits - at_least(weights[j], splat<I32>(kLowestQuick)));
    slab.quick_sums(count, order, scales, steps);
    for (int j = 0; j < kTileVectors; ++j) {
      const bool hard = any(outside_quick_range(weights[j]) & (weights[j] > kNoTerm));
      weights[j] = tamed(weights[j]);
      sums[j] = widen(steps[j]);
      if (hard) [[unlikely]] {
        sums[j] = Wide{};
        for (int i = 0; i < count; ++i) {
          const Wide product = each([](F64 p) { return abs(p) >= 0x1p128 ? p * kInfinity : p; },
                                    slab.product(order(i), j));
          sums[j] = sums[j] + trunc(product * double_power(kBits - weights[j]));
        }
      }
    }
  }

  FAKELOWP_INLINE void operator()(const Slab& slab, Row& accumulators) const {
    RowOfInts weights[kUnitLanes];
    Wide sums[kUnitLanes][kTileVectors];
    for (int lane = 0; lane < kUnitLanes; ++lane) lane_sums(slab, lane, weights[lane], sums[lane]);
    for (int j = 0; j < kTileVectors; ++j) {
      I32 top = weights[0][j];
      Wide steps = sums[0][j];
      if constexpr (kUnitLanes == 2) {
        top = at_least(top, weights[1][j]);
        steps = floor(steps * double_power(weights[0][j] - top)) +
                floor(sums[1][j] * double_power(weights[1][j] - top));
      }
      F32 c = accumulators[j];
      const I32 own = at_least(exponent_of(c), splat<I32>(-126)), e = at_least(top, own);
      if constexpr (kUnitLanes == 2) c = ((own < e - 25) & (own < 128)) ? F32{} : c;
      const Wide fine_steps = floor(steps * double_power(top - e + 8)) +
                              floor(widen(c) * double_power(kBits - e)) * splat<F64>(256);
      accumulators[j] = to_float(each(down_to_32_bits, fine_steps * double_power(e - 32)));
    }
  }

  static FAKELOWP_INLINE F64 down_to_32_bits(F64 v) {
    const F64 step = clamp(binade(v), 0x1p-126, 0x1p900) * 0x1p-31;
    const F64 inverse = (F64)((U64)splat<F64>(0x1p1023) - (U64)step);
    return whole_part<false>(v * inverse) * step + 0;
  }

  int count;
};

struct ExactStep {
  explicit ExactStep(const MatrixUnit& unit) : block(unit.block) {}

  // Shewchuk's expansion: parts that do not overlap, smallest first, and add up to the exact sum.
  // Added from the top, the first addition that is inexact tells on which side the rest lies.
  F64 sum_to_odd(F64* parts) const {
    F64 plain = parts[0];
    for (int n = 1; n <= block; ++n) {
      plain += parts[n];
      for (int i = 0; i < n; ++i) parts[i] = add_with_error(parts[n], parts[i]);
    }
    F64 sum = parts[block], error{};
    for (int i = block - 1; i >= 0; --i) {
      const F64 found = add_with_error(sum, error == 0 ? parts[i] : F64{});
      error = error == 0 ? found : error;
    }
    return abs(plain) < kInfinity ? to_odd(sum, error) : plain;
  }

  // Sums in float64, and says whether that was exact.
  FAKELOWP_INLINE bool plain_sum(const Slab& slab, int vector, Wide& sum) const {
#if defined(__AVX512F__)
    Wide below = sum;  // The exact sum lies between the two.
    for (int k = 0; k < block; ++k) {
      const Wide b = widen(slab.b[k][vector]);
      const F64 a = splat<F64>(slab.a[k]);
      sum = each(
          [a](F64 x, F64 c) -> F64 {
            return _mm512_fmadd_round_pd(a, x, c, _MM_FROUND_TO_POS_INF | _MM_FROUND_NO_EXC);
          },
          b, sum);
      below = each(
          [a](F64 x, F64 c) -> F64 {
            return _mm512_fmadd_round_pd(a, x, c, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
          },
          b, below);
    }
    return !any((I32)((below.low < sum.low) | (below.high < sum.high)));
#else
    I64 inexact{};
    for (int k = 0; k < block; ++k) {
      const Wide product = slab.product(k, vector);
      inexact |= (abs(add_with_error(sum.low, product.low)) > 0) |
                 (abs(add_with_error(sum.high, product.high)) > 0);
    }
    return !any((I32)inexact);
#endif
  }

  FAKELOWP_INLINE void operator()(const Slab& slab, Row& sums) const {
    for (int j = 0; j < slab.vectors; ++j) {
      Wide sum = widen(sums[j]);
      if (!plain_sum(slab, j, sum)) [[unlikely]] {
        F64 low[kLongestBlock + 1], high[kLongestBlock + 1];
        low[0] = widen(sums[j]).low, high[0] = widen(sums[j]).high;
        for (int k = 0; k < block; ++k) {
          low[k + 1] = slab.product(k, j).low, high[k + 1] = slab.product(k, j).high;
        }
        sum = {sum_to_odd(low), sum_to_odd(high)};
      }
      sums[j] = to_float(sum + Wide{});
    }
  }

  int block;
};

// Its operands arrive flushed. A kBlock of 0 stands for any length.
template <int kBlock>
struct PairwiseStep {
  explicit PairwiseStep(const MatrixUnit& unit) : any_block(unit.block) {}

  static FAKELOWP_INLINE F32 result(F32 x) {
    return abs(x) < 0x1p-126f ? with_sign_of(F32{}, x) : x;
  }

  FAKELOWP_INLINE void operator()(const Slab& slab, Row& sums) const {
    const int block = kBlock ? kBlock : any_block;
    for (int j = 0; j < kTileVectors; ++j) {
      F32 terms[kBlock ? kBlock : kLongestBlock];
      for (int k = 0; k < block; ++k) terms[k] = result(slab.a[k] * slab.b[k][j]);
      for (int count = block / 2; count > 0; count /= 2) {
        for (int k = 0; k < count; ++k) terms[k] = result(terms[2 * k] + terms[2 * k + 1]);
      }
      sums[j] = result(zero_below(sums[j], 0x1p-126f) + terms[0]);
    }
  }

  int any_block;
};

}  // namespace

Advance choose_amd(const MatrixUnit& unit) {
  if (unit.family == Family::exact) return advance_by_blocks<ExactStep>;
  if (unit.family == Family::pairwise) {
    if (unit.block == 2) return advance_by_blocks<PairwiseStep<2>>;
    return unit.block == 4 ? advance_by_blocks<PairwiseStep<4>>
                           : advance_by_blocks<PairwiseStep<0>>;
  }
  return unit.lanes == 2 ? advance_by_blocks<LaneStep<2>> : advance_by_blocks<LaneStep<1>>;
}

}  // namespace fakelowp::FAKELOWP_ISA
