// Drives a unit's quick step over strips of B. nvidia.cpp has the design.
//
// A step has
//   largest(a, b)             which finds the largest exponents among a block's products,
//   add(a, b, largest, sums)  which adds them to a row of lifted sums, unless it declines,
//   General                   a step of blocks.hpp, for the blocks that it declines or cannot take,
//   kFloatState               the floating-point state that it runs in, and
//   kLowestExponentOfB        below which it cannot take a value of B.
#pragma once

#include <span>

#include "core/float_state.hpp"
#include "kernels/units/strip_operands.hpp"

namespace fakelowp::FAKELOWP_ISA {

// A sum below this can be lifted, and can then take a Block's moderate products.
constexpr float kLargestLifted = 0x1p64f;
static_assert(2 * kModerateExponent + std::bit_width<unsigned>(kBlockDepth) + kLift <= 126);

template <int kCount, class B, class Order>
FAKELOWP_INLINE U8 largest_codes(LiftedRow a, const B& b, Order order, U8 floor) {
  U8 top = floor;
#pragma GCC unroll 32
  for (int i = 0; i < kCount; ++i) {
    top = at_least(top, subtract_saturating(b.codes(order(i)), a.deficit(order(i))));
    keep_in_order(top);
  }
  return B::in_lanes(top);
}

// Sums int(product * scale).
template <int kCount, class B, class Order>
FAKELOWP_INLINE void sum_steps(LiftedRow a, const B& b, Order order, const StripRow& scales,
                               U32 (&sums)[kStripVectors]) {
#pragma GCC unroll 32
  for (int i = 0; i < kCount; ++i) {
    const int k = order(i);
    if constexpr (requires { b.prefetch(k); }) b.prefetch(k);
    const F32 left = splat(a.values[k]);
#pragma GCC unroll 4
    for (int j = 0; j < kStripVectors; ++j) {
      const U32 steps = (U32)to_int(left * b.value(k, j) * scales[j]);
      sums[j] = i ? sums[j] + steps : steps;
      keep_in_order(sums[j]);
    }
  }
}

// Finds a lone row's largest exponents from the bare exponent fields of packed weights.
//
// Deficits are taken relative to the block's least. A zero or a subnormal then counts for less
// than the lowest normal field, and should count for at most that. So a maximum that reaches that
// field comes from a normal weight, and is right.
template <int kBlock, class Strip>
class FieldSearch {
 public:
  void prepare(LiftedRow a, Index depth) {
    for (int k = 0; k + kBlock <= depth; k += kBlock) {
      U8 least = a.deficit(k);
      for (int i = 1; i < kBlock; ++i) least = at_most(least, a.deficit(k + i));
      least_[k / kBlock] = ((I32)least)[0];
      for (int i = 0; i < kBlock; i += kLanes) {
        const U8 relative = subtract_saturating(load<U8>(a.deficits + k + i), least);
        store(relative_ + k + i, (U32)at_most(relative, splat<U8>(kLastField))
                                     << Strip::kFractionBits);
      }
    }
  }

  // In the block that starts at k.
  FAKELOWP_INLINE U8 largest(LiftedRow a, const Strip& strip, Index k, U8 floor) const {
    const Strip b = strip.from(k);
    U8 top{};
#pragma GCC unroll 32
    for (int i = 0; i < kBlock; ++i) {
      top = at_least(top, subtract_saturating(b.leading_bits(i), (U8)splat<I32>(relative_[k + i])));
      keep_in_order(top);
    }
    const U8 field = Strip::field_of(top);
    if (any_byte(field < b.lowest_field())) [[unlikely]]
      return from_codes(a, strip, k, floor);
    const U8 code = subtract_saturating(Strip::code_of(field), (U8)splat<I32>(least_[k / kBlock]));
    return Strip::in_lanes(at_least(code, floor));
  }

 private:
  static constexpr int kLastField = 255 >> Strip::kFractionBits;

  static __attribute__((noinline)) U8 from_codes(LiftedRow a, const Strip& strip, Index k,
                                                 U8 floor) {
    return largest_codes<kBlock>(a.at(0, k), strip.from(k), Consecutive{}, floor);
  }

  alignas(64) std::int32_t relative_[kRowStrideA];  // These two are in all four bytes.
  std::int32_t least_[kBlockDepth / kBlock];
};

// A Block's rows of A, and their sums in one strip.
template <class Step>
class StripSums {
 public:
  static constexpr int kBlock = Step::kBlock;

  StripSums(const MatrixUnit& unit, const Block& block)
      : step_(unit),
        unit_(unit),
        first_{block.a, block.spare},
        rows_(block.rows),
        depth_(block.depth) {
    for (Index row = 0; row < rows_; ++row)
      has_large_[row] = first_.at(row, 0).prepare(round_up(depth_, kBlock), unit);
  }

  LiftedRow first_row() const { return first_; }

  // A product whose k is cut into short pieces comes here often, so whole strips go directly.
  FAKELOWP_INLINE void read(const Block& block, Index column) {
    if (block.from_zero) {
      std::memset(sums_, 0, rows_ * sizeof(StripRow));
      return void(std::fill_n(lifted_, rows_, true));
    }
    if (block.columns - column < kStripColumns) return read_any(block.from(0, column));
    const Index rows = rows_, stride = block.out_stride;
    const float* out = block.out + column;
    for (Index row = 0; row < rows; ++row, out += stride) {
      for (int j = 0; j < kStripVectors; ++j) sums_[row][j] = load(out + j * kLanes);
      lift(row);
    }
  }

  FAKELOWP_INLINE void write(const Block& block, Index column) {
    if (block.write || block.columns - column < kStripColumns)
      return write_any(block.from(0, column));
    const Index rows = rows_, stride = block.out_stride;
    float* out = block.out + column;
    for (Index row = 0; row < rows; ++row, out += stride) {
      const float factor = lifted_[row] ? kDown : 1;
      for (int j = 0; j < kStripVectors; ++j) store(out + j * kLanes, sums_[row][j] * factor);
    }
  }

  template <class Strip>
  FAKELOWP_INLINE void add(const Strip& strip, Index first_k = 0) {
    for (Index k = first_k; k < depth_; k += kBlock) decode_and_add(strip, k);
  }

  // A lone row has nobody to share decoded weights with, so it takes them straight from memory.
  template <class Strip>
  FAKELOWP_INLINE void add_to_lone_row(const Strip& strip,
                                       const FieldSearch<kBlock, Strip>& search) {
    const LiftedRow a = first_;
    const Index end = has_large_[0] ? 0 : depth_ / kBlock * kBlock;
    // Each block's search comes before the previous block's products, which hide its latency.
    U8 next = end ? search.largest(a, strip, 0, step_.floor()) : U8{};
    for (Index k = 0; k < end; k += kBlock) {
      const U8 largest = next;
      if (k + kBlock < end) next = search.largest(a, strip, k + kBlock, step_.floor());
      if (!lifted_[0] ||
          !step_.template try_add<true>(a.at(0, k), strip.from(k), largest, sums_[0])) [[unlikely]]
        decode_and_add(strip, k);
    }
    add(strip, end);
  }

 private:
  static int vectors_of(const Block& strip) {
    return static_cast<int>(std::min<Index>(kStripVectors, ceil_div(strip.columns, kLanes)));
  }

  __attribute__((noinline)) void read_any(const Block& strip) {
    for (int row = 0; row < rows_; ++row) {
      for (int j = 0; j < kStripVectors; ++j)
        sums_[row][j] = j < vectors_of(strip) ? strip.load_sums(row, j) : F32{};
      lift(row);
    }
  }

  __attribute__((noinline)) void write_any(const Block& strip) {
    for (int row = 0; row < rows_; ++row) {
      unlift(row);
      strip.from(row, 0).store_tile(sums_[row], 1, vectors_of(strip));
    }
  }

  void lift(Index row) {
    I32 large{};
    for (const F32 sum : sums_[row]) large |= (abs(sum) >= kLargestLifted) & (abs(sum) < kInfinity);
    lifted_[row] = !any(large);
    if (lifted_[row]) scale(row, kUp);
  }

  void unlift(Index row) {
    if (lifted_[row]) scale(row, kDown);
  }

  void scale(Index row, float factor) {
    for (F32& sum : sums_[row]) sum *= factor;
  }

  template <class Strip>
  __attribute__((noinline)) void decode_and_add(const Strip& strip, Index k) {
    DecodedBlock<kBlock> b;
    b.template decode<Step::kLowestExponentOfB>(
        strip.from(k), static_cast<int>(std::min<Index>(kBlock, depth_ - k)));
    add_block(b, k);
  }

  // All rows' exponents come first, so that no product waits for them.
  __attribute__((noinline)) void add_block(const DecodedBlock<kBlock>& b, Index k) {
    const LiftedRow first = first_.at(0, k);
    const Index rows = rows_;
    typename Step::Largest largest[kBlockRows];
    for (Index row = 0; row < rows; ++row) largest[row] = step_.largest(first.at(row, 0), b);
    Index declined[kBlockRows], *end = declined;
    for (Index row = 0; row < rows; ++row) {
      const LiftedRow a = first.at(row, 0);
      a.prefetch();
      const bool extreme =
          b.has_extreme || !lifted_[row] || (has_large_[row] && a.has_large(kBlock));
      if (extreme || !step_.add(a, b, largest[row], sums_[row])) [[unlikely]]
        *end++ = row;
    }
    if (end != declined) [[unlikely]]
      in_float_state(kDefaultFloatState, [&, end] { add_in_general(b, k, {declined, end}); });
  }

  void add_in_general(const DecodedBlock<kBlock>& b, Index first_k, std::span<const Index> rows) {
    const typename Step::General general(unit_);
    float values[round_up(kBlock, kLanes)];
    std::int32_t exponents[std::size(values)];
    Slab slab;
    slab.a = values;
    slab.a_exponents = exponents;
    slab.vectors = kTileVectors;
    for (const Index row : rows) unlift(row);
    for (int first = 0; first < kStripVectors; first += kTileVectors) {
      for (int k = 0; k < kBlock; ++k) {
        std::copy_n(b.rows[k] + first, kTileVectors, slab.b[k]);
        slab.find_exponents(k, unit_.min_exponent_b);
      }
      for (const Index row : rows) {
        for (int k = 0; k < kBlock; k += kLanes) {
          const F32 x = first_.at(row, first_k + k).unlifted(kBlock - k);
          const I32 exponent = exponent_of(x, unit_.min_exponent_a);
          store(values + k, x);
          store(exponents + k, pair_up(exponent, exponent));
        }
        Row sums;
        std::copy_n(sums_[row] + first, kTileVectors, sums);
        general(slab, sums);
        std::copy_n(sums, kTileVectors, sums_[row] + first);
      }
    }
    for (const Index row : rows) lift(row);
  }

  const Step step_;
  const MatrixUnit& unit_;
  const LiftedRow first_;
  const Index rows_, depth_;
  bool has_large_[kBlockRows];
  bool lifted_[kBlockRows];  // False while a row has a sum too large for that.
  StripRow sums_[kBlockRows];
};

template <class Step, class Strip = FloatStrip>
void advance_by_strips(const DotCall& call, const Block& block) {
  StripSums<Step> sums(std::get<MatrixUnit>(call.unit), block);
  const auto each_strip = [&](auto add) {
    for (Index column = 0; column < block.columns; column += kStripColumns) {
      sums.read(block, column);
      in_float_state(Step::kFloatState, [&] { add(Strip(call, block, column)); });
      sums.write(block, column);
    }
  };
  if constexpr (Strip::kIsPacked) {
    if (block.rows == 1) {
      FieldSearch<Step::kBlock, Strip> search;
      search.prepare(sums.first_row(), block.depth);
      return each_strip([&](const Strip& strip) { sums.add_to_lone_row(strip, search); });
    }
  }
  each_strip([&](const Strip& strip) { sums.add(strip); });
}

}  // namespace fakelowp::FAKELOWP_ISA
