#include "kernels/products/packed.hpp"

#include <atomic>

#include "core/threads.hpp"
#include "kernels/entry_points.hpp"
#include "kernels/units/integers.hpp"
#include "kernels/vector/copy.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

Encoding encoding_for(const Narrowing& read) {
  if (read.mantissa_bits <= 7) return Encoding::bfloat;
  return kConvertsHalves && is_half(read) ? Encoding::half : Encoding::float32;
}

void encode(const float* from, Index count, Encoding encoding, const Buffer& to, Index position) {
  using Narrow = std::uint16_t __attribute__((vector_size(2 * kLanes)));
  if (encoding == Encoding::float32)
    return void(std::copy_n(from, count, to.as<float>() + position));
  for (Index i = 0; i < count; i += kLanes) {
    const F32 x = load(from + i);
    const I32 bits = encoding == Encoding::half ? to_half_bits(x) : (I32)x >> 16;
    store(to.as<std::uint16_t>() + position + i, __builtin_convertvector(bits, Narrow));
  }
}

bool are_moderate(const float* values, Index count) {
  I32 extreme{};
  for (Index i = 0; i < count; i += kLanes) {
    const F32 x = load(values + i);
    extreme |= is_large(x) | ((abs(x) < 0x1p-126f) & (x != 0));
  }
  return !any(extreme);
}

bool are_small_integers(const float* values, Index count) {
  I32 others{};
  for (Index i = 0; i < count; i += kLanes) others |= ~is_small_integer(load(values + i));
  return !any(others);
}

}  // namespace

Packed pack(Matrix b, Index depth, Index columns, const Narrowing& read) {
  const Encoding encoding = encoding_for(read);
  const Index width = round_up(columns, kPanelColumns);
  if (width && depth > std::numeric_limits<Index>::max() / 4 / width) throw std::bad_alloc();
  const Index size = width * depth;
  Packed packed{&kKernels, depth, columns, encoding,
                Buffer(size * (encoding == Encoding::float32 ? 4 : 2))};
  std::atomic<bool> moderate = true, integers = true;
  parallel_ranges(columns, kBlockColumns, [&](Index begin, Index end) {
    constexpr Index kRows = 64, kPanelSize = kRows * kPanelColumns;
    const Scratch scratch(sizeof(float) * kRows * kBlockColumns);
    float* const panels = scratch.as<float>();
    std::fill_n(panels + (end - begin - 1) / kPanelColumns * kPanelSize, kPanelSize, 0.0f);
    for (Index k = 0; k < depth; k += kRows) {
      check_interrupt();
      const Index rows = std::min(kRows, depth - k);
      copy_rounded(b.at(k, begin), rows, end - begin, Narrower(read),
                   {panels, kPanelColumns, kPanelColumns, kPanelSize});
      for (Index column = begin; column < end; column += kPanelColumns) {
        const float* const panel = panels + (column - begin) * kRows;
        encode(panel, rows * kPanelColumns, encoding, packed.panels,
               column * depth + k * kPanelColumns);
        if (!are_moderate(panel, rows * kPanelColumns)) moderate = false;
        if (integers && !are_small_integers(panel, rows * kPanelColumns)) integers = false;
      }
    }
  });
  packed.moderate = moderate;
  packed.integers = integers;
  return packed;
}

void unpack(const Packed& packed, Index first_column, float* scratch, Block& block) {
  const Index start = first_column * packed.depth + block.first_k * kPanelColumns;
  if (packed.encoding == Encoding::float32) {
    block.panel_stride = packed.depth * kPanelColumns;
    block.b = packed.panels.as<float>() + start;
    return;
  }
  const Index count = block.depth * kPanelColumns, panels = ceil_div(block.columns, kPanelColumns);
  block.panel_stride = count;
  block.b = scratch;
  with_elements(packed, [&](auto fetch) {
    for (Index panel = 0; panel < panels; ++panel) {
      const Index source = start + panel * packed.depth * kPanelColumns;
      for (Index i = 0; i < count; i += kLanes)
        store(scratch + panel * count + i, fetch(source + i));
    }
  });
}

}  // namespace fakelowp::FAKELOWP_ISA
