#include "kernels/gemm.hpp"

#include "core/threads.hpp"
#include "kernels/copy.hpp"
#include "kernels/entry_points.hpp"
#include "kernels/packed.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

constexpr Index kTasksPerThread = 2;

struct Range {
  Index begin;
  Index end;
};

// Rounds one tile's rows of A at a time, which then never leave L1.
void advance_by_tiles(const DotCall& call, Advance advance, const Block& block, const Source& a,
                      Index rows_left, const Narrower& read_a) {
  const Index bytes = bytes_of(a.element);
  Block tiles = block;
  tiles.upcoming = {nullptr, a.row_stride * bytes, block.depth * bytes};
  for (Index row = 0; row < block.rows; row += kTileRows) {
    tiles.rows = std::min<Index>(kTileRows, block.rows - row);
    tiles.out = block.out + row * block.out_stride;
    const Index next = row + tiles.rows;
    tiles.upcoming.rows = std::min<Index>(kTileRows, rows_left - next);
    tiles.upcoming.data = static_cast<const char*>(a.data) + a.at(next, 0).offset * bytes;
    copy_rounded(a.at(row, 0), tiles.rows, block.depth, read_a, block.a, kRowStrideA);
    advance(call, tiles);
  }
}

void run_task(const DotCall& call, Advance advance, Index item, Range rows, Range columns) {
  const Walk::Offsets offsets = call.batch.offsets(item);
  const Source a{call.a.data, call.a_element, offsets.a, call.a.row_stride, call.a.column_stride};
  Source b{call.b.data, call.b_element, offsets.b, call.b.row_stride, call.b.column_stride};
  b.row_offsets = call.b_row_offsets;
  b.column_offsets = call.b_column_offsets;
  float* const out = call.out + item * call.rows * call.columns + columns.begin;
  const Narrower read_a(call.read_a), read_b(call.read_b), write(call.write);

  const MatrixUnit* const unit = std::get_if<MatrixUnit>(&call.unit);
  const Index unit_block = unit ? unit->block : 1;
  const bool by_tiles =
      !unit && is_fused_in_float32(std::get<Chain>(call.unit)) && a.column_stride == 1;
  const Index k_step = kBlockDepth / unit_block * unit_block;
  // Sums that are done in one go, and that only an epilogue reads, need never leave the cache.
  const bool sums_stay = call.epilogue && !call.accumulate && call.depth <= k_step;
  const Index sums_stride = round_up(columns.end - columns.begin, kLanes) + kLanes;
  constexpr Index kOperandFloats = 2 * kBlockRows * kRowStrideA + (kBlockDepth + 1) * kBlockColumns;
  const Scratch scratch(sizeof(float) * (kOperandFloats + kBlockRows * sums_stride));
  float* const block_a = scratch.as<float>();
  float* const block_b = block_a + kBlockRows * kRowStrideA;

  Block block{};
  block.a = block_a;
  block.spare = reinterpret_cast<std::int32_t*>(block_b + (kBlockDepth + 1) * kBlockColumns);
  block.out_stride = sums_stay ? sums_stride : call.columns;
  block.first_column = columns.begin;
  block.columns = columns.end - columns.begin;
  if (call.scale_b)
    block.scale_b = {call.scale_b + item * call.runs * call.columns + columns.begin, call.columns,
                     1};
  for (Index k = 0; k == 0 || k < call.depth; k += k_step) {
    block.first_k = k;
    block.depth = std::min(k_step, call.depth - k);
    block.from_zero = k == 0 && !call.accumulate;
    block.write = k + k_step >= call.depth ? &write : nullptr;
    if (call.packed) {
      if (!reads_packed(call)) unpack(*call.packed, columns.begin, block_b, block);
    } else {
      block.panel_stride = (block.depth + 1) * kPanelColumns;
      block.b = block_b;
      copy_rounded(b.at(k, columns.begin), block.depth, block.columns, read_b,
                   {block_b, kPanelColumns, kPanelColumns, block.panel_stride});
    }
    const Index padding = round_up(block.depth, unit_block) - block.depth;
    for (Index row = rows.begin; row < rows.end; row += kBlockRows) {
      check_interrupt();
      block.rows = std::min(kBlockRows, rows.end - row);
      block.out = sums_stay ? block_a + kOperandFloats : out + row * call.columns;
      if (call.scale_a)
        block.scale_a = {call.scale_a + (item * call.rows + row) * call.runs, call.runs, 1};
      if (by_tiles) {
        advance_by_tiles(call, advance, block, a.at(row, k), rows.end - row, read_a);
      } else {
        copy_rounded(a.at(row, k), block.rows, block.depth, read_a, block_a, kRowStrideA);
        for (Index i = 0; padding && i < block.rows; ++i) {
          std::fill_n(block_a + i * kRowStrideA + block.depth, padding, 0.0f);
        }
        advance(call, block);
      }
      if (call.epilogue && block.write) {
        call.epilogue->run(call.epilogue_data,
                           {item, row, block.rows, columns.begin, block.columns},
                           {block.out, block.out_stride, 1});
      }
    }
  }
}

Advance choose(const DotCall& call) {
  const MatrixUnit* const unit = std::get_if<MatrixUnit>(&call.unit);
  if (!unit) return choose_chain(call);
  switch (unit->family) {
    case Family::aligned:
    case Family::widened:
      return choose_nvidia(*unit);
    case Family::odd_pairs:
    case Family::fused_pairs:
    case Family::saturating_pairs:
      return choose_pairs(*unit);
    case Family::phased:
      return choose_tensix(*unit);
    default:
      return choose_amd(*unit);
  }
}

}  // namespace

void Block::store_tile(const F32* sums, int tile_rows, int vectors) const {
  const auto store_all = [=, tile = *this](auto narrow) {
    for (int i = 0; i < tile_rows; ++i) {
      for (int j = 0; j < vectors; ++j) {
        store_first(tile.out + i * tile.out_stride + j * kLanes, narrow(sums[i * vectors + j]),
                    tile.columns - j * kLanes);
      }
    }
  };
  write ? write->specialise(store_all) : store_all([](F32 x) { return x; });
}

void dot(const DotCall& call) {
  const Advance advance = choose(call);
  const Index items = call.batch.size();
  if (items == 0 || call.rows == 0 || call.columns == 0) return;
  if (is_depthwise(call)) return depthwise_dot(call);
  if (is_thin(call)) {
    thin_dot(call);
    if (call.epilogue) call.epilogue->run(call.epilogue_data);
    return;
  }

  // Strips of equal width; rows are split only to occupy threads, as each part packs B again.
  // Weights that are read in place need no room, and wider strips prepare A less often.
  const Index widest = kBlockColumns * (reads_packed(call) && num_threads() == 1 ? 8 : 1);
  const Index width =
      round_up(ceil_div(call.columns, ceil_div(call.columns, widest)),
               std::holds_alternative<Chain>(call.unit) ? kPanelColumns : kStripColumns);
  const Index strips = ceil_div(call.columns, width);
  const Index depth = std::clamp<Index>(call.depth, 1, kProductsPerTask);
  const Index wanted_tasks = num_threads() == 1 ? 1 : num_threads() * kTasksPerThread;
  const Index wanted_height = ceil_div(call.rows, ceil_div(wanted_tasks, items * strips));
  const Index least_height = kProductsPerTask / (depth * width);
  const Index height = round_up(std::max(wanted_height, least_height), kBlockRows);
  const Index bands = ceil_div(call.rows, height);
  const Index products = std::min(height, call.rows) * depth * width;

  const Index grain = ceil_div(kProductsPerTask, products);
  parallel_ranges(items * strips * bands, grain, [&](Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      const Index row = task % bands * height, column = task / bands % strips * width;
      const Range rows{row, std::min(row + height, call.rows)};
      const Range columns{column, std::min(column + width, call.columns)};
      run_task(call, advance, task / bands / strips, rows, columns);
    }
  });
}

}  // namespace fakelowp::FAKELOWP_ISA
