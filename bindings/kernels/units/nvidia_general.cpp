// NVIDIA's block-scaled units, and the choice among the steps in float64.
#include "kernels/units/nvidia_general.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

struct ScaledStep : Aligner {
  explicit ScaledStep(const MatrixUnit& unit) : Aligner{unit} {}

  struct Scale {
    Wide factor;
    I32 exponent;
  };

  // A scale of 2^-127 is a float32 subnormal, whose exponent field reads as just that.
  Scale scale_at(const Slab& slab, int k, int vector) const {
    const Block& panel = *slab.panel;
    const Index run = (panel.first_k + slab.first_k + k) / unit.scale_block;
    const F32 left = splat(*panel.scale_a.at(slab.row, run).data);
    const F32 right =
        load_first(panel.scale_b.at(run, vector * kLanes).data, panel.columns - vector * kLanes);
    return {widen(left) * widen(right), exponent_of(left, unit.min_exponent_scale) +
                                            exponent_of(right, unit.min_exponent_scale)};
  }

  void operator()(const Slab& slab, Row& sums) const {
    if (unit.group > 1) return by_groups(slab, sums);
    RowOfInts exponents;
    slab.largest_exponents(unit.block, Consecutive{}, exponents);
    for (int j = 0; j < slab.vectors; ++j) {
      const Scale s = scale_at(slab, 0, j);
      const auto product = [&](int k) { return slab.product(k, j) * s.factor; };
      sums[j] = sum(unit.block, product, exponents[j] + s.exponent, sums[j]);
    }
  }

  void by_groups(const Slab& slab, Row& sums) const {
    const int groups = static_cast<int>(
        ceil_div(std::min<Index>(unit.block, slab.panel->depth - slab.first_k), unit.group));
    Wide terms[kLongestBlock / 2][kTileVectors];
    RowOfInts largest, exponents;
    for (I32& exponent : largest) exponent = splat<I32>(kZeroExponent);
    for (int g = 0; g < groups; ++g) {
      slab.largest_exponents(unit.group, Consecutive{g * unit.group}, exponents);
      for (int j = 0; j < slab.vectors; ++j) {
        const Scale s = scale_at(slab, g * unit.group, j);
        Wide total{};
        for (int k = g * unit.group; k < (g + 1) * unit.group; ++k)
          total = total + slab.product(k, j);
        terms[g][j] = total * s.factor;
        largest[j] = exponents[j] < kNoTerm ? largest[j] : at_least(largest[j], s.exponent);
      }
    }
    for (int j = 0; j < slab.vectors; ++j) {
      const I32 e = alignment(largest[j], sums[j]);
      Wide steps{};
      for (int g = 0; g < groups; ++g) steps = steps + trunc(terms[g][j] * scale(e));
      sums[j] = finish(steps, sums[j], e);
    }
  }
};

}  // namespace

Advance choose_general_nvidia(const MatrixUnit& unit) {
  if (unit.scale_block) return advance_by_blocks<ScaledStep>;
  return unit.family == Family::widened ? advance_by_blocks<GeneralWidenedStep>
                                        : advance_by_blocks<GeneralAlignedStep>;
}

}  // namespace fakelowp::FAKELOWP_ISA
