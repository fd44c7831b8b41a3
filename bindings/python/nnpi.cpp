// Bindings of NNPI's kernels and of the embedding look-up.
#include <nanobind/stl/optional.h>

#include <algorithm>

#include "core/kernels.hpp"
#include "python/arrays.hpp"

namespace fakelowp {
namespace {

using namespace nb::literals;
using Floats = const Contiguous<float>&;
using MaybeFloats = const std::optional<Contiguous<float>>&;
using Indices = const Contiguous<Index>&;

void tabulate(TableFunction function, Floats coefficients, Out table) {
  constexpr std::size_t kCounts[] = {256, 2 * kTanhSegments, 384};
  require(coefficients.size() == kCounts[static_cast<int>(function)] && table.size() == kHalfValues,
          "the coefficients or the table have the wrong size");
  released([&] { active_kernels().tabulate(function, coefficients.data(), table.data()); });
}

void look_up(Floats table, Floats x, Out out) {
  require(table.size() == kHalfValues && x.size() == out.size(),
          "the table or out has the wrong size");
  released([&] { active_kernels().look_up(table.data(), x.data(), out.data(), x.size()); });
}

void multiply_add(Floats a, In b, In c, Out out, To read, To write) {
  require(a.size() == out.size(), "a and out differ in size");
  const MapCall call{b.data(), c.data(), out.data(), walk_over(out, b, c), read, write};
  released([&] { active_kernels().multiply_add(a.data(), call); });
}

void layer_norm(Floats x, MaybeFloats gamma, MaybeFloats beta, Out y, Out mean, Out deviation,
                float epsilon, float limit) {
  const Index rows = extent_from_end(x, 2), length = extent_from_end(x, 1);
  require(x.ndim() == 2 && length > 0 && y.size() == x.size() && mean.size() == x.shape(0) &&
              deviation.size() == x.shape(0),
          "the outputs do not fit x");
  require(!gamma || (beta && gamma->size() == x.shape(1) && beta->size() == x.shape(1)),
          "gamma and beta do not fit x");
  const LayerNormCall call{x.data(),
                           gamma ? gamma->data() : nullptr,
                           gamma ? beta->data() : nullptr,
                           y.data(),
                           mean.data(),
                           deviation.data(),
                           rows,
                           length,
                           epsilon,
                           limit};
  released([&] { active_kernels().nnpi_layer_norm(call); });
}

void pool_rows(const Contiguous<std::uint8_t>& table, int bits, Indices indices, Indices offsets,
               MaybeFloats weights, Out out, Pooling pooling, To read, bool flush_subnormals) {
  const Index bags = extent_from_end(out, 2), columns = extent_from_end(out, 1);
  const Index count = indices.size(),
              row_bytes = extent_from_end(table, 1), *const starts = offsets.data();
  require(table.ndim() == 2 && out.ndim() == 2 &&
              row_bytes * 8 == (columns + (bits <= 8 ? 8 : 0)) * bits,
          "the table's rows do not fit the output");
  require(offsets.size() == out.shape(0) + 1 && starts[0] == 0 && starts[bags] == count &&
              std::is_sorted(starts, starts + bags + 1) &&
              (!weights || weights->size() == indices.size()),
          "the offsets or the weights do not fit the indices");
  require(std::all_of(indices.data(), indices.data() + count,
                      [rows = table.shape(0)](std::size_t i) { return i < rows; }),
          "an index is outside the table");
  const EmbeddingCall call{table.data(),   bits,    row_bytes, columns,
                           indices.data(), starts,  bags,      weights ? weights->data() : nullptr,
                           out.data(),     pooling, read,      flush_subnormals};
  require(released([&] { return active_kernels().pool_rows(call); }),
          "no such pooling for this kind of table");
}

}  // namespace

void bind_nnpi(nb::module_& m) {
  bind_enum<TableFunction>(m, "TableFunction", {"sigmoid", "tanh", "swish"});
  bind_enum<Pooling>(
      m, "Pooling",
      {"float32", "table_only", "fp32_sum", "fp16_sum", "fp16_sum_inverse_scale", "nnpi"});
  m.def("tabulate", tabulate, "function"_a, array("coefficients"), array("table"));
  m.def("look_up", look_up, array("table"), array("x"), array("out"));
  m.def("multiply_add", multiply_add, array("a"), array("b"), array("c"), array("out"), "read"_a,
        "write"_a);
  m.def("nnpi_layer_norm", layer_norm, array("x"), array("gamma").none(), array("beta").none(),
        array("y"), array("mean"), array("deviation"), "epsilon"_a, "limit"_a);
  m.def("pool_rows", pool_rows, array("table"), "bits"_a, array("indices"), array("offsets"),
        array("weights").none(), array("out"), "pooling"_a, "read"_a, "flush_subnormals"_a);
}

}  // namespace fakelowp
