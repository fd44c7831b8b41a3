#include "kernels/entry_points.hpp"

#include "kernels/simd.hpp"

namespace fakelowp::FAKELOWP_ISA {

const Kernels kKernels{kInstructionSet, round, pack, dot, prepare, reduce, pool_rows, distance};

}  // namespace fakelowp::FAKELOWP_ISA
