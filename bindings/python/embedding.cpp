// Bindings of the embedding look-up.
#include <nanobind/stl/optional.h>

#include <algorithm>

#include "core/kernels.hpp"
#include "python/arrays.hpp"

namespace fakelowp {
namespace {

using namespace nb::literals;
using MaybeFloats = const std::optional<Contiguous<float>>&;
using Indices = const Contiguous<Index>&;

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

void bind_embedding(nb::module_& m) {
  bind_enum<Pooling>(
      m, "Pooling",
      {"float32", "table_only", "fp32_sum", "fp16_sum", "fp16_sum_inverse_scale", "fused"});
  m.def("pool_rows", pool_rows, array("table"), "bits"_a, array("indices"), array("offsets"),
        array("weights").none(), array("out"), "pooling"_a, "read"_a, "flush_subnormals"_a);
}

}  // namespace fakelowp
