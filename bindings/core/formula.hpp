// A float32 formula over arrays, with reductions along their last axis.
#pragma once

#include <vector>

#include "core/arithmetic.hpp"
#include "core/layout.hpp"
#include "core/orders.hpp"

namespace fakelowp {

enum class Opcode {
  load,
  constant,
  unary,
  binary,
  fma,
  compare,
  select,
  convert,
  reduce,
  look_up,
  mufu
};

// A comparison gives 1 or 0, and `select` takes anything but 0 for true.
enum class Comparison { equal, less, less_equal };

// The instructions of NVIDIA's special-function unit, and a row of its coefficients.
enum class Mufu { ex2, rcp, rsq, sqrt, lg2, sin, cos };
struct MufuRow {
  static constexpr int kLinearBits = 17;
  std::int32_t c0;
  std::int32_t slopes;  // c1, and c2 above it.
};

// Each reads the fields that its opcode has. Operands are earlier instructions.
struct Instruction {
  Opcode opcode;
  // A Unary, Binary, Comparison or Reduction; the input to load; or the Element whose encoding of
  // the operand indexes `table`, where float32 means that the operand is the index itself.
  int function = 0;
  std::vector<int> operands;
  float constant = 0;
  Narrowing to{};
  Index sum_block = 0;  // A sum adds blocks of this many terms, then their sums likewise.
  const float* table = nullptr;
  const MufuRow* mufu_rows = nullptr;
  Index table_size = 0;                          // Of `table`.
  std::shared_ptr<const Order> order = nullptr;  // Of a sum, in place of `sum_block`.
};

struct Formula {
  std::vector<Instruction> instructions;
  std::vector<int> outputs;
};

// How an array lies over the shape that a formula is evaluated on. An output whose last stride is
// 0 takes one value for each row.
struct Layout {
  Element element;
  std::vector<Index> strides;
};

// A formula, prepared for one shape. It is never changed by running, so threads may share it.
// `data` has the address of each input and then of each output.
class Evaluator {
 public:
  struct Rectangle {
    Index item;  // Counts the matrices that the last two axes form.
    Index row;
    Index rows;
    Index column;
    Index columns;
  };

  virtual ~Evaluator() = default;
  virtual void run(void* const* data) const = 0;
  // A part of an epilogue, on the calling thread. `first_input` has that input's part.
  virtual void run(void* const* data, const Rectangle& part, Matrix first_input) const = 0;
};

struct Evaluation {
  const Formula& formula;
  std::vector<Index> shape;
  std::vector<Layout> layouts;  // Inputs, then outputs.
  bool is_epilogue;             // It has no reduction, and is run by rectangles.
};

}  // namespace fakelowp
