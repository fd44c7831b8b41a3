// The table of kernels, of which each instruction set has one. Outputs are contiguous.
#pragma once

#include <string>
#include <vector>

#include "core/arithmetic.hpp"
#include "core/buffer.hpp"
#include "core/layout.hpp"

namespace fakelowp {

struct Kernels;

struct RoundCall {
  const void* x;
  bool is_double;
  float* out;
  Index size;
  Narrowing narrowing;
  Rounding mode;
  std::uint64_t seed;
};

// A right-hand operand, rounded and laid out for the instruction set that packed it.
struct Packed {
  const Kernels* kernels;
  Index depth;
  Index columns;
  Buffer panels;
};

struct DotCall {
  Matrix a;
  Matrix b;
  const Packed* packed;  // Stands in for `b` unless null.
  float* out;
  Walk batch;
  Index rows;
  Index depth;
  Index columns;
  bool accumulate;  // `out` holds the starting sums; otherwise they are +0.
  Chain unit;
  Narrowing read_a;
  Narrowing read_b;
  Narrowing write;
};

// Element-wise work: operands are rounded by `read`, results by `write`.
struct MapCall {
  const float* a;
  const float* b;
  float* out;
  Walk walk;
  Narrowing read;
  Narrowing write;
};

struct LinesCall {
  const float* x;
  float* out;
  Lines lines;
  Narrowing read;
  Narrowing write;
};

struct Kernels {
  const char* name;
  void (*round)(const RoundCall&);
  Packed (*pack)(Matrix b, Index depth, Index columns, const Narrowing& read);
  void (*dot)(const DotCall&);
  void (*unary)(Unary, const MapCall&);
  void (*binary)(Binary, const MapCall&);
  void (*reduce)(Reduction, const LinesCall&);
  void (*softmax)(const LinesCall&);
};

// The instruction sets that this CPU runs, best last.
const std::vector<const Kernels*>& available_kernels();
const Kernels& active_kernels();
void select_kernels(const std::string& name);

}  // namespace fakelowp
