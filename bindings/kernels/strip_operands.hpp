// The operands of the units' quick steps, with their exponents in bytes. nvidia.cpp has the design.
#pragma once

#include "kernels/blocks.hpp"
#include "kernels/packed.hpp"

namespace fakelowp::FAKELOWP_ISA {

// A and the sums are multiplied by 2^kLift, which leaves no subnormal that matters.
constexpr int kLift = 52;
constexpr float kUp = power_of_two<float>(kLift), kDown = power_of_two<float>(-kLift);
constexpr int kFloatBias = Traits<F32>::kBias, kMantissaBits = Traits<F32>::kMantissa;

// A product's code is float32's exponent field for 2^(e(a) + e(b) + kLift). It is b's code less
// a's deficit, stopping at 0. A zero b has code 0, and a zero a has deficit 255.
constexpr int kProductBias = kFloatBias + kLift;
constexpr int kCodeBias = kProductBias + kModerateExponent;  // b's code is e(b) + kCodeBias.
constexpr int kDeficitOfExtreme = 0;  // A moderate a has kModerateExponent - e(a).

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
  float* values;           // Extreme ones are not lifted, as they might overflow.
  std::int32_t* deficits;  // In all four bytes.

  LiftedRow at(Index row, Index k) const {
    return {values + row * kRowStrideA + k, deficits + row * kRowStrideA + k};
  }

  // Lifts `depth` values in place. It says whether any is extreme: large, or below `smallest`.
  bool prepare(Index depth, const MatrixUnit& unit, float smallest) const {
    const float flush_below = unit.flush_a_below;
    const I32 lowest = splat<I32>(unit.min_exponent_a);
    I32 found{};
    for (Index k = 0; k < depth; k += kLanes) {
      const F32 x = zero_below(load_first(values + k, depth - k), flush_below);
      const I32 zero = x == 0, extreme = is_large(x) | ((abs(x) < smallest) & ~zero);
      const I32 deficit = kModerateExponent - at_least(raw_exponent(x), lowest);
      store(deficits + k, ((U32)deficit * 0x01010101 | (U32)zero) & ~(U32)extreme);
      store(values + k, extreme ? x : x * kUp);
      found |= extreme;
    }
    return any(found);
  }

  FAKELOWP_INLINE U8 deficit(int k) const { return (U8)splat<I32>(deficits[k]); }

  bool has_extreme(int count) const {
    return std::count(deficits, deficits + count, kDeficitOfExtreme) > 0;
  }

  float unlifted(int k) const {
    return deficits[k] == kDeficitOfExtreme ? values[k] : values[k] * kDown;
  }
};

// A block of a strip of B, decoded once for all rows of A.
template <int kBlock>
struct DecodedBlock {
  StripRow rows[kBlock];
  U8 row_codes[kBlock];
  bool has_large;

  FAKELOWP_INLINE F32 value(int k, int vector) const { return rows[k][vector]; }
  FAKELOWP_INLINE U8 codes(int k) const { return row_codes[k]; }
  static FAKELOWP_INLINE U8 in_lanes(U8 codes) { return codes; }

  // Takes `count` rows from the strip, and pads them with +0.
  template <class Strip>
  FAKELOWP_INLINE void decode(const Strip strip, int count) {
    U8 largest{};
    for (int k = 0; k < count; ++k) {
      if constexpr (Strip::kIsPacked) strip.prefetch(k);
      const U8 codes = strip.codes(k);
      for (int j = 0; j < kStripVectors; ++j) rows[k][j] = strip.value(k, j);
      row_codes[k] = Strip::in_lanes(codes);
      largest = at_least(largest, codes);
    }
    has_large = !Strip::kIsPacked && any_byte(largest >= splat<U8>(kCodeBias + kModerateExponent));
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

  void skip(int count) { data_ += count * kPanelColumns; }

  FAKELOWP_INLINE F32 value(int k, int vector) const {
    if (vector >= vectors_) return F32{};
    return zero_below(load(data_ + offset_in_strip(k, vector, panel_stride_)), flush_below_);
  }

  FAKELOWP_INLINE U8 codes(int k) const {
    U32 codes{};
    for (int j = 0; j < kStripVectors; ++j) {
      const F32 x = value(k, j);
      const I32 exponent = at_least(raw_exponent(x), splat<I32>(min_exponent_));
      const I32 code = at_most(exponent + kCodeBias, splat<I32>(kCodeBias + kModerateExponent));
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
    data_ = packed.panels.as<std::uint16_t>() + own;
    // A strip that lacks its second panel reads the first twice.
    panel_stride_ = block.columns - column > kPanelColumns ? packed.depth * kPanelColumns : 0;

    // The product goes through a block's strips, then down k, then on to the next columns.
    const Index end_k = block.first_k + block.depth;
    const Index next = column + kStripColumns < block.columns
                           ? start(block.first_column + column + kStripColumns, block.first_k)
                       : end_k < packed.depth ? start(block.first_column, end_k)
                                              : start(block.first_column + block.columns, 0);
    gap_ = next - (own + block.depth * kPanelColumns);
    skip(0);
  }

  FAKELOWP_INLINE void skip(int count) {
    data_ += count * kPanelColumns;
    left_ -= count;
    ahead_ = kRowsAhead * kPanelColumns + (left_ <= kRowsAhead ? gap_ : 0);
  }

  // Weights come from memory, in stretches too short for the CPU's own prefetcher.
  FAKELOWP_INLINE void prefetch(int k) const {
    // A row of a strip is two vectors long. Rows take turns if both come from one line.
    constexpr bool kTakeTurns = kLanes < 16;
    for (int j = 0; j < kStripVectors; j += 2) {
      if (kTakeTurns && j != 0) break;
      const int vector = kTakeTurns ? k % 2 * 2 : j;
      // As an integer, since the address may lie beyond the last panel.
      const std::uintptr_t here = reinterpret_cast<std::uintptr_t>(at(k, vector));
      __builtin_prefetch(reinterpret_cast<const void*>(here + ahead_ * sizeof *data_));
    }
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
    return data_ + offset_in_strip(k, vector, panel_stride_);
  }

  const std::uint16_t* data_;
  Index panel_stride_;
  Index left_;  // Rows, before the product turns to another strip,
  Index gap_;   // which starts this far from the end of these.
  Index ahead_;
  U8 lowest_field_;
};

}  // namespace fakelowp::FAKELOWP_ISA
