// The passes that a formula is made of. Each does one instruction on a piece that fits in L1.
#pragma once

#include "core/formula.hpp"
#include "kernels/vector/rounding.hpp"

namespace fakelowp::FAKELOWP_ISA {

// Where a value of the formula lies, for the rows of the current tile.
struct Place {
  float* data;
  Index pitch;      // From one row to the next.
  Index has_whole;  // 1 if it holds whole rows, and 0 if only the current piece of each.
  bool is_padded;   // To whole vectors, as scratch memory is.

  float* at(Index row, Index column) const { return data + row * pitch + column * has_whole; }
};

// An array that is not float32, or whose rows are not contiguous, at the current tile's first row.
struct Strided {
  void* data;
  Index row_stride;
  Index column_stride;
};

// The running sums of a tile's rows, one row per lane. Each level adds the blocks of the last.
struct Sums {
  static constexpr int kMostLevels = 64;
  F32 totals[kMostLevels];
  Index counts[kMostLevels];
};

// Columns [column, column + columns) of `rows` rows, each of which is `length` long.
struct Piece {
  Index rows;
  Index column;
  Index columns;
  Index length;
  const Place* places;
  const Strided* arrays;
  Sums* sums;
};

struct Pass {
  using Run = void (*)(const Pass&, const Piece&);

  Run run = nullptr;
  int result = 0;  // These index `places`.
  int operands[3] = {};
  int array = 0;  // What a load or a store indexes `arrays` with, and a reduction `sums`.
  Narrower narrow{Narrowing{23, -126, kInfinity, kInfinity, true}};
  Index sum_block = 0;
  const float* table = nullptr;
  const MufuRow* mufu_rows = nullptr;
  Index table_size = 0;
  std::shared_ptr<const SumSteps> sum_steps = nullptr;
};

// Which operands of a binary operation have one value for each row of the piece.
enum class PerRow { neither, first, second };

// These also round their result by `Pass::narrow`, which must then be one that they can round by.
constexpr bool can_round(Binary op) { return op <= Binary::div; }
inline bool can_round_by(const Narrowing& to) {
  return Narrower(to).is_quick() || (kConvertsHalves && is_half(to) && to.overflow == to.largest);
}

Pass::Run unary_pass(Unary op);
Pass::Run binary_pass(Binary op, PerRow per_row);
Pass::Run fma_pass(const Narrowing& to);
Pass::Run compare_pass(Comparison op, PerRow per_row);
Pass::Run select_pass();
Pass::Run convert_pass();
Pass::Run look_up_pass(Element key);
Pass::Run mufu_pass(Mufu op);
Pass::Run spread_pass();  // From one value for each row to one for each element.
Pass::Run load_pass(Element element);
Pass::Run store_pass(Element element);
Pass::Run reduce_pass(Reduction op);
Pass::Run ordered_pass(Reduction op);  // It needs whole rows at once.

}  // namespace fakelowp::FAKELOWP_ISA
