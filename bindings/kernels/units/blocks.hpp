// What the matrix units share: they take k a block at a time, and align terms by their exponents.
// This driver serves any values and any parameters. strips.hpp has the quick one.
#pragma once

#include "kernels/products/gemm.hpp"
#include "kernels/vector/wide.hpp"

namespace fakelowp::FAKELOWP_ISA {

// Two vectors' exponents share the halves of 32-bit lanes.
using I16 = std::int16_t __attribute__((vector_size(4 * kLanes)));
constexpr int kZeroExponent = -4000, kNonFiniteExponent = 8000;
constexpr int kNoTerm = kZeroExponent / 2;  // Below this, every product was zero.

using Row = F32[kTileVectors];
using RowOfInts = I32[kTileVectors];

FAKELOWP_INLINE I32 raw_exponent(F32 x) { return ((I32)abs(x) >> 23) - 127; }

// As the unit sees it: a subnormal has its format's lowest exponent, and a zero has none.
FAKELOWP_INLINE I32 exponent_of(F32 x, int min_exponent) {
  const I32 exponent = raw_exponent(x);
  return x == 0            ? kZeroExponent
         : exponent == 128 ? kNonFiniteExponent
                           : at_least(exponent, splat<I32>(min_exponent));
}

FAKELOWP_INLINE F32 zero_below(F32 x, float smallest) { return abs(x) < smallest ? F32{} : x; }

// a * b + c, where it does not matter whether the product is rounded first.
FAKELOWP_INLINE F32 add_product(F32 a, F32 b, F32 c) {
#if defined(__FMA__) || defined(__aarch64__)
  return fma(a, b, c);
#else
  return a * b + c;
#endif
}

FAKELOWP_INLINE I32 pair_up(I32 low, I32 high) {
  return (I32)(((U32)low & 0xFFFF) | ((U32)high << 16));
}

// 2^exponent, for exponents that float64 has.
FAKELOWP_INLINE Wide double_power(I32 exponent) {
  const F32 high_words = (F32)((U32)(exponent + 1023) << 20);
  return {(F64)interleave<0>(F32{}, high_words), (F64)interleave<kLanes / 2>(F32{}, high_words)};
}

// Keeps the exponents of zeros and of non-finite values where their powers are finite doubles.
FAKELOWP_INLINE I32 clamp_exponent(I32 exponent) {
  return at_most(at_least(exponent, splat<I32>(-400)), splat<I32>(600));
}

// The k-th product of a part of a block.
struct Consecutive {
  int first = 0;
  constexpr int operator()(int k) const { return first + k; }
};

// One block of k: a row of A against a panel of B, padded with +0.
struct Slab {
  F32 b[kLongestBlock][kTileVectors];
  I16 b_exponents[kLongestBlock][kTileVectors / 2];
  const float* a;
  const std::int32_t* a_exponents;  // In both halves.
  int vectors;                      // Those that hold real columns.
  const Block* panel;
  Index row, first_k;

  FAKELOWP_INLINE void find_exponents(int k, int min_exponent) {
    for (int j = 0; j < kTileVectors / 2; ++j) {
      b_exponents[k][j] = (I16)pair_up(exponent_of(b[k][2 * j], min_exponent),
                                       exponent_of(b[k][2 * j + 1], min_exponent));
    }
  }

  template <class Order>
  FAKELOWP_INLINE void largest_exponents(int count, Order order, RowOfInts& out) const {
    I16 top[kTileVectors / 2];
    for (I16& pair : top) pair = splat<I16>(2 * kZeroExponent);
#pragma GCC unroll 16
    for (int i = 0; i < count; ++i) {
      const int k = order(i);
      const I16 left = (I16)splat<I32>(a_exponents[k]);
      for (int j = 0; j < kTileVectors / 2; ++j) {
        const I16 sum = left + b_exponents[k][j];
        top[j] = top[j] > sum ? top[j] : sum;
      }
    }
    for (int j = 0; j < kTileVectors / 2; ++j) {
      out[2 * j] = (I32)((U32)top[j] << 16) >> 16;
      out[2 * j + 1] = (I32)top[j] >> 16;
    }
  }

  FAKELOWP_INLINE Wide product(int k, int vector) const {
    return widen(b[k][vector]) * splat<F64>(a[k]);
  }
};

// Step(unit)(slab, sums) takes a row of sums through one block.
template <class Step>
void advance_by_blocks(const DotCall& call, const Block& block) {
  const MatrixUnit unit = std::get<MatrixUnit>(call.unit);
  const Step step(unit);
  for (Index row = 0; row < block.rows; ++row) {
    for (Index k = 0; k < round_up(block.depth, unit.block); k += kLanes) {
      float* const a = block.a + row * kRowStrideA + k;
      if (unit.flush_a_below) store(a, zero_below(load(a), unit.flush_a_below));
      const I32 exponents = exponent_of(load(a), unit.min_exponent_a);
      store(block.spare + row * kRowStrideA + k, pair_up(exponents, exponents));
    }
  }

  Slab slab;
  Row sums[kBlockRows];
  for (Index column = 0; column < block.columns; column += kPanelColumns) {
    const Block panel = block.from(0, column);
    slab.panel = &panel;
    slab.vectors = static_cast<int>(std::min<Index>(kTileVectors, ceil_div(panel.columns, kLanes)));
    for (int row = 0; row < block.rows; ++row) {
      for (int j = 0; j < kTileVectors; ++j)
        sums[row][j] = j < slab.vectors ? panel.load_sums(row, j) : F32{};
    }
    for (slab.first_k = 0; slab.first_k < block.depth; slab.first_k += unit.block) {
      for (int k = 0; k < unit.block; ++k) {
        const float* const source = panel.b + (slab.first_k + k) * kPanelColumns;
        const int present = slab.first_k + k < block.depth ? slab.vectors : 0;
        for (int j = 0; j < kTileVectors; ++j)
          slab.b[k][j] =
              j < present ? zero_below(load(source + j * kLanes), unit.flush_b_below) : F32{};
        slab.find_exponents(k, unit.min_exponent_b);
      }
      for (slab.row = 0; slab.row < block.rows; ++slab.row) {
        slab.a = block.a + slab.row * kRowStrideA + slab.first_k;
        slab.a_exponents = block.spare + slab.row * kRowStrideA + slab.first_k;
        step(slab, sums[slab.row]);
      }
    }
    for (int row = 0; row < block.rows; ++row)
      panel.from(row, 0).store_tile(sums[row], 1, slab.vectors);
  }
}

}  // namespace fakelowp::FAKELOWP_ISA
