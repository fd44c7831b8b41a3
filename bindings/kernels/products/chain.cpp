// Dot products that take one k at a time: a tile of accumulators stays in registers.
#include "kernels/products/gemm.hpp"
#include "kernels/vector/wide.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

// A step maps (a, b, sum) to the next sum. kRows is the tile height that leaves it registers.

struct FusedStep {
  static constexpr int kRows = kTileRows;
  explicit FusedStep(const Chain&) {}
  FAKELOWP_INLINE F32 operator()(F32 a, F32 b, F32 sum) const { return fma(a, b, sum); }
};

// With at most 11 significant bits, passing through float32 changes neither rounding.
struct HalfStep {
  static constexpr int kRows = 4;
  explicit HalfStep(const Chain&) {}
  FAKELOWP_INLINE F32 operator()(F32 a, F32 b, F32 sum) const {
    return through_half(sum + through_half(a * b));
  }
};

template <bool kFlushSums>
struct FlushingHalfStep {
  static constexpr int kRows = 4;
  static constexpr float kSmallestNormal = 0x1p-14f;
  explicit FlushingHalfStep(const Chain&) {}
  FAKELOWP_INLINE F32 operator()(F32 a, F32 b, F32 sum) const {
    const F32 product = through_half(flush(a, kSmallestNormal) * flush(b, kSmallestNormal));
    sum = through_half(sum + flush(product, kSmallestNormal));
    return kFlushSums ? flush(sum, kSmallestNormal) : sum;
  }
};

// Narrower leaves a NaN's low bits clear, so no carry here can turn one into a number.
struct BfloatStep {
  static constexpr int kRows = 3;
  explicit BfloatStep(const Chain&) {}
  static FAKELOWP_INLINE F32 narrow(F32 x) {
    const U32 bits = (U32)x;
    return (F32)((bits + 0x7FFFu + ((bits >> 16) & 1)) & 0xFFFF0000u);
  }
  FAKELOWP_INLINE F32 operator()(F32 a, F32 b, F32 sum) const {
    return narrow(sum + narrow(a * b));
  }
};

// Any chain. float64 holds the product exactly, and the sum rounded to odd.
struct GeneralStep {
  static constexpr int kRows = 1;
  explicit GeneralStep(const Chain& chain) : unit(chain) {}

  F64 step(F64 a, F64 b, F64 sum) const {
    if (unit.flush_products) {
      a = flush(a, unit.smallest_normal_operand);
      b = flush(b, unit.smallest_normal_operand);
    }
    F64 product = a * b;
    if (!unit.fused) product = round_bits<Rounding::nearest_even>(product, unit.product);
    if (unit.flush_products)
      product = flush(product, power_of_two<double>(unit.product.min_exponent));
    const F64 error = add_with_error(sum, product);
    sum = round_bits<Rounding::nearest_even>(to_odd(sum, error), unit.accumulator);
    return unit.flush_sums ? flush(sum, power_of_two<double>(unit.accumulator.min_exponent)) : sum;
  }

  F32 operator()(F32 a, F32 b, F32 sum) const {
    return in_double([this](F64 x, F64 y, F64 z) { return step(x, y, z); }, a, b, sum);
  }

  Chain unit;
};

template <class Step, int kRows, int kVectors>
void advance_tile(const Step& step, const Block& tile) {
  F32 sums[kRows][kVectors];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      __builtin_prefetch(tile.out + i * tile.out_stride + j * kLanes, 1);
      sums[i][j] = tile.load_sums(i, j);
    }
  }
  const float* b = tile.b;
  for (const float *a = tile.a, *end = a + tile.depth; a != end; ++a, b += kPanelColumns) {
    F32 row_of_b[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) row_of_b[j] = load(b + j * kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const F32 x = splat(a[i * kRowStrideA]);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) sums[i][j] = step(x, row_of_b[j], sums[i][j]);
    }
  }
  if constexpr (std::is_same_v<Step, FusedStep> && kRows == kTileRows && kVectors == kTileVectors) {
    if (tile.columns >= kPanelColumns && (!tile.write || tile.write->is_quick())) {
      const auto store_all = [&, out = tile.out, stride = tile.out_stride](auto narrow)
                                 __attribute__((always_inline)) {
#pragma GCC unroll 8
                                   for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
                                     for (int j = 0; j < kVectors; ++j)
                                       store(out + i * stride + j * kLanes, narrow(sums[i][j]));
                                   }
                                 };
      return tile.write ? tile.write->specialise_quick(store_all)
                        : store_all([](F32 x) { return x; });
    }
  }
  // By way of memory, so that the rounding is compiled once per tile and not once per register.
  F32 results[kRows][kVectors];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) results[i][j] = sums[i][j];
  }
  tile.store_tile(results[0], kRows, kVectors);
}

// Picks the largest tile that fits what is left of the block.
template <class Step, int kRows = Step::kRows, int kVectors = kTileVectors>
FAKELOWP_INLINE void advance_fitting_tile(const Step& step, const Block& tile) {
  if constexpr (kRows > 1) {
    if (tile.rows < kRows) return advance_fitting_tile<Step, kRows - 1, kVectors>(step, tile);
  }
  if constexpr (kVectors > 1) {
    if (tile.columns <= (kVectors - 1) * kLanes) {
      return advance_fitting_tile<Step, kRows, kVectors - 1>(step, tile);
    }
  }
  advance_tile<Step, kRows, kVectors>(step, tile);
}

template <class Step>
void advance(const DotCall& call, const Block& block) {
  const Step step(std::get<Chain>(call.unit));
  for (Index row = 0; row < block.rows; row += Step::kRows) {
    for (Index column = 0; column < block.columns; column += kPanelColumns) {
      block.upcoming.prefetch(column / kPanelColumns, ceil_div(block.columns, kPanelColumns));
      advance_fitting_tile(step, block.from(row, column));
    }
  }
}

bool is_bfloat(const Narrowing& n) {
  return n.mantissa_bits == 7 && n.min_exponent == -126 && n.overflow == kInfinity && is_plain(n);
}

}  // namespace

Advance choose_chain(const DotCall& call) {
  const Chain& unit = std::get<Chain>(call.unit);
  const auto all_are = [&](bool (*is)(const Narrowing&)) {
    return !unit.fused && is(call.read_a) && is(call.read_b) && is(unit.product) &&
           is(unit.accumulator) && unit.product.overflow == kInfinity &&
           unit.accumulator.overflow == kInfinity;
  };
  if (is_fused_in_float32(unit)) return advance<FusedStep>;
  if (kConvertsHalves && unit.flush_products && all_are(is_half)) {
    return unit.flush_sums ? advance<FlushingHalfStep<true>> : advance<FlushingHalfStep<false>>;
  }
  if (unit.flush_products || unit.flush_sums) return advance<GeneralStep>;
  if (kConvertsHalves && all_are(is_half)) return advance<HalfStep>;
  return all_are(is_bfloat) ? advance<BfloatStep> : advance<GeneralStep>;
}

}  // namespace fakelowp::FAKELOWP_ISA
