// The two passes over an array that quantising it takes.
#pragma once

#include <optional>

#include "core/arithmetic.hpp"
#include "core/layout.hpp"

namespace fakelowp {

// A contiguous [bands, height, count, width]: each band has `count` blocks side by side. What
// belongs to the blocks is a contiguous [bands, count].
struct BlockedArray {
  const void* data;
  Element element;
  Index bands;
  Index height;
  Index count;
  Index width;
  Narrowing read;
};

// Each extreme includes +0, and is NaN if any value of its block is. Any of them may be null.
struct ExtremaCall {
  BlockedArray x;
  float* magnitude;
  float* low;
  float* high;
};

struct Quantizer {
  bool divides;
  Narrowing scaled;
  std::optional<Narrowing> element;  // Without one, elements are integers:
  Rounding mode;
  float lowest;
  float largest;
};

struct QuantizeCall {
  BlockedArray x;
  Quantizer how;
  const float* factor;
  const float* zero;   // May be null.
  const float* scale;  // Unless null, `out` gets (element - zero) * scale.
  float* out;
};

}  // namespace fakelowp
