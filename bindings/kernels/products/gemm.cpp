// How a product is cut up. `dot` first hands integer, depthwise, thin and finely ordered products
// to kernels of their own. Any other is divided into Tasks, each a band of rows by a strip of
// columns, so no two threads share a sum.
//
// A Task walks along k in stretches of whole unit blocks, and its sums rest in float32 between
// them. For each stretch it rounds B into panels, unless B is packed, and A a few rows at a time;
// the unit's `Advance` does the arithmetic. The last stretch rounds the sums and runs the epilogue
// while they are in cache. An order of summation is several such walks, joined on a stack.
#include "kernels/products/gemm.hpp"

#include "core/threads.hpp"
#include "kernels/entry_points.hpp"
#include "kernels/products/packed.hpp"
#include "kernels/units/integers.hpp"
#include "kernels/vector/copy.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

constexpr Index kTasksPerThread = 2;

struct Range {
  Index begin;
  Index end;
  Index size() const { return end - begin; }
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

// Where the sums of a task's first row and column lie.
struct Target {
  float* data;
  Index stride;
};

// Some rows and columns of one matrix product.
class Task {
 public:
  Task(const DotCall& call, Advance advance, Index item, Range rows, Range columns)
      : call_(call),
        advance_(advance),
        item_(item),
        rows_(rows),
        columns_(columns),
        out_{call.out + (item * call.rows + rows.begin) * call.columns + columns.begin,
             call.columns},
        sums_stride_(round_up(columns.size(), kLanes) + kLanes),
        sums_floats_(sums_stride_ * (call.sum_steps ? rows.size() : kBlockRows)),
        write_(call.write),
        scratch_(
            sizeof(float) *
            (kOperandFloats + sums_floats_ * (call.sum_steps ? call.sum_steps->stack_depth : 1))) {}

  void run() const {
    if (call_.sum_steps) return run_steps(*call_.sum_steps);
    walk({0, call_.depth}, out_, !call_.accumulate, true);
  }

 private:
  static constexpr Index kOperandFloats =
      2 * kBlockRows * kRowStrideA + (kBlockDepth + 1) * kBlockColumns;

  Target sums(Index level) const {
    return {scratch_.as<float>() + kOperandFloats + level * sums_floats_, sums_stride_};
  }

  // Each partial sum is a walk over its own stretches of k, as quick as one over all of k.
  void run_steps(const SumSteps& sum) const {
    using Kind = SumStep::Kind;
    const auto first = [](F32 x, F32) { return x; };
    Index top = -1;
    for (const SumStep& step : sum.steps) {
      if (step.kind == Kind::terms) {
        top += step.is_fresh;
        const Index run = step.stride == 1 ? step.count : 1;
        for (Index i = 0; i < step.count; i += run) {
          const Index k = step.first + i * step.stride;
          walk({k, k + run}, sums(top), step.is_fresh && i == 0, false);
        }
      } else if (step.kind == Kind::zero) {
        std::fill_n(sums(++top).data, sums_floats_, 0.0f);
      } else if (step.kind == Kind::start) {
        ++top;
        map(sums(top), out_, out_, first);
      } else if (step.kind == Kind::add) {
        --top;
        map(sums(top), sums(top), sums(top + 1), [](F32 a, F32 b) { return a + b; });
      }
      if (step.rounding != SumStep::kExact) {
        convert(sums(top), sums(top), Narrower(sum.roundings[step.rounding]));
      }
    }
    const Target results = call_.epilogue ? sums(0) : out_;
    convert(results, sums(0), write_);
    if (call_.epilogue) run_epilogue(rows_.begin, rows_.size(), results);
  }

  template <class Function>
  FAKELOWP_INLINE void map(Target to, Target a, Target b, Function function) const {
    const Index rows = rows_.size(), columns = columns_.size();
    for (Index i = 0; i < rows; ++i, to.data += to.stride, a.data += a.stride, b.data += b.stride) {
      for (Index j = 0; j < columns; j += kLanes) {
        const Index count = columns - j;
        const F32 y = function(load_first(a.data + j, count), load_first(b.data + j, count));
        store_first(to.data + j, y, count);
      }
    }
  }

  void convert(Target to, Target from, const Narrower& narrower) const {
    narrower.specialise(
        [&](auto narrow) { map(to, from, from, [&](F32 x, F32) { return narrow(x); }); });
  }

  void run_epilogue(Index row, Index rows, Target results) const {
    call_.epilogue->run(call_.epilogue_data, {item_, row, rows, columns_.begin, columns_.size()},
                        {results.data, results.stride, 1});
  }

  // The unit takes a stretch of k. If that `finishes` the sums, they are rounded and passed on.
  void walk(Range ks, Target target, bool from_zero, bool finishes) const {
    const DotCall& call = call_;
    const Walk::Offsets offsets = call.batch.offsets(item_);
    const Source a{call.a.data, call.a_element, offsets.a, call.a.row_stride, call.a.column_stride};
    Source b{call.b.data, call.b_element, offsets.b, call.b.row_stride, call.b.column_stride};
    b.row_offsets = call.b_row_offsets;
    b.column_offsets = call.b_column_offsets;
    const Narrower read_a(call.read_a), read_b(call.read_b);

    const MatrixUnit* const unit = std::get_if<MatrixUnit>(&call.unit);
    const Index unit_block = unit ? unit->block : 1;
    const bool by_tiles =
        !unit && is_fused_in_float32(std::get<Chain>(call.unit)) && a.column_stride == 1;
    const Index k_step = kBlockDepth / unit_block * unit_block;
    // Sums that are done in one go, and that only an epilogue reads, need never leave the cache.
    const bool sums_stay = finishes && call.epilogue && from_zero && ks.size() <= k_step;
    float* const block_a = scratch_.as<float>();
    float* const block_b = block_a + kBlockRows * kRowStrideA;

    Block block{};
    block.a = block_a;
    block.spare = reinterpret_cast<std::int32_t*>(block_b + (kBlockDepth + 1) * kBlockColumns);
    block.out_stride = sums_stay ? sums_stride_ : target.stride;
    block.first_column = columns_.begin;
    block.columns = columns_.size();
    if (call.scale_b) {
      const Index item = call.shares_scale_b ? 0 : item_;
      const Index corner = item * call.runs * call.columns + columns_.begin;
      block.scale_b = {call.scale_b + corner, call.columns, 1};
    }
    for (Index k = ks.begin; k == ks.begin || k < ks.end; k += k_step) {
      block.first_k = k;
      block.depth = std::min(k_step, ks.end - k);
      block.from_zero = k == ks.begin && from_zero;
      block.write = finishes && k + k_step >= ks.end ? &write_ : nullptr;
      if (call.packed) {
        if (!reads_packed(call)) unpack(*call.packed, columns_.begin, block_b, block);
      } else {
        block.panel_stride = (block.depth + 1) * kPanelColumns;
        block.b = block_b;
        copy_rounded(b.at(k, columns_.begin), block.depth, block.columns, read_b,
                     {block_b, kPanelColumns, kPanelColumns, block.panel_stride});
      }
      const Index padding = round_up(block.depth, unit_block) - block.depth;
      for (Index row = rows_.begin; row < rows_.end; row += kBlockRows) {
        check_interrupt();
        block.rows = std::min(kBlockRows, rows_.end - row);
        block.out = sums_stay ? sums(0).data : target.data + (row - rows_.begin) * target.stride;
        if (call.scale_a)
          block.scale_a = {call.scale_a + (item_ * call.rows + row) * call.runs, call.runs, 1};
        if (by_tiles) {
          advance_by_tiles(call, advance_, block, a.at(row, k), rows_.end - row, read_a);
        } else {
          copy_rounded(a.at(row, k), block.rows, block.depth, read_a, block_a, kRowStrideA);
          for (Index i = 0; padding && i < block.rows; ++i) {
            std::fill_n(block_a + i * kRowStrideA + block.depth, padding, 0.0f);
          }
          advance_(call, block);
        }
        if (call.epilogue && block.write)
          run_epilogue(row, block.rows, {block.out, block.out_stride});
      }
    }
  }

  const DotCall& call_;
  const Advance advance_;
  const Index item_;
  const Range rows_, columns_;
  const Target out_;
  const Index sums_stride_, sums_floats_;
  const Narrower write_;
  const Scratch scratch_;
};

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
  const Index items = call.batch.size();
  if (items == 0 || call.rows == 0 || call.columns == 0) return;
  if (is_integer_sum(call)) return integer_sum_dot(call);
  const Advance advance = choose(call);
  if (!call.sum_steps && is_depthwise(call)) return depthwise_dot(call);
  if (call.sum_steps ? is_ordered_chain(call) : is_thin(call)) {
    call.sum_steps ? ordered_chain_dot(call) : thin_dot(call);
    if (call.epilogue) call.epilogue->run(call.epilogue_data);
    return;
  }

  // Strips of equal width; rows are split only to occupy threads, as each part packs B again.
  // Weights that are read in place need no room, and wider strips prepare A less often.
  const Index stretch = call.sum_steps && call.rows > kTileRows ? 4 : 8;
  const Index widest = kBlockColumns * (reads_packed(call) && num_threads() == 1 ? stretch : 1);
  const Index width =
      round_up(ceil_div(call.columns, ceil_div(call.columns, widest)),
               std::holds_alternative<Chain>(call.unit) ? kPanelColumns : kStripColumns);
  const Index strips = ceil_div(call.columns, width);
  const Index depth = std::clamp<Index>(call.depth, 1, kProductsPerTask);
  const Index wanted_tasks = num_threads() == 1 ? 1 : num_threads() * kTasksPerThread;
  const Index wanted_height = ceil_div(call.rows, ceil_div(wanted_tasks, items * strips));
  const Index least_height = kProductsPerTask / (depth * width);
  // Partial sums have to stay in cache, but each band copies B again unless that is read in place.
  const Index tallest = !call.sum_steps ? call.rows : kBlockRows * (reads_packed(call) ? 1 : 4);
  const Index height =
      round_up(std::min(std::max(wanted_height, least_height), tallest), kBlockRows);
  const Index bands = ceil_div(call.rows, height);
  const Index products = std::min(height, call.rows) * depth * width;

  const Index grain = ceil_div(kProductsPerTask, products);
  parallel_ranges(items * strips * bands, grain, [&](Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      const Index row = task % bands * height, column = task / bands % strips * width;
      const Range rows{row, std::min(row + height, call.rows)};
      const Range columns{column, std::min(column + width, call.columns)};
      Task(call, advance, task / bands / strips, rows, columns).run();
    }
  });
}

}  // namespace fakelowp::FAKELOWP_ISA
