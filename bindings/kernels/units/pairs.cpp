// Units that add two neighbouring products, and then add that to the sum: Arm's, POWER10's, and
// x86's for 8-bit integers.
//
// Each has a general step in float64, and a quick one in float32. The quick step is taken where the
// magnitudes in a tile's operands show that every product is exact in float32, and that nothing
// will be flushed or will overflow. Infinities and NaN pass through both steps alike.
//
// Arm rounds to odd. Its quick step runs while the CPU rounds downward: x + y is then the exact
// sum's lower neighbour, and -(-x - y) its upper one. If they differ, exactly one of them is odd.
// If they do not, the upper one also has the sign that IEEE 754 gives a zero.
#include "core/float_state.hpp"
#include "kernels/units/blocks.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

constexpr int kQuickRows = kRegisters / 8;
constexpr float kSmallestNormal = 0x1p-126f;

// The smallest and the largest of some values, leaving out zeros, infinities and NaN.
struct Magnitudes {
  double smallest, largest;
};

class MagnitudeFinder {
 public:
  FAKELOWP_INLINE void include(F32 x) {
    const F32 magnitude = abs(x);
    smallest_ = at_most(smallest_, magnitude > 0 ? magnitude : splat(kInfinity));
    largest_ = at_least(largest_, magnitude < kInfinity ? magnitude : F32{});
  }

  Magnitudes found() const {
    Magnitudes all{kInfinity, 0};
    for (int i = 0; i < kLanes; ++i) {
      all.smallest = std::min<double>(all.smallest, smallest_[i]);
      all.largest = std::max<double>(all.largest, largest_[i]);
    }
    return all;
  }

 private:
  F32 smallest_ = splat(kInfinity), largest_{};
};

// Whether they lie from `low` to just below `high`.
bool lie_within(Magnitudes x, double low, double high) {
  return x.smallest >= low && x.largest < high;
}

FAKELOWP_INLINE F64 add_to_odd(F64 x, F64 y) {
  const F64 error = add_with_error(x, y);
  return to_odd(x, error);
}

// A pair of k: two values from a row of A, and two vectors of B.
struct Pair {
  F32 a0, a1, b0, b1;
};

// POWER10.
struct FusedPairStep {
  static constexpr std::uint64_t kFloatState = kDefaultFloatState;

  static bool is_quick(const MatrixUnit&, Magnitudes, Magnitudes, Magnitudes products, Magnitudes) {
    return lie_within(products, kSmallestNormal, 0x1p128);
  }

  static FAKELOWP_INLINE F32 quick(Pair p, F32 sum) {
    return sum + add_product(p.a0, p.b0, p.a1 * p.b1);
  }

  static FAKELOWP_INLINE F32 general(const MatrixUnit&, Pair p, F32 sum) {
    const auto pair = [](F64 a0, F64 b0, F64 a1, F64 b1) { return add_to_odd(a0 * b0, a1 * b1); };
    return sum + in_double(pair, p.a0, p.b0, p.a1, p.b1);
  }
};

// Arm.
struct OddPairStep {
  static constexpr std::uint64_t kFloatState = kDownwardFloatState;

  // From here up, a value of 24 bits is a multiple of the smallest normal, as are sums of them.
  static constexpr double kLowest = 0x1p-102;
  static constexpr double kHighest = 0x1p110;  // A block of k cannot overflow from below this.

  static bool is_quick(const MatrixUnit& unit, Magnitudes a, Magnitudes b, Magnitudes products,
                       Magnitudes sums) {
    return a.smallest >= power_of_two<double>(unit.min_exponent_a) &&
           b.smallest >= power_of_two<double>(unit.min_exponent_b) &&
           lie_within(products, kLowest, kHighest) && lie_within(sums, kLowest, kHighest);
  }

  // Unlike -x, which the compiler may move across a rounding that it takes to be symmetric.
  static FAKELOWP_INLINE F32 negated(F32 x) {
    U32 bits = (U32)x ^ 0x80000000u;
    keep_in_order(bits);
    return (F32)bits;
  }

  static FAKELOWP_INLINE F32 odd_one(F32 lower, F32 minus_upper) {
    keep_in_order(minus_upper);
    return (I32)((U32)lower << 31) < 0 ? lower : negated(minus_upper);
  }

  static FAKELOWP_INLINE F32 quick(Pair p, F32 sum) {
    const F32 second = p.a1 * p.b1;
    const F32 pair =
        odd_one(add_product(p.a0, p.b0, second), add_product(negated(p.a0), p.b0, negated(second)));
    return odd_one(sum + pair, negated(sum) - pair);
  }

  template <class V>
  static FAKELOWP_INLINE V flushed(V x, float smallest) {
    return abs(x) < smallest ? with_sign_of(V{}, x) : x;
  }

  static FAKELOWP_INLINE F64 rounded(F64 x) {
    constexpr std::uint64_t kDropped = (1 << (52 - 23)) - 1;
    const U64 bits = (U64)x, odd = (bits | ((bits & kDropped) + kDropped)) & ~kDropped;
    return flushed(abs(x) >= 0x1p128 ? x * kInfinity : (F64)odd, kSmallestNormal);
  }

  static FAKELOWP_INLINE F32 general(const MatrixUnit& unit, Pair p, F32 sum) {
    const float least_a = power_of_two<float>(unit.min_exponent_a);
    const float least_b = power_of_two<float>(unit.min_exponent_b);
    const auto step = [](F64 a0, F64 b0, F64 a1, F64 b1, F64 c) {
      return rounded(add_to_odd(c, rounded(add_to_odd(rounded(a0 * b0), rounded(a1 * b1)))));
    };
    return in_double(step, flushed(p.a0, least_a), flushed(p.b0, least_b), flushed(p.a1, least_a),
                     flushed(p.b1, least_b), flushed(sum, kSmallestNormal));
  }
};

// x86's vpmaddubsw, on floats that are 8-bit integers. The caller keeps the sums below 2^24.
struct SaturatingPairStep {
  static constexpr std::uint64_t kFloatState = kDefaultFloatState;

  static bool is_quick(const MatrixUnit&, Magnitudes, Magnitudes, Magnitudes, Magnitudes) {
    return true;
  }

  static FAKELOWP_INLINE F32 quick(Pair p, F32 sum) {
    return sum + clamp(add_product(p.a0, p.b0, p.a1 * p.b1), -32768, 32767);
  }

  static FAKELOWP_INLINE F32 general(const MatrixUnit&, Pair p, F32 sum) { return quick(p, sum); }
};

// Takes kRows rows of sums through all of the tile's k, which is padded with +0 to `padded`.
template <int kRows, class Step>
FAKELOWP_INLINE void add_pairs(const Block& tile, Index padded, Row* in_memory, Step step) {
  static constexpr float kZeros[kPanelColumns] = {};
  Row sums[kRows];
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kTileVectors; ++i)
    sums[i / kTileVectors][i % kTileVectors] = in_memory[i / kTileVectors][i % kTileVectors];
  for (Index k = 0; k < padded; k += 2) {
    const float* const b0 = k < tile.depth ? tile.b + k * kPanelColumns : kZeros;
    const float* const b1 = k + 1 < tile.depth ? tile.b + (k + 1) * kPanelColumns : kZeros;
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
      const float* const a = tile.a + i * kRowStrideA + k;
#pragma GCC unroll 4
      for (int j = 0; j < kTileVectors; ++j) {
        const Pair pair{splat(a[0]), splat(a[1]), load(b0 + j * kLanes), load(b1 + j * kLanes)};
        sums[i][j] = step(pair, sums[i][j]);
      }
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kTileVectors; ++i)
    in_memory[i / kTileVectors][i % kTileVectors] = sums[i / kTileVectors][i % kTileVectors];
}

template <class Step>
void add_quickly(const Block& tile, Index padded, int rows, Row* sums) {
  const auto step = [](Pair pair, F32 sum) { return Step::quick(pair, sum); };
  in_float_state(Step::kFloatState, [&] {
    if (rows == kQuickRows) return add_pairs<kQuickRows>(tile, padded, sums, step);
    for (int i = 0; i < rows; ++i) add_pairs<1>(tile.from(i, 0), padded, sums + i, step);
  });
}

template <class Step>
void add_generally(const MatrixUnit& unit, const Block& tile, Index padded, int rows, Row* sums) {
  const auto step = [&](Pair p, F32 sum) {
    const float a = unit.flush_a_below, b = unit.flush_b_below;
    return Step::general(
        unit, {zero_below(p.a0, a), zero_below(p.a1, a), zero_below(p.b0, b), zero_below(p.b1, b)},
        sum);
  };
  for (int i = 0; i < rows; ++i) add_pairs<1>(tile.from(i, 0), padded, sums + i, step);
}

template <class Step>
void advance(const DotCall& call, const Block& block) {
  const MatrixUnit unit = std::get<MatrixUnit>(call.unit);
  const Index padded = round_up(block.depth, unit.block);
  Magnitudes of_tiles[kBlockRows / kQuickRows];
  for (Index row = 0; row < block.rows; row += kQuickRows) {
    MagnitudeFinder finder;
    for (Index i = row; i < std::min(row + kQuickRows, block.rows); ++i) {
      for (Index k = 0; k < block.depth; k += kLanes)
        finder.include(load_first(block.a + i * kRowStrideA + k, block.depth - k));
    }
    of_tiles[row / kQuickRows] = finder.found();
  }

  for (Index column = 0; column < block.columns; column += kPanelColumns) {
    const Block panel = block.from(0, column);
    const int vectors = std::min<Index>(kTileVectors, ceil_div(panel.columns, kLanes));
    MagnitudeFinder in_panel;
    for (Index k = 0; k < block.depth; ++k) {
      for (int j = 0; j < vectors; ++j)
        in_panel.include(load(panel.b + k * kPanelColumns + j * kLanes));
    }
    const Magnitudes b = in_panel.found();

    for (Index row = 0; row < block.rows; row += kQuickRows) {
      const Block tile = panel.from(row, 0);
      const int rows = std::min<Index>(kQuickRows, tile.rows);
      Row sums[kQuickRows] = {};
      MagnitudeFinder in_sums;
      for (int i = 0; i < rows; ++i) {
        for (int j = 0; j < vectors; ++j) in_sums.include(sums[i][j] = tile.load_sums(i, j));
      }
      const Magnitudes a = of_tiles[row / kQuickRows];
      const Magnitudes products{a.smallest * b.smallest, a.largest * b.largest};
      if (a.smallest >= unit.flush_a_below && b.smallest >= unit.flush_b_below &&
          Step::is_quick(unit, a, b, products, in_sums.found())) {
        add_quickly<Step>(tile, padded, rows, sums);
      } else {
        add_generally<Step>(unit, tile, padded, rows, sums);
      }
      for (int i = 0; i < rows; ++i) tile.from(i, 0).store_tile(sums[i], 1, vectors);
    }
  }
}

}  // namespace

Advance choose_pairs(const MatrixUnit& unit) {
  if (unit.family == Family::odd_pairs) return advance<OddPairStep>;
  return unit.family == Family::fused_pairs ? advance<FusedPairStep> : advance<SaturatingPairStep>;
}

}  // namespace fakelowp::FAKELOWP_ISA
