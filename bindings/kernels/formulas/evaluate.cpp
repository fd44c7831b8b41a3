// Evaluates a formula over tiles of rows, one pass at a time, with no compiler at run time.
//
// An element's value comes from the same float32 operations in the same order, however the work is
// cut: tiles and pieces only decide which elements go through a pass together.
#include "core/threads.hpp"
#include "kernels/entry_points.hpp"
#include "kernels/formulas/schedule.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

constexpr Index kGrain = 1 << 15;
constexpr Index kStackFloats = 1 << 14;
constexpr std::size_t kStackEntries = 256;

// On the stack unless it is unusually long.
template <class T, std::size_t kUsual>
class Temporary {
 public:
  explicit Temporary(std::size_t count)
      : heap_(count > kUsual ? Buffer(count * sizeof(T)) : Buffer()) {}
  T* data() { return heap_.bytes() ? heap_.template as<T>() : stack_; }

 private:
  alignas(64) T stack_[kUsual];
  Buffer heap_;
};

// The axes, without those of extent 1, and merged wherever every array allows it. There are at
// least two, and the last `kept` stay as they are.
struct Axes {
  Axes(const Evaluation& evaluation, std::size_t kept) : strides(evaluation.layouts.size()) {
    const std::size_t rank = evaluation.shape.size();
    for (std::size_t axis = 0; axis < rank; ++axis) {
      const Index extent = evaluation.shape[axis];
      const bool is_kept = axis + kept >= rank;
      if (extent == 1 && !is_kept) continue;
      bool merges = !is_kept && !extents.empty();
      for (std::size_t i = 0; merges && i < strides.size(); ++i) {
        merges = strides[i].back() == evaluation.layouts[i].strides[axis] * extent;
      }
      if (!merges) extents.push_back(1);
      extents.back() *= extent;
      for (std::size_t i = 0; i < strides.size(); ++i) {
        if (!merges) strides[i].push_back(0);
        strides[i].back() = extent == 1 ? 1 : evaluation.layouts[i].strides[axis];
      }
    }
    while (extents.size() < 2) {
      extents.insert(extents.begin(), 1);
      for (std::vector<Index>& of_array : strides) of_array.insert(of_array.begin(), 1);
    }
  }

  Index rows() const { return extents.end()[-2]; }
  Index columns() const { return extents.back(); }
  Index items() const {
    Index count = 1;
    for (std::size_t axis = 0; axis + 2 < extents.size(); ++axis) count *= extents[axis];
    return count;
  }

  Index offset_of(std::size_t array, Index item) const {
    Index offset = 0;
    for (std::size_t axis = extents.size() - 2; item && axis-- > 0; item /= extents[axis]) {
      offset += item % extents[axis] * strides[array][axis];
    }
    return offset;
  }

  std::vector<Index> extents;
  std::vector<std::vector<Index>> strides;
};

std::size_t axes_to_keep(const Evaluation& evaluation) {
  if (evaluation.is_epilogue) return 2;
  return has_reduction(evaluation.formula) ? 1 : 0;
}

std::vector<Schedule::Array> arrays_of(const Evaluation& evaluation, const Axes& axes) {
  std::vector<Schedule::Array> arrays;
  for (std::size_t i = 0; i < axes.strides.size(); ++i) {
    const Index stride = axes.strides[i].back();
    arrays.push_back({evaluation.layouts[i].element, stride != 0, stride == 1});
  }
  return arrays;
}

class TiledEvaluator final : public Evaluator {
 public:
  explicit TiledEvaluator(const Evaluation& evaluation)
      : axes_(evaluation, axes_to_keep(evaluation)),
        arrays_(arrays_of(evaluation, axes_)),
        schedule_(
            evaluation.formula, arrays_,
            std::clamp<Index>(axes_.columns(), 1,
                              evaluation.is_epilogue ? kUsualEpilogue : axes_.columns() + 1)) {}

  void run(void* const* data) const override {
    const Index rows = axes_.rows(), columns = axes_.columns(), items = axes_.items();
    if (!rows || !columns || !items) return;
    // Long rows are shared among threads, unless they are reduced.
    const Index width = schedule_.reductions ? columns : std::min(columns, kGrain);
    const Index height = round_up(ceil_div(kGrain, width), schedule_.tile_rows);
    const Index across = ceil_div(columns, width), down = ceil_div(rows, height);
    const Index grain = ceil_div(kGrain, std::min(height, rows) * width);
    parallel_ranges(items * down * across, grain, [&](Index begin, Index end) {
      Workspace workspace(*this);
      for (Index part = begin; part < end; ++part) {
        const Index column = part % across * width, row = part / across % down * height;
        workspace.run(data,
                      {part / across / down, row, std::min(height, rows - row), column,
                       std::min(width, columns - column)},
                      nullptr);
      }
    });
  }

  void run(void* const* data, const Rectangle& part, Matrix first_input) const override {
    Workspace(*this).run(data, part, &first_input);
  }

 private:
  static constexpr Index kUsualEpilogue = 128;  // The columns of one of the product's blocks.

  class Workspace {
   public:
    explicit Workspace(const TiledEvaluator& owner)
        : owner_(owner),
          schedule_(owner.schedule_),
          scratch_(schedule_.scratch_floats),
          places_(schedule_.homes.size()),
          corners_(owner.arrays_.size()),
          arrays_(owner.arrays_.size()),
          sums_(schedule_.reductions) {
      for (std::size_t i = 0; i < schedule_.homes.size(); ++i) {
        const Schedule::Home& home = schedule_.homes[i];
        places_.data()[i] = {scratch_.data() + home.offset, home.pitch, home.has_whole, true};
      }
      for (const Schedule::Constant& constant : schedule_.constants) {
        std::fill_n(places_.data()[constant.place].data, schedule_.tile_rows, constant.value);
      }
    }

    void run(void* const* data, const Rectangle& part, const Matrix* first_input) {
      for (std::size_t i = 0; i < owner_.arrays_.size(); ++i) {
        const std::vector<Index>& strides = owner_.axes_.strides[i];
        const Index row_stride = strides.end()[-2], column_stride = strides.back();
        const Index offset = owner_.axes_.offset_of(i, part.item) + part.row * row_stride +
                             part.column * column_stride;
        corners_.data()[i] = {advanced(data[i], i, offset), row_stride, column_stride};
      }
      if (first_input) {
        corners_.data()[0] = {const_cast<float*>(first_input->data), first_input->row_stride, 1};
      }
      for (Index row = 0; row < part.rows; row += schedule_.tile_rows) {
        run_tile(row, std::min(schedule_.tile_rows, part.rows - row), part.columns);
      }
    }

   private:
    void* advanced(void* address, std::size_t array, Index elements) const {
      return static_cast<char*>(address) + elements * bytes_of(owner_.arrays_[array].element);
    }

    void run_tile(Index row, Index rows, Index length) {
      Strided* const arrays = arrays_.data();
      Place* const places = places_.data();
      for (std::size_t i = 0; i < owner_.arrays_.size(); ++i) {
        arrays[i] = corners_.data()[i];
        arrays[i].data = advanced(arrays[i].data, i, row * arrays[i].row_stride);
        // A per-row pass sees the tile's rows as the columns of one.
        if (!owner_.arrays_[i].varies_along_rows) arrays[i].column_stride = arrays[i].row_stride;
      }
      for (std::size_t i = 0; i < schedule_.homes.size(); ++i) {
        if (const int array = schedule_.homes[i].array; array >= 0) {
          places[i] = {static_cast<float*>(arrays[array].data), arrays[array].row_stride, 1, false};
        }
      }
      for (const Schedule::Phase& phase : schedule_.phases) {
        const Piece lanes{1, 0, rows, rows, places, arrays, sums_.data()};
        for (const Pass& pass : phase.per_row) pass.run(pass, lanes);
        if (phase.full.empty()) continue;
        for (Index column = 0; column < length; column += schedule_.piece_columns) {
          const Index columns = std::min(schedule_.piece_columns, length - column);
          const Piece piece{rows, column, columns, length, places, arrays, sums_.data()};
          for (const Pass& pass : phase.full) pass.run(pass, piece);
        }
      }
    }

    const TiledEvaluator& owner_;
    const Schedule& schedule_;
    Temporary<float, kStackFloats> scratch_;
    Temporary<Place, kStackEntries> places_;
    Temporary<Strided, kStackEntries> corners_, arrays_;
    Temporary<Sums, 4> sums_;
  };

  Axes axes_;
  std::vector<Schedule::Array> arrays_;
  Schedule schedule_;
};

}  // namespace

std::unique_ptr<Evaluator> prepare(const Evaluation& evaluation) {
  return std::make_unique<TiledEvaluator>(evaluation);
}

}  // namespace fakelowp::FAKELOWP_ISA
