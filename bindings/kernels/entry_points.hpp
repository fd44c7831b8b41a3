// What each instruction set contributes to its table of kernels.
#pragma once

#include "core/kernels.hpp"

namespace fakelowp::FAKELOWP_ISA {

extern const Kernels kKernels;

void round(const RoundCall&);
Packed pack(Matrix b, Index depth, Index columns, const Narrowing& read);
void dot(const DotCall&);
std::unique_ptr<Evaluator> prepare(const Evaluation&);
void reduce(Reduction, const LinesCall&);
bool pool_rows(const EmbeddingCall&);
Distance distance(const float* found, const float* wanted, Index size);
void integer_dot(const IntegerDotCall&);
void block_extrema(const ExtremaCall&);
void quantize(const QuantizeCall&);

}  // namespace fakelowp::FAKELOWP_ISA
