// Bindings of formulas and plans.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "core/plan.hpp"
#include "python/arrays.hpp"

namespace fakelowp {
namespace {

using namespace nb::literals;

constexpr Index kLongestTable = 1 << 24;  // float32 holds every index.

// A formula under construction, with the tables that it looks values up in.
struct OwningFormula : Formula {
  std::vector<Contiguous<float>> tables;
  std::vector<std::vector<MufuRow>> mufu_tables;

  void append(Instruction instruction, std::size_t arity, int functions) {
    require(instruction.operands.size() == arity, "an instruction has the wrong operands");
    for (const int operand : instruction.operands) require_earlier(operand);
    require(0 <= instruction.function && instruction.function < functions, "no such function");
    instructions.push_back(std::move(instruction));
  }

  void require_earlier(int value) const {
    require(static_cast<std::size_t>(value) < instructions.size(), "an operand is not defined");
  }
};

template <class Function>
auto adder(Opcode opcode, std::size_t arity) {
  return [=](OwningFormula& formula, Function function, std::vector<int> operands) {
    const int number = static_cast<int>(function);
    formula.append({opcode, number, std::move(operands)}, arity, number + 1);
  };
}

void add_mufu(OwningFormula& formula, Mufu op, const Contiguous<Index>& table, std::vector<int> x) {
  const bool is_long = op == Mufu::rcp || op == Mufu::rsq || op == Mufu::sqrt;
  require(table.size() == (is_long ? 128 : 64) * 3, "the table does not fit");
  std::vector<MufuRow>& rows = formula.mufu_tables.emplace_back();
  for (const Index* c = table.data(); c < table.data() + table.size(); c += 3) {
    rows.push_back({static_cast<std::int32_t>(c[0]),
                    static_cast<std::int32_t>(c[1] | c[2] << MufuRow::kLinearBits)});
  }
  Instruction instruction{Opcode::mufu, static_cast<int>(op), std::move(x)};
  instruction.mufu_rows = rows.data();
  formula.append(instruction, 1, instruction.function + 1);
}

void bind_formula(nb::module_& m) {
  bind_enum<Element>(m, "Element", {"float32", "half", "bfloat", "boolean"});
  bind_enum<Comparison>(m, "Comparison", {"equal", "less", "less_equal"});
  bind_enum<Mufu>(m, "Mufu", {"ex2", "rcp", "rsq", "sqrt", "lg2", "sin", "cos"});
  using F = OwningFormula&;
  using Operands = std::vector<int>;
  nb::class_<OwningFormula>(m, "Formula")
      .def(nb::init<>())
      .def(
          "load", [](F f, int input) { f.append({Opcode::load, input, {}}, 0, input + 1); },
          "input"_a)
      .def(
          "constant",
          [](F f, std::uint32_t bits) {
            f.append({Opcode::constant, 0, {}, std::bit_cast<float>(bits)}, 0, 1);
          },
          "bits"_a)
      .def("unary", adder<Unary>(Opcode::unary, 1), "op"_a, "operands"_a)
      .def("binary", adder<Binary>(Opcode::binary, 2), "op"_a, "operands"_a)
      .def("compare", adder<Comparison>(Opcode::compare, 2), "op"_a, "operands"_a)
      .def(
          "fma", [](F f, To to, Operands x) { f.append({Opcode::fma, 0, x, 0, to}, 3, 1); }, "to"_a,
          "operands"_a)
      .def(
          "select", [](F f, Operands x) { f.append({Opcode::select, 0, x}, 3, 1); }, "operands"_a)
      .def(
          "convert", [](F f, To to, Operands x) { f.append({Opcode::convert, 0, x, 0, to}, 1, 1); },
          "to"_a, "operands"_a)
      .def(
          "reduce",
          [](F f, Reduction op, Index sum_block, Operands x) {
            require(sum_block == 0 || sum_block > 1, "a block has at least two terms");
            require(op <= Reduction::min, "this reduction needs an order");
            const int number = static_cast<int>(op);
            f.append({Opcode::reduce, number, x, 0, {}, sum_block}, 1, number + 1);
          },
          "op"_a, "sum_block"_a, "operands"_a)
      .def(
          "sum_in_order",
          [](F f, Reduction op, std::shared_ptr<Order> order, Operands x) {
            require(op == Reduction::sum || op > Reduction::min, "only sums have an order");
            const int number = static_cast<int>(op);
            f.append({.opcode = Opcode::reduce, .function = number, .operands = x, .order = order},
                     op == Reduction::dot ? 2 : 1, number + 1);
          },
          "op"_a, "order"_a, "operands"_a)
      .def(
          "look_up",
          [](F f, Element key, const Contiguous<float>& table, Operands x) {
            const Index size = table.size();
            const bool fits = key == Element::float32 ? size > 0 && size <= kLongestTable
                                                      : size == kHalfValues && bytes_of(key) == 2;
            require(fits, "the table does not fit");
            const int number = static_cast<int>(key);
            f.append({.opcode = Opcode::look_up,
                      .function = number,
                      .operands = x,
                      .table = table.data(),
                      .table_size = size},
                     1, number + 1);
            f.tables.push_back(table);
          },
          "key"_a, array("table"), "operands"_a)
      .def("mufu", add_mufu, "op"_a, array("table"), "operands"_a)
      .def(
          "output", [](F f, int value) { f.require_earlier(value), f.outputs.push_back(value); },
          "value"_a);
}

// The memory of any object that has strides. NumPy lends it for ml_dtypes' arrays too, as long as
// nobody asks for their format.
class Lent {
 public:
  Lent(nb::handle object, const Plan::Reach& reach) {
    const int flags = PyBUF_STRIDES | (reach.is_written ? PyBUF_WRITABLE : 0);
    if (PyObject_GetBuffer(object.ptr(), &buffer_, flags)) throw nb::python_error();
  }
  Lent(Lent&& other) noexcept : buffer_(other.buffer_) { other.buffer_.obj = nullptr; }
  ~Lent() { PyBuffer_Release(&buffer_); }

  char* data() const { return static_cast<char*>(buffer_.buf); }

  bool covers(const Plan::Reach& reach) const {
    Index begin = 0, end = buffer_.len ? buffer_.itemsize : 0;
    for (int axis = 0; buffer_.len && axis < buffer_.ndim; ++axis) {
      const Index span = (buffer_.shape[axis] - 1) * buffer_.strides[axis];
      (span < 0 ? begin : end) += span;
    }
    return begin <= reach.begin && reach.end <= end;
  }

 private:
  Py_buffer buffer_;
};

void run(const Plan& plan, const nb::list& arrays) {
  const std::vector<Plan::Reach>& reaches = plan.reaches();
  require(arrays.size() >= reaches.size(), "a slot has no array");
  std::vector<Lent> lent;
  std::vector<char*> slots;
  lent.reserve(reaches.size());
  for (std::size_t i = 0; i < reaches.size(); ++i) {
    require(lent.emplace_back(arrays[i], reaches[i]).covers(reaches[i]), "an array is too small");
    slots.push_back(lent.back().data());
  }
  released([&] { plan.run(slots.data()); });
}

using Offsets = const std::optional<Contiguous<Index>>&;

std::optional<std::vector<Index>> copy_of(Offsets offsets) {
  if (!offsets) return std::nullopt;
  return std::vector<Index>(offsets->data(), offsets->data() + offsets->size());
}

}  // namespace

void bind_plans(nb::module_& m) {
  bind_formula(m);
  using Shape = std::vector<Index>;
  using Views = std::vector<View>;
  nb::class_<View>(m, "View").def(
      nb::init<int, Index, Index, std::optional<Element>, Shape, Shape>(), "slot"_a, "offset"_a,
      "item_bytes"_a, "element"_a.none(), "shape"_a, "strides"_a);
  nb::class_<Application>(m, "Application")
      .def(
          "__init__",
          [](Application* self, std::shared_ptr<OwningFormula> formula, Views inputs,
             Views outputs) { new (self) Application{formula, inputs, outputs}; },
          "formula"_a, "inputs"_a, "outputs"_a);
  nb::class_<Quantizer>(m, "Quantizer")
      .def(nb::init<bool, Narrowing, std::optional<Narrowing>, Rounding, float, float>(),
           "divides"_a, "scaled"_a, "element"_a.none(), "mode"_a, "lowest"_a, "largest"_a);
  nb::class_<Plan>(m, "Plan")
      .def(nb::init<>())
      .def("evaluate", nb::overload_cast<const Application&>(&Plan::add), "application"_a)
      .def(
          "dot",
          [](Plan& plan, View a, std::optional<View> b, std::shared_ptr<Packed> packed,
             Offsets rows, Offsets columns, View out, bool accumulate, const Unit& unit, To read_a,
             To read_b, To write, std::optional<Application> epilogue,
             std::shared_ptr<SumSteps> sum_steps, std::optional<View> scale_a,
             std::optional<View> scale_b) {
            plan.add(Product{a, b, packed, copy_of(rows), copy_of(columns), out, accumulate, unit,
                             read_a, read_b, write, epilogue, sum_steps, scale_a, scale_b});
          },
          "a"_a, "b"_a.none(), "packed"_a.none(), array("row_offsets").none(),
          array("column_offsets").none(), "out"_a, "accumulate"_a, "unit"_a, "read_a"_a, "read_b"_a,
          "write"_a, "epilogue"_a.none(), "sum_steps"_a.none(), "scale_a"_a.none(),
          "scale_b"_a.none())
      .def("copy", &Plan::add_copy, "source"_a, "target"_a)
      .def("reduce", &Plan::add_reduction, "op"_a, "x"_a, "out"_a, "read"_a, "write"_a)
      .def("block_extrema", &Plan::add_extrema, "x"_a, "read"_a, "amax"_a.none() = nb::none(),
           "low"_a.none() = nb::none(), "high"_a.none() = nb::none())
      .def("quantize", &Plan::add_quantization, "x"_a, "read"_a, "how"_a, "factor"_a,
           "zero"_a.none(), "scale"_a.none(), "out"_a)
      .def("run", run, "arrays"_a, nb::sig("def run(self, arrays: list[object]) -> None"));
}

}  // namespace fakelowp
