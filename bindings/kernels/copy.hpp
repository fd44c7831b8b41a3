// Copies a block of any layout into rows of whole vectors, rounding it on the way.
#pragma once

#include "kernels/rounding.hpp"

namespace fakelowp::FAKELOWP_ISA {

// The target is cut into panels of `panel_columns`; the padding of a row's last vector is +0.
struct Panels {
  float* data;
  Index row_stride;
  Index panel_columns;
  Index panel_stride;
};

void copy_rounded(Matrix from, Index rows, Index columns, const Narrower& narrow, Panels to);

inline void copy_rounded(Matrix from, Index rows, Index columns, const Narrower& narrow, float* to,
                         Index row_stride) {
  copy_rounded(from, rows, columns, narrow, {to, row_stride, round_up(columns, kLanes), 0});
}

}  // namespace fakelowp::FAKELOWP_ISA
