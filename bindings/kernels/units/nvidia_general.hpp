// NVIDIA's units in float64, which holds every term and every sum, whatever the parameters.
#pragma once

#include "kernels/units/blocks.hpp"

namespace fakelowp::FAKELOWP_ISA {

// Counts a block's terms in steps of 2^(E - alignment_bits), where E is the largest exponent.
struct Aligner {
  MatrixUnit unit;

  FAKELOWP_INLINE I32 alignment(I32 largest_exponent, F32 c) const {
    const I32 exponent = at_least(largest_exponent, exponent_of(c, unit.result.min_exponent));
    return clamp_exponent(at_least(exponent, splat<I32>(unit.exponent_floor)));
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

  // product(i) is the block's i-th product.
  template <class Product>
  FAKELOWP_INLINE F32 sum(int count, Product product, I32 largest_exponent, F32 c) const {
    const I32 e = alignment(largest_exponent, c);
    const Wide gain = scale(e);
    Wide steps{};
    for (int i = 0; i < count; ++i) steps = steps + trunc(product(i) * gain);
    return finish(steps, c, e);
  }
};

// A widened unit takes the products with k mod 4 in {0, 1}, and then those with k mod 4 in {2, 3}.
struct AlternatePairs {
  int half;
  constexpr int operator()(int i) const { return 2 * half + i / 2 * 4 + i % 2; }
};

struct GeneralAlignedStep : Aligner {
  explicit GeneralAlignedStep(const MatrixUnit& unit) : Aligner{unit} {}

  void operator()(const Slab& slab, Row& sums) const { add(slab, unit.block, Consecutive{}, sums); }

  template <class Order>
  void add(const Slab& slab, int count, Order order, Row& sums) const {
    RowOfInts exponents;
    slab.largest_exponents(count, order, exponents);
    for (int j = 0; j < slab.vectors; ++j) {
      const auto product = [&](int i) { return slab.product(order(i), j); };
      sums[j] = sum(count, product, exponents[j], sums[j]);
    }
  }
};

// Two chained steps, each over half of the block, whose result is then added to c.
struct GeneralWidenedStep : GeneralAlignedStep {
  explicit GeneralWidenedStep(const MatrixUnit& unit)
      : GeneralAlignedStep(unit), narrow(unit.result) {}

  void operator()(const Slab& slab, Row& sums) const {
    Row products{};
    for (const int half : {0, 1}) add(slab, unit.block / 2, AlternatePairs{half}, products);
    for (int j = 0; j < slab.vectors; ++j) sums[j] = narrow(products[j] + sums[j]);
  }

  Narrower narrow;
};

Advance choose_general_nvidia(const MatrixUnit& unit);

}  // namespace fakelowp::FAKELOWP_ISA
