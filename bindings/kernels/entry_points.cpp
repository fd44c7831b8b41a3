#include "kernels/entry_points.hpp"

#include "kernels/vector/simd.hpp"

namespace fakelowp::FAKELOWP_ISA {

const Kernels kKernels{kInstructionSet, round,    pack,        dot,           prepare, reduce,
                       pool_rows,       distance, integer_dot, block_extrema, quantize};

}  // namespace fakelowp::FAKELOWP_ISA
