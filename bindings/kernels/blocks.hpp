// What the matrix units share: they take k a block at a time, and align terms by their weights.
#pragma once

#include "kernels/gemm.hpp"
#include "kernels/wide.hpp"

namespace fakelowp::FAKELOWP_ISA {

// A weight is an operand's exponent. Two vectors' weights share the halves of 32-bit lanes.
using I16 = std::int16_t __attribute__((vector_size(4 * kLanes)));
constexpr int kZeroWeight = -4000, kNonFiniteWeight = 8000;
constexpr int kNoTerm = kZeroWeight / 2;  // Below this, every product was zero.

using Row = F32[kTileVectors];
using RowOfInts = I32[kTileVectors];

FAKELOWP_INLINE I32 exponent_of(F32 x) { return ((I32)abs(x) >> 23) - 127; }

FAKELOWP_INLINE I32 weight_of(F32 x, int min_exponent) {
  const I32 exponent = exponent_of(x);
  return x == 0            ? kZeroWeight
         : exponent == 128 ? kNonFiniteWeight
                           : at_least(exponent, splat<I32>(min_exponent));
}

FAKELOWP_INLINE F32 zero_below(F32 x, float smallest) { return abs(x) < smallest ? F32{} : x; }

FAKELOWP_INLINE I32 pair_up(I32 low, I32 high) {
  return (I32)(((U32)low & 0xFFFF) | ((U32)high << 16));
}

// 2^exponent, for exponents that the type has.
FAKELOWP_INLINE F32 float_power(I32 exponent) { return (F32)((U32)(exponent + 127) << 23); }
FAKELOWP_INLINE Wide double_power(I32 exponent) {
  const F32 high_words = (F32)((U32)(exponent + 1023) << 20);
  return {(F64)interleave<0>(F32{}, high_words), (F64)interleave<kLanes / 2>(F32{}, high_words)};
}

// Keeps the weights of zeros and of non-finite values where their powers are finite doubles.
FAKELOWP_INLINE I32 tamed(I32 weight) {
  return at_most(at_least(weight, splat<I32>(-400)), splat<I32>(600));
}

// The k-th product of a part of a block.
struct Consecutive {
  int first = 0;
  int operator()(int k) const { return first + k; }
};

// One block of k: a row of A against a panel of B, padded with +0.
struct Slab {
  F32 b[kLongestBlock][kTileVectors];
  I16 b_weights[kLongestBlock][kTileVectors / 2];
  const float* a;
  const std::int32_t* a_weights;  // In both halves.
  int vectors;                    // Those that hold real columns.
  const Block* panel;
  Index row, first_k;

  template <class Order>
  FAKELOWP_INLINE void largest_weights(int count, Order order, RowOfInts& out) const {
    I16 top[kTileVectors / 2];
    for (I16& pair : top) pair = splat<I16>(2 * kZeroWeight);
#pragma GCC unroll 16
    for (int i = 0; i < count; ++i) {
      const int k = order(i);
      const I16 left = (I16)splat<I32>(a_weights[k]);
      for (int j = 0; j < kTileVectors / 2; ++j) {
        const I16 sum = left + b_weights[k][j];
        top[j] = top[j] > sum ? top[j] : sum;
      }
    }
    for (int j = 0; j < kTileVectors / 2; ++j) {
      out[2 * j] = (I32)((U32)top[j] << 16) >> 16;
      out[2 * j + 1] = (I32)top[j] >> 16;
    }
  }

  // Sums trunc(product * 2^kLift * scale) in int32. The lifted products must be exact in float32.
  template <int kLift = 0, class Order>
  FAKELOWP_INLINE void quick_sums(int count, Order order, const Row& scales, RowOfInts& out) const {
    U32 sums[kTileVectors] = {};
#pragma GCC unroll 16
    for (int i = 0; i < count; ++i) {
      const int k = order(i);
      const F32 left = kLift ? splat(a[k]) * power_of_two<float>(kLift) : splat(a[k]);
      for (int j = 0; j < kTileVectors; ++j) sums[j] += (U32)to_int(left * b[k][j] * scales[j]);
    }
    for (int j = 0; j < kTileVectors; ++j) out[j] = (I32)sums[j];
  }

  FAKELOWP_INLINE Wide product(int k, int vector) const {
    return widen(b[k][vector]) * splat<F64>(a[k]);
  }
};

// Within these exponents, float32 holds every product that matters, and every scale.
constexpr int kLowestQuick = -96, kHighestQuick = 120;

FAKELOWP_INLINE I32 outside_quick_range(I32 exponent) {
  return (U32)(exponent - kLowestQuick) > kHighestQuick - kLowestQuick;
}

// Step(unit)(slab, sums) takes a row of sums through one block. A step that does so in two parts
// can have all rows weighed first, so that its products do not wait for the weights.
template <class Step>
void advance_by_blocks(const DotCall& call, const Block& block) {
  const MatrixUnit unit = std::get<MatrixUnit>(call.unit);
  const Step step(unit);
  for (Index row = 0; row < block.rows; ++row) {
    for (Index k = 0; k < round_up(block.depth, unit.block); k += kLanes) {
      float* const a = block.a + row * kRowStrideA + k;
      if (unit.flush_a_below) store(a, zero_below(load(a), unit.flush_a_below));
      const I32 weights = weight_of(load(a), unit.min_exponent_a);
      store(block.spare + row * kRowStrideA + k, pair_up(weights, weights));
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
        for (int j = 0; j < kTileVectors / 2; ++j) {
          slab.b_weights[k][j] = (I16)pair_up(weight_of(slab.b[k][2 * j], unit.min_exponent_b),
                                              weight_of(slab.b[k][2 * j + 1], unit.min_exponent_b));
        }
      }
      const auto each_row = [&](auto visit) __attribute__((always_inline)) {
        for (slab.row = 0; slab.row < block.rows; ++slab.row) {
          slab.a = block.a + slab.row * kRowStrideA + slab.first_k;
          slab.a_weights = block.spare + slab.row * kRowStrideA + slab.first_k;
          visit(slab.row);
        }
      };
      if constexpr (requires { Step::kWeighsAhead; }) {
        RowOfInts weights[kBlockRows];
        each_row([&](Index row) __attribute__((always_inline)) { step.weigh(slab, weights[row]); });
        each_row([&](Index row)
                     __attribute__((always_inline)) { step.add(slab, weights[row], sums[row]); });
      } else {
        each_row([&](Index row) __attribute__((always_inline)) { step(slab, sums[row]); });
      }
    }
    for (int row = 0; row < block.rows; ++row)
      panel.from(row, 0).store_tile(sums[row], 1, slab.vectors);
  }
}

}  // namespace fakelowp::FAKELOWP_ISA
