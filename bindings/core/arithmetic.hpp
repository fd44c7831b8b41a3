// Plain descriptions of the arithmetic that the kernels are asked for.
#pragma once

#include <cstdint>

namespace fakelowp {

// A rounding into a format that float32 contains.
struct Narrowing {
  int mantissa_bits;
  int min_exponent;
  float largest;
  float overflow;  // What a magnitude beyond `largest` becomes: infinity, NaN or `largest`.
  bool signed_zero;
};

enum class Rounding { nearest_even, nearest_away, toward_zero, up, down, odd, stochastic };

// One product and one addition per k, ascending.
struct Chain {
  bool fused;  // The product enters the sum exactly; `product` is ignored.
  Narrowing product;
  Narrowing accumulator;
  bool flush_products;
  bool flush_sums;
  float smallest_normal_operand;
};

enum class Unary {
  identity,
  abs,
  neg,
  relu,
  floor,
  ceil,
  rint,
  round_away,
  sign,
  sqrt,
  exp,
  expm1,
  log,
  log1p,
  tanh,
  sigmoid,
  softplus,
  erf,
  sin,
  cos,
};

enum class Binary { add, sub, mul, div, max, min, pow };

enum class Reduction { sum, prod, max, min };

enum class TableFunction { sigmoid, tanh, swish };
constexpr int kHalfValues = 1 << 16, kTanhSegments = 118;

// The arithmetic of an embedding sum.
enum class Pooling { float32, table_only, fp32_sum, fp16_sum, fp16_sum_inverse_scale, nnpi };

}  // namespace fakelowp
