// Orders of summation, and the steps that one comes to for a given number of terms.
//
// An order is a small tree of rules, such as "16 lanes, then by halves". The kernels do not know
// those rules. They run steps on a stack of partial sums, with one output in each vector lane.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/arithmetic.hpp"
#include "core/layout.hpp"

namespace fakelowp {

enum class OrderKind { chain, halves, neighbours, lanes, blocks, parts, cascade };

// Where the terms go that fill no whole step of the lanes.
enum class Tail { dealt, first_lane, before, after };

// Each kind reads the fields that it has.
struct Order {
  OrderKind kind;
  Narrowing accumulator;
  Index count;     // Of lanes or parts; of levels in a cascade, where 0 is any number.
  Index size;      // Of a lane's run, a block, or a part's tile.
  Index multiple;  // The lanes take a whole multiple of this many terms, and leave the tail.
  Tail tail;
  bool start_joins_first;  // A starting value begins the first group's sum, not `combine`.
  std::optional<Narrowing> partial;
  std::shared_ptr<const Order> each;
  std::shared_ptr<const Order> combine;
  std::shared_ptr<const Order> rest;
};

struct SumStep {
  enum class Kind {
    zero,     // Pushes +0.
    start,    // Pushes the starting value.
    terms,    // Adds terms to the top, one by one. If `is_fresh`, it pushes +0 first.
    add,      // Replaces the two sums on top by their sum.
    convert,  // Rounds the top.
  };
  static constexpr int kExact = -1;

  Kind kind;
  int rounding = kExact;  // It follows each addition, and indexes `SumSteps::roundings`.
  bool is_fresh = false;
  Index first = 0;
  Index count = 0;
  Index stride = 1;  // If it is not 1, none of these terms has a neighbour in its chain.
};

struct SumSteps {
  // With `unit_output`, a dot-product unit adds the terms, and takes only sums of that format.
  SumSteps(const Order& order, Index length, bool has_start,
           std::optional<Narrowing> unit_output = std::nullopt);

  Index length;
  std::vector<SumStep> steps;
  std::vector<Narrowing> roundings;
  int stack_depth = 0;

  // The first `rounds * lanes` terms, if they are dealt in turn to fresh chains that round alike.
  // Those chains can advance side by side.
  struct Dealing {
    Index lanes = 0;
    Index rounds = 0;
    int rounding = SumStep::kExact;
  } dealing;
};

}  // namespace fakelowp
