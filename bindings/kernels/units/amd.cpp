// AMD's units: CDNA3's lanes, CDNA1's exact sum, and CDNA2's pairwise sum.
#include <array>

#include "kernels/units/strips.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

constexpr int kBits = 24;       // CDNA3 aligns a term to so many bits below an exponent,
constexpr int kGuardBits = 8;   // and the sum of the products to so many more.
constexpr int kFarthestC = 25;  // With two lanes, a c that lies further below is dropped.

// The i-th product of a lane.
template <int kUnitLanes>
struct InLane {
  int lane;
  constexpr int operator()(int i) const { return i * kUnitLanes + lane; }
};

// In float64, for any values.
template <int kUnitLanes>
struct GeneralLaneStep {
  explicit GeneralLaneStep(const MatrixUnit& unit) : count(unit.block / kUnitLanes) {}

  // A lane's sum, in steps of 2^(exponent - kBits).
  FAKELOWP_INLINE void lane_sums(const Slab& slab, int lane, RowOfInts& exponents,
                                 Wide (&sums)[kTileVectors]) const {
    const InLane<kUnitLanes> order{lane};
    slab.largest_exponents(count, order, exponents);
    for (int j = 0; j < kTileVectors; ++j) {
      exponents[j] = clamp_exponent(exponents[j]);
      sums[j] = Wide{};
      for (int i = 0; i < count; ++i) {
        const Wide product = each([](F64 p) { return abs(p) >= 0x1p128 ? p * kInfinity : p; },
                                  slab.product(order(i), j));
        sums[j] = sums[j] + trunc(product * double_power(kBits - exponents[j]));
      }
    }
  }

  FAKELOWP_INLINE void operator()(const Slab& slab, Row& accumulators) const {
    RowOfInts exponents[kUnitLanes];
    Wide sums[kUnitLanes][kTileVectors];
    for (int lane = 0; lane < kUnitLanes; ++lane)
      lane_sums(slab, lane, exponents[lane], sums[lane]);
    for (int j = 0; j < kTileVectors; ++j) {
      I32 top = exponents[0][j];
      Wide steps = sums[0][j];
      if constexpr (kUnitLanes == 2) {
        top = at_least(top, exponents[1][j]);
        steps = floor(steps * double_power(exponents[0][j] - top)) +
                floor(sums[1][j] * double_power(exponents[1][j] - top));
      }
      F32 c = accumulators[j];
      const I32 own = at_least(raw_exponent(c), splat<I32>(-126)), e = at_least(top, own);
      if constexpr (kUnitLanes == 2) c = ((own < e - kFarthestC) & (own < 128)) ? F32{} : c;
      const Wide fine_steps =
          floor(steps * double_power(top - e + kGuardBits)) +
          floor(widen(c) * double_power(kBits - e)) * splat<F64>(1 << kGuardBits);
      accumulators[j] =
          to_float(each(down_to_32_bits, fine_steps * double_power(e - kBits - kGuardBits)));
    }
  }

  static FAKELOWP_INLINE F64 down_to_32_bits(F64 v) {
    const F64 step = clamp(binade(v), 0x1p-126, 0x1p900) * 0x1p-31;
    const F64 inverse = (F64)((U64)splat<F64>(0x1p1023) - (U64)step);
    return whole_part<false>(v * inverse) * step + 0;
  }

  int count;
};

// In float32 and int32. The products are summed as in nvidia.cpp; an arithmetic shift then rounds
// down, and one float32 addition of two exact halves rounds to nearest.
template <int kCount, int kUnitLanes>
class LaneStep {
 public:
  static constexpr int kBlock = kCount;
  static constexpr std::uint64_t kFloatState = kDefaultFloatState;
  // Rounding down feels the faintest product, so only a zero product may have code 0.
  static constexpr int kLowestExponentOfB = 1 - kProductBias - kLowestNormal;
  using Largest = std::array<U8, kUnitLanes>;
  using General = GeneralLaneStep<kUnitLanes>;

  explicit LaneStep(const MatrixUnit&) {}

  FAKELOWP_INLINE Largest largest(LiftedRow a, const DecodedBlock<kBlock>& b) const {
    Largest codes;
#pragma GCC unroll 2
    for (int lane = 0; lane < kUnitLanes; ++lane)
      codes[lane] = largest_codes<kCount / kUnitLanes>(a, b, InLane<kUnitLanes>{lane}, U8{});
    return codes;
  }

  FAKELOWP_INLINE bool add(LiftedRow a, const DecodedBlock<kBlock>& b, const Largest& largest,
                           StripRow& sums) const {
    // Code 0 wraps around, and so passes.
    const U8 lowest = at_most(largest.front() - 1, largest.back() - 1);
    if (any_byte(lowest < splat<U8>(kLowestExponent + kProductBias - 1))) [[unlikely]]
      return false;

    I32 tops[kUnitLanes][kStripVectors];
    U32 steps[kUnitLanes][kStripVectors];
#pragma GCC unroll 2
    for (int lane = 0; lane < kUnitLanes; ++lane) {
      const U8 codes = at_least(largest[lane], splat<U8>(kNoProducts + kProductBias));
      StripRow scales;
#pragma GCC unroll 4
      for (int j = 0; j < kStripVectors; ++j) {
        tops[lane][j] = powers_of(codes, j);
        scales[j] = scale_for(tops[lane][j]);
      }
      sum_steps<kCount / kUnitLanes>(a, b, InLane<kUnitLanes>{lane}, scales, steps[lane]);
    }
#pragma GCC unroll 4
    for (int j = 0; j < kStripVectors; ++j) {
      I32 top = tops[0][j], total = (I32)steps[0][j];
      if constexpr (kUnitLanes == 2) {
        top = at_least(top, tops[1][j]);
        total = shifted_down(total, distance(top, tops[0][j])) +
                shifted_down((I32)steps[1][j], distance(top, tops[1][j]));
      }
      sums[j] = add_c(total, top, sums[j]);
    }
    return true;
  }

 private:
  // From here up, the finest step is a normal float32, and a subnormal c cannot set the exponent.
  static constexpr int kLowestExponent = kLowestNormal + kBits + kGuardBits;
  static constexpr int kNoProducts = -149;  // Low enough to leave any c as it is.
  static constexpr int kLongestShift = 31, kGuardMask = (1 << kGuardBits) - 1;

  static FAKELOWP_INLINE F32 scale_for(I32 power) {
    return quotient((I32)splat(1 << kBits), power);
  }
  static FAKELOWP_INLINE I32 distance(I32 power, I32 lower) {
    return (power - lower) >> kMantissaBits;
  }
  static FAKELOWP_INLINE I32 shifted_down(I32 x, I32 bits) {
    return x >> at_most(bits, splat<I32>(kLongestShift));
  }

  static FAKELOWP_INLINE F32 add_c(I32 products, I32 top, F32 accumulator) {
    const I32 own = power_below(accumulator), power = at_least(top, own);
    I32 ignored = own == kNonFinitePower;
    if constexpr (kUnitLanes == 2) ignored |= distance(power, own) > kFarthestC;
    const F32 c = (F32)((I32)accumulator & ~ignored);
    const F32 step = quotient(power, (I32)splat(1 << kBits));

    // The sum is `whole` steps, and `guard` 256ths of one.
    const I32 inward = to_int(c * scale_for(power)), down = distance(power, top);
    const I32 whole = shifted_down(products, down) + inward + (to_float(inward) * step > c);
    const I32 up = at_least(kGuardBits - down, I32{});
    I32 guard =
        shifted_down((I32)((U32)products << (U32)up), up - (kGuardBits - down)) & kGuardMask;

    // Only 32 bits are kept, so each bit of `whole` beyond 24 costs a guard bit.
    const I32 beyond = ((whole ^ (whole >> kLongestShift)) >> (kBits - 1)) | 1;
    guard &= -to_int((F32)power_below(to_float(beyond)));

    const F32 low =
        to_float(((whole & kGuardMask) << kGuardBits) | guard) * (1.0f / (1 << kGuardBits));
    const F32 sum = (to_float(whole & ~kGuardMask) + low) * step;
    return own == kNonFinitePower ? accumulator : sum;
  }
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
  if (unit.lanes == 2)
    return unit.block == 16 ? advance_by_strips<LaneStep<16, 2>>
                            : advance_by_blocks<GeneralLaneStep<2>>;
  if (unit.block == 4) return advance_by_strips<LaneStep<4, 1>>;
  return unit.block == 8 ? advance_by_strips<LaneStep<8, 1>>
                         : advance_by_blocks<GeneralLaneStep<1>>;
}

}  // namespace fakelowp::FAKELOWP_ISA
