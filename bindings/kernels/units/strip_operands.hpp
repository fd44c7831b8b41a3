// The operands of the units' quick steps, with their exponents in bytes. nvidia.cpp has the design.
#pragma once

#include "kernels/products/packed.hpp"
#include "kernels/units/blocks.hpp"

namespace fakelowp::FAKELOWP_ISA {

// A and the sums are multiplied by 2^kLift, which leaves no subnormal that matters.
constexpr int kLift = 52;
constexpr float kUp = power_of_two<float>(kLift), kDown = power_of_two<float>(-kLift);
constexpr int kFloatBias = Traits<F32>::kBias, kMantissaBits = Traits<F32>::kMantissa;
constexpr int kLowestNormal = 1 - kFloatBias;

// A product's code is float32's exponent field for 2^(e(a) + e(b) + kLift). It is b's code less
// a's deficit, stopping at 0. A zero b has code 0, and a zero a has deficit 255.
constexpr int kProductBias = kFloatBias + kLift;
constexpr int kCodeBias = kProductBias + kModerateExponent;  // b's code is e(b) + kCodeBias.
constexpr int kCodeOfLarge = kCodeBias + kModerateExponent;
constexpr int kDeficitOfLarge = 0;  // A moderate a has kModerateExponent - e(a).

constexpr std::size_t kCacheLine = 64;

using StripRow = F32[kStripVectors];

// Each 32-bit lane of codes has a byte for each vector of the strip. This is its lowest bit.
constexpr int code_position(int vector) { return vector % 2 * 16 + vector / 2 * 8; }

// Powers of two are kept as the bits of a float32, which compare and divide as integers.
constexpr std::int32_t lifted_power(int exponent) {
  return (exponent + kProductBias) << kMantissaBits;
}
constexpr std::int32_t kNonFinitePower = std::bit_cast<std::int32_t>(kInfinity);

FAKELOWP_INLINE I32 power_below(F32 x) { return (I32)x & kNonFinitePower; }

FAKELOWP_INLINE F32 quotient(I32 power, I32 divisor) {
  return (F32)((U32)power + (kFloatBias << kMantissaBits) - (U32)divisor);
}

// The powers of two that a vector's codes stand for.
FAKELOWP_INLINE I32 powers_of(U8 codes, int vector) {
  const int shift = kMantissaBits - code_position(vector);
  return power_below((F32)(shift < 0 ? (U32)codes >> -shift : (U32)codes << shift));
}

// A row of a Block's A, from some k on.
struct LiftedRow {
  float* values;           // Large ones are not lifted, as they might overflow.
  std::int32_t* deficits;  // In all four bytes.

  LiftedRow at(Index row, Index k) const {
    return {values + row * kRowStrideA + k, deficits + row * kRowStrideA + k};
  }

  // Lifts `depth` values in place, and says whether any is large.
  bool prepare(Index depth, const MatrixUnit& unit) const {
    const float flush_below = unit.flush_a_below;
    const I32 lowest = splat<I32>(unit.min_exponent_a);
    I32 found{};
    for (Index k = 0; k < depth; k += kLanes) {
      const F32 x = zero_below(load_first(values + k, depth - k), flush_below);
      const I32 zero = x == 0, large = is_large(x);
      const I32 deficit = kModerateExponent - at_least(raw_exponent(x), lowest);
      store(deficits + k, ((U32)deficit * 0x01010101 | (U32)zero) & ~(U32)large);
      store(values + k, large ? x : x * kUp);
      found |= large;
    }
    return any(found);
  }

  FAKELOWP_INLINE U8 deficit(int k) const { return (U8)splat<I32>(deficits[k]); }

  // Rows are too many, and too far apart, for the CPU's own prefetcher.
  FAKELOWP_INLINE void prefetch() const {
    __builtin_prefetch(values + kCacheLine / sizeof *values);
    __builtin_prefetch(deficits + kCacheLine / sizeof *deficits);
  }

  bool has_large(int count) const {
    return std::count(deficits, deficits + count, kDeficitOfLarge) > 0;
  }

  // The first `count` values as they were, or a vector of them if there are more.
  FAKELOWP_INLINE F32 unlifted(int count) const {
    const F32 x = load_first(values, count);
    return load<I32>(deficits) == kDeficitOfLarge ? x : x * kDown;
  }
};

// B comes in three forms. Each has value(k, vector) and codes(k), and in_lanes() moves codes to
// their code_position. The two strips differ in where they read; from(k) skips k rows of one.

// A block of a strip of B, decoded once for all rows of A.
template <int kBlock>
struct DecodedBlock {
  StripRow rows[kBlock];
  U8 row_codes[kBlock];
  bool has_extreme;  // A value that is large, or too small for the step.

  FAKELOWP_INLINE F32 value(int k, int vector) const { return rows[k][vector]; }
  FAKELOWP_INLINE U8 codes(int k) const { return row_codes[k]; }
  static FAKELOWP_INLINE U8 in_lanes(U8 codes) { return codes; }

  // Takes `count` rows from the strip, and pads them with +0.
  template <int kLowestExponent, class Strip>
  FAKELOWP_INLINE void decode(const Strip strip, int count) {
    U8 largest{}, below_least = ~U8{};  // Less 1, the code of a zero wraps around.
    if constexpr (Strip::kIsPacked) {
#pragma GCC unroll 32
      for (int k = 0; k < kBlock; ++k) strip.prefetch(k);
    }
    for (int k = 0; k < count; ++k) {
      const U8 codes = strip.codes(k);
      for (int j = 0; j < kStripVectors; ++j) rows[k][j] = strip.value(k, j);
      row_codes[k] = Strip::in_lanes(codes);
      largest = at_least(largest, codes);
      below_least = at_most(below_least, codes - 1);
    }
    has_extreme = !Strip::kIsPacked && any_byte(largest >= splat<U8>(kCodeOfLarge));
    if constexpr (kLowestExponent > kLowestNormal)
      has_extreme |= any_byte(below_least < splat<U8>(kLowestExponent + kCodeBias - 1));
    for (int k = count; k < kBlock; ++k) {
      for (F32& x : rows[k]) x = F32{};
      row_codes[k] = U8{};
    }
  }
};

// Where a vector of a strip starts, among panels of kTileVectors.
constexpr Index offset_in_strip(Index k, int vector, Index panel_stride) {
  return vector / kTileVectors * panel_stride + k * kPanelColumns + vector % kTileVectors * kLanes;
}

// A strip of the float32 panels in a Block.
class FloatStrip {
 public:
  static constexpr bool kIsPacked = false;

  FloatStrip(const DotCall& call, const Block& block, Index column)
      : data_(block.from(0, column).b),
        panel_stride_(block.panel_stride),
        vectors_(ceil_div(block.columns - column, kLanes)),
        flush_below_(std::get<MatrixUnit>(call.unit).flush_b_below),
        min_exponent_(std::get<MatrixUnit>(call.unit).min_exponent_b) {}

  FAKELOWP_INLINE FloatStrip from(Index k) const {
    FloatStrip rest = *this;
    rest.data_ += k * kPanelColumns;
    return rest;
  }

  FAKELOWP_INLINE F32 value(int k, int vector) const {
    if (vector >= vectors_) return F32{};
    return zero_below(load(data_ + offset_in_strip(k, vector, panel_stride_)), flush_below_);
  }

  FAKELOWP_INLINE U8 codes(int k) const {
    U32 codes{};
    for (int j = 0; j < kStripVectors; ++j) {
      const F32 x = value(k, j);
      const I32 exponent = at_least(raw_exponent(x), splat<I32>(min_exponent_));
      const I32 code = at_most(exponent + kCodeBias, splat<I32>(kCodeOfLarge));
      codes |= (U32)(code & (x != 0)) << code_position(j);
    }
    return (U8)codes;
  }

  static FAKELOWP_INLINE U8 in_lanes(U8 codes) { return codes; }

 private:
  const float* data_;
  Index panel_stride_, vectors_;
  float flush_below_;
  int min_exponent_;
};

// A strip of moderate values in 16 bits, read where they were packed.
template <Encoding kEncoding>
class PackedStrip {
 public:
  static constexpr bool kIsPacked = true, kIsHalf = kEncoding == Encoding::half;
  static constexpr int kFractionBits = kIsHalf ? 3 : 0;

  PackedStrip(const DotCall& call, const Block& block, Index column)
      : left_(block.depth),
        lowest_field_(splat<U8>(std::get<MatrixUnit>(call.unit).min_exponent_b + kFieldBias)) {
    const Packed& packed = *call.packed;
    const auto start = [&](Index first_column, Index k) {
      return first_column * packed.depth + k * kPanelColumns;
    };
    const Index own = start(block.first_column + column, block.first_k);
    // A strip that lacks its second panel reads the first twice.
    const bool whole = block.columns - column > kPanelColumns;
    first_ = packed.panels.as<std::uint16_t>() + own;
    second_ = first_ + offset_in_strip(0, 2, whole ? packed.depth * kPanelColumns : 0);

    // The product goes through a block's strips, then down k, then on to the next columns.
    const Index end_k = block.first_k + block.depth;
    const Index next = column + kStripColumns < block.columns
                           ? start(block.first_column + column + kStripColumns, block.first_k)
                       : end_k < packed.depth ? start(block.first_column, end_k)
                                              : start(block.first_column + block.columns, 0);
    gap_ = next - (own + block.depth * kPanelColumns);
  }

  FAKELOWP_INLINE PackedStrip from(Index k) const {
    PackedStrip rest = *this;
    rest.first_ += k * kPanelColumns;
    rest.second_ += k * kPanelColumns;
    rest.left_ -= k;
    // GCC would otherwise keep an offset for each row of a block, on the stack.
    asm("" : "+r"(rest.first_), "+r"(rest.second_));
    return rest;
  }

  // Weights come from memory, in stretches too short for the CPU's own prefetcher.
  FAKELOWP_INLINE void prefetch(int k) const {
    const Index ahead = kRowsAhead * kPanelColumns + (left_ <= kRowsAhead ? gap_ : 0);
    const auto fetch = [&](const std::uint16_t* start) __attribute__((always_inline)) {
      // As an integer, since the address may lie beyond the last panel.
      const std::uintptr_t address =
          reinterpret_cast<std::uintptr_t>(start) + ahead * sizeof *start;
      asm volatile("");  // Keeps them apart: a burst would stall for want of buffers.
      __builtin_prefetch(
          reinterpret_cast<const void*>(address + k * kPanelColumns * sizeof *start));
    };
    // Where a cache line holds several rows of a panel, the two halves take turns.
    constexpr bool kTakeTurns = kPanelColumns * sizeof *first_ < kCacheLine;
    if (!kTakeTurns || k % 2 == 0) fetch(first_);
    if (!kTakeTurns || k % 2 == 1) fetch(second_);
  }

  FAKELOWP_INLINE F32 value(int k, int vector) const {
    return kIsHalf ? load_halves(at(k, vector)) : load_bfloats(at(k, vector));
  }

  // The eight bits after each sign: the exponent field, then kFractionBits of the mantissa. They
  // are in the order of the columns, with the strip's two halves in alternate bytes.
  FAKELOWP_INLINE U8 leading_bits(int k) const {
    return alternate(load<U16>(at(k, 0)) >> 7, load<U16>(at(k, 2)) << 1);
  }

  static FAKELOWP_INLINE U8 field_of(U8 leading_bits) { return leading_bits >> kFractionBits; }
  static FAKELOWP_INLINE U8 code_of(U8 field) { return field + splat<U8>(kCodeBias - kFieldBias); }
  U8 lowest_field() const { return lowest_field_; }

  FAKELOWP_INLINE U8 codes(int k) const {
    const U8 leading = leading_bits(k);
    U8 nonzero = leading;  // Enough for bf16, since a moderate value is not a float32 subnormal.
    if constexpr (kIsHalf) nonzero |= alternate(load<U16>(at(k, 0)), load<U16>(at(k, 2)) << 8);
    return code_of(at_least(field_of(leading), lowest_field_)) & (U8)(nonzero != 0);
  }

  // Moves each code to its column's lane.
  static FAKELOWP_INLINE U8 in_lanes(U8 codes) {
    return [&]<int... i>(std::integer_sequence<int, i...>) {
      return (U8)__builtin_shufflevector((U16)codes, (U16)codes, (i / 2 + i % 2 * kLanes)...);
    }(std::make_integer_sequence<int, 2 * kLanes>());
  }

 private:
  static constexpr int kFieldBias = kIsHalf ? 15 : kFloatBias;
  static constexpr int kRowsAhead = 64;

  // The low bytes of `even`, and the high bytes of `odd`.
  static FAKELOWP_INLINE U8 alternate(U16 even, U16 odd) {
    return [&]<int... i>(std::integer_sequence<int, i...>) {
      return __builtin_shufflevector((U8)even, (U8)odd, (i + i % 2 * 4 * kLanes)...);
    }(std::make_integer_sequence<int, 4 * kLanes>());
  }

  FAKELOWP_INLINE const std::uint16_t* at(int k, int vector) const {
    return (vector < 2 ? first_ : second_) + k * kPanelColumns + vector % 2 * kLanes;
  }

  const std::uint16_t *first_, *second_;  // The halves, of two vectors each.
  Index left_;                            // Rows, before the product turns to another strip,
  Index gap_;                             // which starts this far from the end of these.
  U8 lowest_field_;
};

}  // namespace fakelowp::FAKELOWP_ISA
