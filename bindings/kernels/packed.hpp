// Packed operands: [panel][depth][kPanelColumns], in 16 bits where those hold the values.
#pragma once

#include "kernels/gemm.hpp"
#include "kernels/half_bits.hpp"

namespace fakelowp::FAKELOWP_ISA {

// Calls body(fetch), where fetch(i) is the vector that starts at the i-th packed element.
template <class Body>
FAKELOWP_INLINE void with_elements(const Packed& packed, Body body) {
  const std::uint16_t* const narrow = packed.panels.as<std::uint16_t>();
  switch (packed.encoding) {
    case Encoding::float32:
      return body([wide = packed.panels.as<float>()](Index i) { return load(wide + i); });
    case Encoding::half:
      return body([narrow](Index i) { return load_halves(narrow + i); });
    case Encoding::bfloat:
      return body(
          [narrow](Index i) { return (F32)((U32)load_extended<std::uint16_t>(narrow + i) << 16); });
  }
}

// Points the block at its part of `packed`, which is widened into `scratch` if it has to be.
void unpack(const Packed& packed, Index first_column, float* scratch, Block& block);

}  // namespace fakelowp::FAKELOWP_ISA
