// Bindings of the dot-product units and the matrix product.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/variant.h>

#include "core/kernels.hpp"
#include "python/arrays.hpp"

namespace fakelowp {
namespace {

using namespace nb::literals;
using Scales = const std::optional<Contiguous<float>>&;

Packed pack(In b, To read) {
  require(b.ndim() == 2, "only a matrix can be packed");
  const Matrix matrix = last_matrix(b);
  return released([&] { return active_kernels().pack(matrix, b.shape(0), b.shape(1), read); });
}

// `b` is ignored if `packed` is given.
void dot(In a, In b, const Packed* packed, Out out, bool accumulate, const Unit& unit, To read_a,
         To read_b, To write, Scales scale_a, Scales scale_b, const SumSteps* sum_steps) {
  const Index rows = extent_from_end(a, 2), depth = extent_from_end(a, 1);
  const Index columns = packed ? packed->columns : extent_from_end(b, 1);
  require(depth == (packed ? packed->depth : extent_from_end(b, 2)) &&
              rows == extent_from_end(out, 2) && columns == extent_from_end(out, 1),
          "the shapes do not form a matrix product");
  DotCall call{last_matrix(a),
               last_matrix(b),
               packed,
               out.data(),
               walk_over(out, a, b, 2),
               rows,
               depth,
               columns,
               accumulate,
               unit,
               read_a,
               read_b,
               write,
               nullptr,
               nullptr,
               0,
               sum_steps};
  require(!sum_steps || sum_steps->length == depth, "the steps are for another k");
  const MatrixUnit* const blocks = std::get_if<MatrixUnit>(&unit);
  require(!blocks || (blocks->block > 0 && blocks->block <= kLongestBlock),
          "the block is too long");
  if (blocks && blocks->scale_block) {
    require(!sum_steps, "a scaled unit takes k in one walk");
    call.runs = ceil_div(depth, blocks->scale_block);
    const std::size_t per_line = call.batch.size() * call.runs;
    call.shares_scale_b = scale_b && scale_b->ndim() == 2;
    require(scale_a && scale_b && scale_a->size() == per_line * rows &&
                scale_b->size() == (call.shares_scale_b ? call.runs : per_line) * columns,
            "the scales do not fit the operands");
    call.scale_a = scale_a->data();
    call.scale_b = scale_b->data();
  }
  released([&] { (packed ? *packed->kernels : active_kernels()).dot(call); });
}

using InBytes = const Strided<std::uint8_t>&;

Bytes last_bytes(InBytes array, bool is_signed) {
  require(array.ndim() >= 2, "a matrix needs two axes");
  return {array.data(), array.stride(array.ndim() - 2), array.stride(array.ndim() - 1), is_signed};
}

void integer_dot(InBytes a, bool a_is_signed, InBytes b, bool b_is_signed,
                 const Output<std::int64_t>& out) {
  const Index rows = extent_from_end(a, 2), depth = extent_from_end(a, 1);
  const Index columns = extent_from_end(b, 1);
  require(depth == extent_from_end(b, 2) && rows == extent_from_end(out, 2) &&
              columns == extent_from_end(out, 1),
          "the shapes do not form a matrix product");
  const IntegerDotCall call{last_bytes(a, a_is_signed),
                            last_bytes(b, b_is_signed),
                            out.data(),
                            walk_over(out, a, b, 2),
                            rows,
                            depth,
                            columns};
  released([&] { active_kernels().integer_dot(call); });
}

}  // namespace

void bind_dot(nb::module_& m) {
  bind_enum<Family>(m, "Family",
                    {"aligned", "widened", "lanes", "exact", "pairwise", "odd_pairs", "fused_pairs",
                     "saturating_pairs", "phased", "integer"});
  nb::class_<Chain>(m, "Chain")
      .def(nb::init<bool, Narrowing, Narrowing, bool, bool, float>(), "fused"_a, "product"_a,
           "accumulator"_a, "flush_products"_a, "flush_sums"_a, "smallest_normal_operand"_a);
  nb::class_<MatrixUnit>(m, "MatrixUnit")
      .def(nb::init<Family, int, int, int, float, float, Narrowing, bool, int, int, int, int, int,
                    int, int, bool>(),
           "family"_a, "block"_a, "min_exponent_a"_a, "min_exponent_b"_a, "flush_a_below"_a,
           "flush_b_below"_a, "result"_a, "toward_zero"_a = false, "alignment_bits"_a = 0,
           "exponent_floor"_a = 0, "lanes"_a = 1, "group"_a = 1, "scale_block"_a = 0,
           "min_exponent_scale"_a = 0, "phases"_a = 0, "wormhole"_a = false);
  nb::class_<Packed>(m, "Packed");
  m.def("pack", pack, array("b"), "read"_a);
  m.def("integer_dot", integer_dot, array("a"), "a_is_signed"_a, array("b"), "b_is_signed"_a,
        array("out"));
  m.def("dot", dot, array("a"), array("b"), "packed"_a.none(), array("out"), "accumulate"_a,
        "unit"_a, "read_a"_a, "read_b"_a, "write"_a, array("scale_a").none(),
        array("scale_b").none(), "sum_steps"_a.none());
}

}  // namespace fakelowp
