// The table of kernels, of which each instruction set has one. Outputs are contiguous.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/arithmetic.hpp"
#include "core/buffer.hpp"
#include "core/formula.hpp"
#include "core/layout.hpp"

namespace fakelowp {

struct Kernels;
struct ExtremaCall;  // These two are in quantization.hpp.
struct QuantizeCall;

struct RoundCall {
  const void* x;
  bool is_double;
  float* out;
  Index size;
  Narrowing narrowing;
  std::uint64_t seed;
};

enum class Encoding { float32, half, bfloat };

// A right-hand operand, rounded and laid out for the instruction set that packed it.
struct Packed {
  const Kernels* kernels;
  Index depth;
  Index columns;
  Encoding encoding;  // The narrowest that holds the rounded values.
  Buffer panels;
  bool moderate = false;  // No value is a float32 subnormal, non-finite, or 2^32 and beyond.
  bool integers = false;  // Every value is one that the integer unit takes.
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
  Unit unit;
  Narrowing read_a;
  Narrowing read_b;
  Narrowing write;
  const float* scale_a;  // [batch][rows][runs] for a scaled unit, else null.
  const float* scale_b;  // [batch][runs][columns]
  Index runs;
  const SumSteps* sum_steps = nullptr;  // Without them, the unit takes all of k in one walk.
  // If these are not float32, `a.data` and `b.data` point to 16-bit values.
  Element a_element = Element::float32;
  Element b_element = Element::float32;
  // An element of a gathered B lies at the sum of its row's offset and its column's.
  bool is_gathered = false;
  const Index* b_row_offsets = nullptr;
  const Index* b_column_offsets = nullptr;
  // It takes each block of results while that is in cache. `out` may then stay unwritten.
  const Evaluator* epilogue = nullptr;
  void* const* epilogue_data = nullptr;
  bool shares_scale_b = false;  // `scale_b` has no batch axis.
};

// A matrix of 8-bit integers.
struct Bytes {
  const std::uint8_t* data;
  Index row_stride;
  Index column_stride;
  bool is_signed;
};

struct IntegerDotCall {
  Bytes a;
  Bytes b;
  std::int64_t* out;
  Walk batch;
  Index rows;
  Index depth;
  Index columns;
};

struct LinesCall {
  const float* x;
  float* out;
  Lines lines;
  Narrowing read;
  Narrowing write;
};

struct EmbeddingCall {
  const std::uint8_t* table;
  int bits;  // Per entry. Rows of 8 or 4 end with a scale and a bias.
  Index row_bytes;
  Index columns;
  const Index* indices;
  const Index* offsets;  // Where each bag starts, and where the last ends.
  Index bags;
  const float* weights;  // May be null.
  float* out;
  Pooling pooling;
  Narrowing read;
  bool flush_subnormals;
};

struct Distance {
  float gap;        // The largest difference; infinite where only one side is NaN.
  float magnitude;  // The largest finite one that is wanted.
};

struct Kernels {
  const char* name;
  void (*round)(const RoundCall&);
  Packed (*pack)(Matrix b, Index depth, Index columns, const Narrowing& read);
  void (*dot)(const DotCall&);
  std::unique_ptr<Evaluator> (*prepare)(const Evaluation&);
  void (*reduce)(Reduction, const LinesCall&);
  bool (*pool_rows)(const EmbeddingCall&);
  Distance (*distance)(const float* found, const float* wanted, Index size);
  void (*integer_dot)(const IntegerDotCall&);
  void (*block_extrema)(const ExtremaCall&);
  void (*quantize)(const QuantizeCall&);
};

// The instruction sets that this CPU runs, best last.
const std::vector<const Kernels*>& available_kernels();
const Kernels& active_kernels();
void select_kernels(const std::string& name);

}  // namespace fakelowp
