// Bindings of the orders of summation.
#include "core/orders.hpp"

#include <nanobind/stl/optional.h>

#include "python/arrays.hpp"

namespace fakelowp {

void bind_orders(nb::module_& m) {
  using namespace nb::literals;
  using Rounded = std::optional<Narrowing>;
  bind_enum<OrderKind>(m, "OrderKind",
                       {"chain", "halves", "neighbours", "lanes", "blocks", "parts", "cascade"});
  bind_enum<Tail>(m, "Tail", {"dealt", "first_lane", "before", "after"});
  const auto make = [](Order* self, OrderKind kind, To accumulator, Index count, Index size,
                       Index multiple, Tail tail, bool start_joins_first, Rounded partial,
                       const Order* each, const Order* combine, const Order* rest) {
    const bool is_cascade = kind == OrderKind::cascade;
    const bool has_groups = kind >= OrderKind::lanes && !is_cascade;
    require(count >= !is_cascade && size > is_cascade && multiple > 0, "a size is too small");
    require(!has_groups || (each && combine && (rest || tail == Tail::dealt)),
            "an inner order is missing");
    const auto copy = [](const Order* x) { return x ? std::make_shared<Order>(*x) : nullptr; };
    new (self)
        Order{kind,    accumulator, count,         size,      multiple, tail, start_joins_first,
              partial, copy(each),  copy(combine), copy(rest)};
  };
  nb::class_<Order>(m, "Order")
      .def("__init__", make, "kind"_a, "accumulator"_a, "count"_a = 1, "size"_a = 1,
           "multiple"_a = 1, "tail"_a = Tail::dealt, "start_joins_first"_a = false,
           "partial"_a = nb::none(), "each"_a = nb::none(), "combine"_a = nb::none(),
           "rest"_a = nb::none());
  nb::class_<SumSteps>(m, "SumSteps")
      .def(nb::init<const Order&, Index, bool, Rounded>(), "order"_a, "length"_a, "has_start"_a,
           "unit_output"_a);
}

}  // namespace fakelowp
