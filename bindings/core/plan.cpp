// Shapes are checked here again, so that no mistake in the Python layer can reach memory.
#include "core/plan.hpp"

#include <cstring>
#include <stdexcept>

#include "core/threads.hpp"

namespace fakelowp {
namespace {

using Shape = std::vector<Index>;

constexpr Index kCopyGrain = 1 << 17;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Counts from the last axis, which is 1.
Index extent_from_end(const View& view, std::size_t axis) {
  return axis > view.shape.size() ? 1 : view.shape.end()[-axis];
}

Shape strides_over(const View& view, const Shape& shape, std::size_t skipped = 0) {
  require(view.shape.size() <= shape.size() + skipped, "an operand has too many axes");
  Shape strides(shape.size());
  for (std::size_t axis = 1; axis <= shape.size(); ++axis) {
    const Index extent = extent_from_end(view, axis + skipped);
    require(extent == 1 || extent == shape.end()[-axis], "an operand does not broadcast");
    strides.end()[-axis] = extent == 1 ? 0 : view.strides.end()[-axis - skipped];
  }
  return strides;
}

Shape broadcast_shape(const Application& application) {
  Shape shape;
  for (const auto* views : {&application.inputs, &application.outputs}) {
    for (const View& view : *views) {
      if (shape.size() < view.shape.size()) {
        shape.insert(shape.begin(), view.shape.size() - shape.size(), 1);
      }
      for (std::size_t axis = 1; axis <= view.shape.size(); ++axis) {
        if (view.shape.end()[-axis] != 1) shape.end()[-axis] = view.shape.end()[-axis];
      }
    }
  }
  return shape;
}

bool is_contiguous(const View& view) {
  Index expected = 1;
  for (std::size_t axis = view.shape.size(); axis-- > 0; expected *= view.shape[axis]) {
    if (view.shape[axis] == 0) return true;
    if (view.shape[axis] != 1 && view.strides[axis] != expected) return false;
  }
  return true;
}

Walk walk_over(const Shape& shape, const Shape& a, const Shape& b) {
  require(shape.size() <= Walk::kMaxRank, "there are too many axes");
  Walk walk;
  for (std::size_t axis = 0; axis < shape.size(); ++axis)
    walk.append({shape[axis], a[axis], b[axis]});
  return walk;
}

template <class T>
void copy_all(const char* source, char* target, const Walk& walk) {
  const Walk::Axis step = walk.innermost();
  parallel_ranges(walk.size(), kCopyGrain, [&](Index begin, Index end) {
    walk.for_each_run(begin, end, [&](Index, Walk::Offsets at, Index count) {
      const T* const from = reinterpret_cast<const T*>(source) + at.a;
      T* const to = reinterpret_cast<T*>(target) + at.b;
      if (step.a == 1 && step.b == 1) {
        std::memcpy(to, from, count * sizeof(T));
      } else if (step.a == 0 && step.b == 1) {
        std::fill_n(to, count, *from);
      } else {
        for (Index i = 0; i < count; ++i) to[i * step.b] = from[i * step.a];
      }
    });
  });
}

BlockedArray blocked(const View& x, const Narrowing& read) {
  require(x.shape.size() == 4 && is_contiguous(x) && x.element && x.element != Element::boolean,
          "blocks are contiguous floats with four axes");
  return {nullptr, *x.element, x.shape[0], x.shape[1], x.shape[2], x.shape[3], read};
}

}  // namespace

Plan::Address Plan::use(const View& view, bool is_written) {
  require(view.slot >= 0 && view.shape.size() == view.strides.size(), "a view is malformed");
  require(!view.element || bytes_of(*view.element) == view.item_bytes, "a view is malformed");
  reaches_.resize(std::max<std::size_t>(reaches_.size(), view.slot + 1));
  Index begin = view.offset, end = view.offset + view.item_bytes;
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    if (view.shape[axis] == 0) return {view.slot, 0};
    const Index span = (view.shape[axis] - 1) * view.strides[axis] * view.item_bytes;
    (span < 0 ? begin : end) += span;
  }
  Reach& reach = reaches_[view.slot];
  reach = {std::min(reach.begin, begin), std::max(reach.end, end), reach.is_written || is_written};
  return {view.slot, view.offset};
}

std::optional<Plan::Address> Plan::use_floats(const std::optional<View>& view, const Shape& shape,
                                              bool is_written) {
  if (!view) return std::nullopt;
  require(view->shape == shape && view->element == Element::float32 && is_contiguous(*view),
          "an array is not contiguous float32 of the right shape");
  return use(*view, is_written);
}

float* Plan::floats_at(const std::optional<Address>& address, char* const* slots) {
  return address ? reinterpret_cast<float*>(address->in(slots)) : nullptr;
}

std::vector<void*> Plan::Bound::data(char* const* slots) const {
  std::vector<void*> found(addresses.size());
  for (std::size_t i = 0; i < found.size(); ++i) found[i] = addresses[i].in(slots);
  return found;
}

Plan::Bound Plan::bind(const Application& application, const Shape& shape, bool is_epilogue) {
  const Formula& formula = *application.formula;
  require(formula.outputs.size() == application.outputs.size(), "the outputs do not fit");
  for (const Instruction& instruction : formula.instructions) {
    const bool has_input =
        static_cast<std::size_t>(instruction.function) < application.inputs.size();
    require(instruction.opcode != Opcode::load || has_input, "an input is missing");
    require(instruction.opcode != Opcode::reduce || (!is_epilogue && !shape.empty()),
            "there are no rows to reduce");
  }
  Evaluation evaluation{formula, shape, {}, is_epilogue};
  Bound bound{application.formula, nullptr, {}};
  for (const auto* views : {&application.inputs, &application.outputs}) {
    for (const View& view : *views) {
      require(view.element.has_value(), "a formula takes floats and booleans");
      bound.addresses.push_back(use(view, views == &application.outputs));
      evaluation.layouts.push_back({*view.element, strides_over(view, shape)});
    }
  }
  bound.evaluator = kernels_.prepare(evaluation);
  return bound;
}

void Plan::add(const Application& application) {
  steps_.push_back([bound = bind(application, broadcast_shape(application), false)](auto slots) {
    bound.evaluator->run(bound.data(slots).data());
  });
}

void Plan::add(const Product& product) {
  const View &a = product.a, &out = product.out;
  const View& b = product.b ? *product.b : a;
  const bool is_gathered = product.row_offsets && product.column_offsets;
  require(a.shape.size() >= 2 && out.shape.size() >= 2 && b.shape.size() >= (is_gathered ? 1 : 2) &&
              product.b.has_value() != (product.packed != nullptr),
          "a product needs two matrices");
  require(a.element && b.element && a.element != Element::boolean &&
              b.element != Element::boolean && out.element == Element::float32 &&
              is_contiguous(out),
          "a product takes floats, and gives contiguous float32");
  const MatrixUnit* const blocks = std::get_if<MatrixUnit>(&product.unit);
  require(!blocks || (blocks->block > 0 && blocks->block <= kLongestBlock),
          "the block is too long");

  Shape b_matrix{extent_from_end(b, 2), extent_from_end(b, 1)};
  if (product.packed) b_matrix = {product.packed->depth, product.packed->columns};
  if (is_gathered) {
    const Shape &rows = *product.row_offsets, &columns = *product.column_offsets;
    b_matrix = {static_cast<Index>(rows.size()), static_cast<Index>(columns.size())};
    require(b.element == Element::float32 && (b.shape.back() <= 1 || b.strides.back() == 1),
            "gathering needs contiguous float32");
    if (!rows.empty() && !columns.empty()) {
      const auto [first_row, last_row] = std::ranges::minmax(rows);
      const auto [first_column, last_column] = std::ranges::minmax(columns);
      require(first_row + first_column >= 0 && last_row + last_column < b.shape.back(),
              "an offset is out of range");
    }
  }
  const Index rows = extent_from_end(out, 2), columns = extent_from_end(out, 1);
  require(extent_from_end(a, 2) == rows && b_matrix == Shape{extent_from_end(a, 1), columns},
          "the shapes do not form a matrix product");

  const Shape batch(out.shape.begin(), out.shape.end() - 2);
  DotCall call{};
  call.a = {nullptr, a.strides.end()[-2], a.strides.back()};
  if (!is_gathered) call.b = {nullptr, b.strides.end()[-2], b.strides.back()};
  call.a_element = *a.element;
  call.b_element = product.packed ? Element::float32 : *b.element;
  call.packed = product.packed.get();
  call.batch =
      walk_over(batch, strides_over(a, batch, 2), strides_over(b, batch, is_gathered ? 1 : 2));
  call.rows = rows;
  call.depth = b_matrix[0];
  call.columns = columns;
  call.accumulate = product.accumulate;
  call.unit = product.unit;
  call.read_a = product.read_a;
  call.read_b = product.read_b;
  call.write = product.write;
  call.sum_steps = product.sum_steps.get();
  require(!call.sum_steps || call.sum_steps->length == call.depth, "the steps are for another k");

  std::optional<Address> scale_a, scale_b;
  if (blocks && blocks->scale_block) {
    require(!call.sum_steps, "a scaled unit takes k in one walk");
    call.runs = ceil_div(call.depth, blocks->scale_block);
    call.shares_scale_b = product.scale_b && product.scale_b->shape.size() == 2;
    require(product.scale_a && product.scale_b, "a scaled unit needs scales");
    Shape left = out.shape, right = call.shares_scale_b ? b_matrix : out.shape;
    left.back() = right.end()[-2] = call.runs;
    scale_a = use_floats(product.scale_a, left, false);
    scale_b = use_floats(product.scale_b, right, false);
  }

  Bound epilogue;
  if (product.epilogue) {
    const std::vector<View>& inputs = product.epilogue->inputs;
    require(!inputs.empty() && inputs[0].element == out.element && inputs[0].shape == out.shape &&
                is_contiguous(inputs[0]),
            "an epilogue's first input is the product");
    epilogue = bind(*product.epilogue, out.shape, true);
  }
  // Packed weights are laid out for the instruction set that packed them.
  const Kernels& kernels = product.packed ? *product.packed->kernels : kernels_;
  steps_.push_back([call, epilogue, scale_a, scale_b, &kernels, packed = product.packed,
                    a = use(a, false), b = use(b, false), out = use(out, true),
                    row_offsets = product.row_offsets, column_offsets = product.column_offsets,
                    sum_steps = product.sum_steps](auto slots) {
    DotCall now = call;
    now.a.data = reinterpret_cast<const float*>(a.in(slots));
    now.b.data = reinterpret_cast<const float*>(b.in(slots));
    now.out = reinterpret_cast<float*>(out.in(slots));
    now.scale_a = floats_at(scale_a, slots);
    now.scale_b = floats_at(scale_b, slots);
    if (row_offsets && column_offsets) {
      now.is_gathered = true;
      now.b_row_offsets = row_offsets->data();
      now.b_column_offsets = column_offsets->data();
    }
    const std::vector<void*> data = epilogue.data(slots);
    now.epilogue = epilogue.evaluator.get();
    now.epilogue_data = data.data();
    kernels.dot(now);
  });
}

void Plan::add_copy(const View& from, const View& to) {
  require(from.item_bytes == to.item_bytes, "a copy keeps the size of its elements");
  const Walk walk = walk_over(to.shape, strides_over(from, to.shape), strides_over(to, to.shape));
  const Index bytes = to.item_bytes;
  require(bytes == 1 || bytes == 2 || bytes == 4 || bytes == 8, "an element is too large to copy");
  const auto copy = bytes == 1   ? copy_all<std::uint8_t>
                    : bytes == 2 ? copy_all<std::uint16_t>
                    : bytes == 4 ? copy_all<std::uint32_t>
                                 : copy_all<std::uint64_t>;
  steps_.push_back([=, from = use(from, false), to = use(to, true)](auto slots) {
    copy(from.in(slots), to.in(slots), walk);
  });
}

void Plan::add_reduction(Reduction op, const View& x, const View& out, Narrowing read,
                         Narrowing write) {
  require(x.shape.size() == 3 && out.shape == Shape{x.shape[0], x.shape[2]} && is_contiguous(x) &&
              is_contiguous(out) && x.element == Element::float32 && out.element == x.element,
          "out does not fit x");
  const Lines lines{x.shape[0], x.shape[1], x.shape[2]};
  steps_.push_back([=, this, x = use(x, false), out = use(out, true)](auto slots) {
    kernels_.reduce(op, {reinterpret_cast<const float*>(x.in(slots)),
                         reinterpret_cast<float*>(out.in(slots)), lines, read, write});
  });
}

void Plan::add_extrema(const View& x, Narrowing read, const std::optional<View>& magnitude,
                       const std::optional<View>& low, const std::optional<View>& high) {
  const BlockedArray blocks = blocked(x, read);
  const Shape each{blocks.bands, blocks.count};
  steps_.push_back([this, blocks, x = use(x, false), magnitude = use_floats(magnitude, each, true),
                    low = use_floats(low, each, true),
                    high = use_floats(high, each, true)](auto slots) {
    ExtremaCall call{blocks, floats_at(magnitude, slots), floats_at(low, slots),
                     floats_at(high, slots)};
    call.x.data = x.in(slots);
    kernels_.block_extrema(call);
  });
}

void Plan::add_quantization(const View& x, Narrowing read, const Quantizer& how, const View& factor,
                            const std::optional<View>& zero, const std::optional<View>& scale,
                            const View& out) {
  const BlockedArray blocks = blocked(x, read);
  const Shape each{blocks.bands, blocks.count};
  steps_.push_back([this, blocks, how, out = use_floats(out, x.shape, true), x = use(x, false),
                    factor = use_floats(factor, each, false), zero = use_floats(zero, each, false),
                    scale = use_floats(scale, each, false)](auto slots) {
    QuantizeCall call{blocks,
                      how,
                      floats_at(factor, slots),
                      floats_at(zero, slots),
                      floats_at(scale, slots),
                      floats_at(out, slots)};
    call.x.data = x.in(slots);
    kernels_.quantize(call);
  });
}

// As one task, so that Ctrl-C is noticed although each step alone is short.
void Plan::run(char* const* slots) const {
  parallel_for(1, [&](Index) {
    for (const auto& step : steps_) {
      check_interrupt();
      step(slots);
    }
  });
}

}  // namespace fakelowp
