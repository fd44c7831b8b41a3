// Turns a formula into passes, and gives each of its values a place.
//
// A value is either *per row* (a constant, a reduction, an input that does not vary along the last
// axis, or a function of those) or *full*. Per-row values are computed once for a tile, with a row
// in each lane. Full ones are computed piece by piece.
//
// A reduction has to see all the pieces of its rows before anything can use it, so it ends a
// *phase*. A full value that a later phase reads is kept for whole rows. All others share a few
// pieces' worth of memory, which stays in L1. A float32 array with contiguous rows is read or
// written where it lies.
//
// A sum in a device's order jumps about in its rows. It is a per-row pass at the start of the next
// phase, and so its operand is kept whole.
#pragma once

#include <vector>

#include "kernels/formulas/passes.hpp"

namespace fakelowp::FAKELOWP_ISA {

struct Schedule {
  // A place in the scratch memory, or in an array.
  struct Home {
    int array = -1;
    Index offset = 0;
    Index pitch = 0;
    bool has_whole = false;
  };
  struct Phase {
    std::vector<Pass> per_row;
    std::vector<Pass> full;
  };
  struct Constant {
    int place;
    float value;
  };
  struct Array {
    Element element;
    bool varies_along_rows;
    bool is_contiguous;
  };

  Schedule(const Formula& formula, const std::vector<Array>& arrays, Index length);

  Index tile_rows;
  Index piece_columns;
  std::vector<Home> homes;
  std::vector<Constant> constants;
  std::vector<Phase> phases;
  int reductions = 0;
  Index scratch_floats = 0;
};

bool has_reduction(const Formula& formula);

}  // namespace fakelowp::FAKELOWP_ISA
