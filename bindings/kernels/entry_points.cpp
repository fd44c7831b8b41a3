#include "kernels/entry_points.hpp"

#include "kernels/simd.hpp"

namespace fakelowp::FAKELOWP_ISA {

const Kernels kKernels{kInstructionSet, round, pack, dot, unary, binary, reduce, softmax};

}  // namespace fakelowp::FAKELOWP_ISA
