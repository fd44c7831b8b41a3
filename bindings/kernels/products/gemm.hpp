// The blocked matrix product that every dot-product unit shares. It splits the outputs among
// threads, and cuts k only where float32 holds an accumulator exactly, so blocking changes no bit.
#pragma once

#include "core/kernels.hpp"
#include "kernels/vector/rounding.hpp"

namespace fakelowp::FAKELOWP_ISA {

constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;
constexpr Index kPanelColumns = kTileVectors * kLanes;

// The matrix units' quick steps take a strip of as many columns as a vector has bytes.
constexpr int kStripVectors = 4;
constexpr Index kStripColumns = kStripVectors * kLanes;

// A tile's rows of A stay in L1 while a block of B streams from L2.
constexpr Index kBlockDepth = 512;
constexpr Index kBlockRows = 48;
constexpr Index kBlockColumns = kLanes == 16 ? 256 : 128;
constexpr Index kRowStrideA = kBlockDepth + 16;  // Not a power of two: rows would share L1 sets.

constexpr Index kProductsPerTask = 1 << 20;  // Less than this is not worth waking a thread for.

// The rows of A that will be rounded next. Fetching them between tiles hides the wait for memory.
struct Upcoming {
  const char* data = nullptr;
  Index row_stride = 0;  // In bytes.
  Index row_bytes = 0;
  Index rows = 0;

  // One of `parts` equal shares.
  void prefetch(Index part, Index parts) const {
    constexpr Index kCacheLine = 64;
    if (!rows) return;
    const Index share = round_up(ceil_div(row_bytes, parts), kCacheLine);
    for (Index at = part * share; at < std::min(row_bytes, (part + 1) * share); at += kCacheLine) {
      for (Index row = 0; row < rows; ++row) __builtin_prefetch(data + row * row_stride + at);
    }
  }
};

// Rounded operands, and the outputs that they advance.
struct Block {
  float* a;        // [rows][kRowStrideA], padded with +0 to whole blocks of the unit
  const float* b;  // [panel][depth][kPanelColumns]
  Index panel_stride;
  float* out;
  Index out_stride;
  Index rows;
  Index depth;
  Index columns;
  bool from_zero;
  const Narrower* write;  // Null until the last block of k.
  std::int32_t* spare;    // As large as `a`.
  Index first_k;
  Index first_column;  // Of `b`, in the whole operand.
  Matrix scale_a;      // These two start at k = 0.
  Matrix scale_b;
  Upcoming upcoming;

  // The part that starts at a row and at a panel's first column.
  Block from(Index row, Index column) const {
    Block part = *this;
    part.a += row * kRowStrideA;
    part.b += column / kPanelColumns * panel_stride;
    part.out += row * out_stride + column;
    part.scale_a = scale_a.at(row, 0);
    part.scale_b = scale_b.at(0, column);
    part.first_column += column;
    part.rows -= row;
    part.columns -= column;
    return part;
  }

  FAKELOWP_INLINE F32 load_sums(int row, int vector) const {
    if (from_zero) return F32{};
    return load_first(out + row * out_stride + vector * kLanes, columns - vector * kLanes);
  }

  void store_tile(const F32* sums, int tile_rows, int vectors) const;
};

constexpr bool is_fused_in_float32(const Chain& unit) {
  return unit.fused && is_float32(unit.accumulator) && !unit.flush_products && !unit.flush_sums;
}

using Advance = void (*)(const DotCall&, const Block&);

Advance choose_chain(const DotCall& call);
Advance choose_nvidia(const MatrixUnit& unit);
Advance choose_amd(const MatrixUnit& unit);
Advance choose_pairs(const MatrixUnit& unit);
Advance choose_tensix(const MatrixUnit& unit);

// Whether the unit takes B from `call.packed` itself, and needs no `Block::b`.
bool reads_packed(const DotCall& call);

// With so few rows, copying B into blocks would cost more than the products.
bool is_thin(const DotCall& call);
void thin_dot(const DotCall& call);

bool is_ordered_chain(const DotCall& call);
void ordered_chain_dot(const DotCall& call);

bool is_depthwise(const DotCall& call);
void depthwise_dot(const DotCall& call);

}  // namespace fakelowp::FAKELOWP_ISA
