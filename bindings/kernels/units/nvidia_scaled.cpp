// NVIDIA's block-scaled units, quickly. There are two methods:
//
// 1. Without groups, scales that are powers of two are folded into the operands and into their
//    exponents, and the step of nvidia.cpp then needs no change. A strip goes to the general step
//    if a scale is no power of two, or a folded value is outside the range that the step takes.
// 2. With groups, operands have four bits, so float32 sums a group exactly, at the speed of an
//    ordinary product. Only the four sums of a block are aligned in float64.
#include "kernels/units/nvidia_step.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

// Down to here, the last bit of a folded value is still that of a normal float32.
constexpr int kLowestFolded = -110;

struct Folded {
  F32 value;
  I32 exponent;
  I32 is_zero;
};

class Folder {
 public:
  FAKELOWP_INLINE Folder(F32 scale, int min_exponent, const MatrixUnit& unit)
      : scale_(scale), lowest_(splat<I32>(min_exponent)) {
    const I32 is_power = (I32)scale == power_below(scale);
    exponent_ = is_power ? exponent_of(scale, unit.min_exponent_scale) : splat<I32>(kZeroExponent);
  }

  // Sets the lanes of `unfit` that the quick step cannot take. Zeros may have any finite scale.
  FAKELOWP_INLINE Folded operator()(F32 x, I32& unfit) const {
    const Folded y{x * scale_, at_least(raw_exponent(x), lowest_) + exponent_, x == 0};
    const I32 outside = (y.exponent < kLowestFolded) | (y.exponent >= kModerateExponent);
    unfit |= is_large(y.value) | (outside & ~y.is_zero);
    return y;
  }

 private:
  F32 scale_;
  I32 lowest_, exponent_;
};

class FoldedProduct {
 public:
  static constexpr int kBlock = 32;

  FoldedProduct(const MatrixUnit& unit, const Block& block)
      : unit_(unit),
        step_(unit),
        block_(block),
        scratch_(2 * sizeof(float) * kBlockRows * kRowStrideA),
        a_{scratch_.as<float>(), scratch_.as<std::int32_t>() + kBlockRows * kRowStrideA} {}

  // These two say whether they could. If not, they have changed nothing in the Block.

  bool fold_a() const {
    I32 unfit{};
    for (Index k = 0; k < block_.depth; k += kBlock) {
      const Index run = run_of(k);
      for (Index row = 0; row < block_.rows; ++row) {
        const Folder fold(splat(*block_.scale_a.at(row, run).data), unit_.min_exponent_a, unit_);
        const LiftedRow to = a_.at(row, k);
        for (int i = 0; i < kBlock; i += kLanes) {
          const Folded x = fold(load(block_.a + row * kRowStrideA + k + i), unfit);
          store(to.values + i, x.value * kUp);
          store(to.deficits + i,
                (U32)(kModerateExponent - x.exponent) * 0x01010101 | (U32)x.is_zero);
        }
      }
    }
    return !any(unfit);
  }

  bool advance(const Block& strip) {
    const int vectors = static_cast<int>(ceil_div(strip.columns, kLanes));
    I32 large{};
    for (int row = 0; row < strip.rows; ++row) {
      for (int j = 0; j < kStripVectors; ++j) {
        const F32 sum = j < vectors ? strip.load_sums(row, j) : F32{};
        large |= (abs(sum) >= kLargestLifted) & (abs(sum) < kInfinity);
        sums_[row][j] = sum * kUp;
      }
    }
    bool fits = !any(large);
    in_float_state(Step::kFloatState, [&] {
      DecodedBlock<kBlock> b;
      for (Index k = 0; fits && k < strip.depth; k += kBlock)
        fits = fold_b(strip, k, b) && add(b, k);
    });
    for (int row = 0; fits && row < strip.rows; ++row) {
      for (F32& sum : sums_[row]) sum *= kDown;
      strip.from(row, 0).store_tile(sums_[row], 1, vectors);
    }
    return fits;
  }

 private:
  using Step = AlignedStep<kBlock, Truncating<kTowardZeroFloatState>, 2>;

  Index run_of(Index k) const { return (block_.first_k + k) / unit_.scale_block; }

  bool fold_b(const Block& strip, Index first_k, DecodedBlock<kBlock>& b) const {
    const Index run = run_of(first_k), depth = std::min<Index>(kBlock, strip.depth - first_k);
    I32 unfit{};
#pragma GCC unroll 4
    for (int j = 0; j < kStripVectors; ++j) {
      const Index columns = strip.columns - j * kLanes, present = columns > 0 ? depth : 0;
      const F32 scale =
          present ? load_first(strip.scale_b.at(run, j * kLanes).data, columns) : F32{};
      const Folder fold(scale, unit_.min_exponent_b, unit_);
      const Index start = offset_in_strip(first_k, j, strip.panel_stride);
      const float* const values = strip.b;
      for (int k = 0; k < kBlock; ++k) {
        const Folded x =
            fold(k < present ? load(values + start + k * kPanelColumns) : F32{}, unfit);
        const U8 codes = (U8)((U32)((x.exponent + kCodeBias) & ~x.is_zero) << code_position(j));
        b.rows[k][j] = x.value;
        b.row_codes[k] = j ? b.row_codes[k] | codes : codes;
      }
    }
    return !any(unfit);
  }

  // All rows' exponents come first, so that no product waits for them.
  __attribute__((noinline)) bool add(const DecodedBlock<kBlock>& b, Index k) {
    const LiftedRow first = a_.at(0, k);
    const Index rows = block_.rows;
    U8 largest[kBlockRows];
    for (Index row = 0; row < rows; ++row) largest[row] = step_.largest(first.at(row, 0), b);
    for (Index row = 0; row < rows; ++row) {
      const LiftedRow a = first.at(row, 0);
      a.prefetch();
      if (!step_.add(a, b, largest[row], sums_[row])) [[unlikely]]
        return false;
    }
    return true;
  }

  const MatrixUnit& unit_;
  const Step step_;
  const Block& block_;
  const Scratch scratch_;
  const LiftedRow a_;
  StripRow sums_[kBlockRows];
};

void advance_folded(const DotCall& call, const Block& block) {
  const MatrixUnit& unit = std::get<MatrixUnit>(call.unit);
  const Advance general = choose_general_nvidia(unit);
  FoldedProduct product(unit, block);
  if (!product.fold_a()) return general(call, block);
  for (Index column = 0; column < block.columns; column += kStripColumns) {
    Block strip = block.from(0, column);
    strip.columns = std::min(strip.columns, kStripColumns);
    if (!product.advance(strip)) general(call, strip);
  }
}

class GroupedProduct {
 public:
  static constexpr int kBlock = 64, kGroup = 16, kGroups = kBlock / kGroup;

  GroupedProduct(const MatrixUnit& unit, const Block& block) : aligner_{unit}, block_(block) {
    for (Index first = 0; first < round_up(block.depth, kBlock); first += kGroup) {
      const Index run = run_of(first);
      for (Index row = 0; row < block.rows; ++row) {
        const float scale = first < block.depth ? *block.scale_a.at(row, run).data : 0;
        const float* const values = block.a + row * kRowStrideA + first;
        std::int32_t nonzero = 0;
        for (int k = 0; k < kGroup; ++k) nonzero |= (values[k] != 0) * (1 << k);
        left_[first / kGroup][row] = {scale, exponent_of(splat(scale), unit.min_exponent_scale)[0],
                                      nonzero};
      }
    }
  }

  void advance(const Block& panel) {
    const int vectors =
        static_cast<int>(std::min<Index>(kTileVectors, ceil_div(panel.columns, kLanes)));
    Row sums[kBlockRows];
    for (int row = 0; row < panel.rows; ++row) {
      for (int j = 0; j < kTileVectors; ++j)
        sums[row][j] = j < vectors ? panel.load_sums(row, j) : F32{};
    }
    for (Index k = 0; k < panel.depth; k += kBlock) {
      decode(panel, k);
      // In two loops, whose short bodies let the CPU work on several rows at once.
      Row totals[kBlockRows][kGroups];
      for (Index row = 0; row < panel.rows; ++row)
        sum_groups(panel.a + row * kRowStrideA + k, totals[row]);
      for (Index row = 0; row < panel.rows; ++row) {
        for (int j = 0; j < vectors; ++j) sums[row][j] = add(totals[row], row, k, j, sums[row][j]);
      }
    }
    for (int row = 0; row < panel.rows; ++row) panel.from(row, 0).store_tile(sums[row], 1, vectors);
  }

 private:
  // A group's scale, that scale's exponent, and a bit for each of its values that is not zero.
  struct LeftGroup {
    double scale;
    std::int32_t exponent, nonzero;
  };
  struct RightGroup {
    Wide scale;
    I32 exponent, nonzero;
  };

  Index run_of(Index k) const { return (block_.first_k + k) / aligner_.unit.scale_block; }

  void decode(const Block& panel, Index first_k) {
    for (int g = 0; g < kGroups; ++g) {
      const Index first = first_k + g * kGroup, run = run_of(first);
      for (int j = 0; j < kTileVectors; ++j) {
        const Index columns = panel.columns - j * kLanes,
                    present = columns > 0 ? panel.depth - first : 0;
        const F32 scale =
            present > 0 ? load_first(panel.scale_b.at(run, j * kLanes).data, columns) : F32{};
        const float* const values = panel.b;
        I32 nonzero{};
#pragma GCC unroll 16
        for (int k = 0; k < kGroup; ++k) {
          const F32 x =
              k < present ? load(values + (first + k) * kPanelColumns + j * kLanes) : F32{};
          b_[g * kGroup + k][j] = x;
          nonzero |= (x != 0) & (1 << k);
        }
        right_[g][j] = {widen(scale), exponent_of(scale, aligner_.unit.min_exponent_scale),
                        nonzero};
      }
    }
  }

  FAKELOWP_INLINE void sum_groups(const float* a, Row (&totals)[kGroups]) const {
    Row found[kGroups] = {};
#pragma GCC unroll 4
    for (int i = 0; i < kGroup; ++i) {
#pragma GCC unroll 4
      for (int g = 0; g < kGroups; ++g) {
        const int k = g * kGroup + i;
#pragma GCC unroll 4
        for (int j = 0; j < kTileVectors; ++j)
          found[g][j] = add_product(splat(a[k]), b_[k][j], found[g][j]);
      }
    }
#pragma GCC unroll 4
    for (int g = 0; g < kGroups; ++g) {
#pragma GCC unroll 4
      for (int j = 0; j < kTileVectors; ++j) totals[g][j] = found[g][j];
    }
  }

  FAKELOWP_INLINE F32 add(const Row (&totals)[kGroups], Index row, Index k, int vector,
                          F32 c) const {
    const int bits = aligner_.unit.alignment_bits;
    I32 largest = exponent_of(c, kLowestNormal);
#pragma GCC unroll 4
    for (int g = 0; g < kGroups; ++g) {
      const LeftGroup& left = left_[k / kGroup + g][row];
      const RightGroup& right = right_[g][vector];
      const I32 is_empty = (right.nonzero & left.nonzero) == 0;
      largest = is_empty ? largest : at_least(largest, right.exponent + left.exponent);
    }
    const I32 e = clamp_exponent(at_least(largest, splat<I32>(aligner_.unit.exponent_floor)));
    const Wide gain = aligner_.scale(e);
    Wide steps{};
#pragma GCC unroll 4
    for (int g = 0; g < kGroups; ++g) {
      const Wide scale = right_[g][vector].scale * splat<F64>(left_[k / kGroup + g][row].scale);
      steps = steps + trunc(widen(totals[g][vector]) * scale * gain);
    }
    // Only where a step is finer than float32's subnormals does the truncation need care.
    if (any((largest < kLowestExponent + bits) & (largest > kNoTerm))) [[unlikely]]
      return finish_tiny(steps, c, e);
    constexpr std::uint64_t kKept = ~std::uint64_t{0} << (Traits<F64>::kMantissa - kMantissaBits);
    const Wide sum = (steps + trunc(widen(c) * gain)) * double_power(e - bits);
    return to_float({(F64)((U64)sum.low & kKept), (F64)((U64)sum.high & kKept)}) + 0;
  }

  __attribute__((noinline)) F32 finish_tiny(Wide steps, F32 c, I32 exponent) const {
    return aligner_.finish(steps, c, exponent);
  }

  const Aligner aligner_;
  const Block& block_;
  LeftGroup left_[kBlockDepth / kGroup][kBlockRows];
  RightGroup right_[kGroups][kTileVectors];
  Row b_[kBlock];
};

void advance_grouped(const DotCall& call, const Block& block) {
  GroupedProduct product(std::get<MatrixUnit>(call.unit), block);
  for (Index column = 0; column < block.columns; column += kPanelColumns)
    product.advance(block.from(0, column));
}

// Whether a format of four bits that starts here has products well within float32's range.
bool is_near_one(int min_exponent) { return std::abs(min_exponent) < kModerateExponent; }

}  // namespace

Advance choose_scaled(const MatrixUnit& unit) {
  if (!truncates(unit) || unit.flush_a_below || unit.flush_b_below) return nullptr;
  if (unit.group > 1) {
    const bool fits = unit.block == GroupedProduct::kBlock &&
                      unit.group == GroupedProduct::kGroup &&
                      unit.result.mantissa_bits == kMantissaBits &&
                      is_near_one(unit.min_exponent_a) && is_near_one(unit.min_exponent_b);
    return fits ? advance_grouped : nullptr;
  }
  const bool fits = unit.block == FoldedProduct::kBlock && fits_int32(16, unit) &&
                    kLowestExponent <= unit.exponent_floor && unit.exponent_floor <= 0;
  return fits ? advance_folded : nullptr;
}

}  // namespace fakelowp::FAKELOWP_ISA
