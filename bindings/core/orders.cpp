#include "core/orders.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <span>
#include <utility>

namespace fakelowp {
namespace {

using Kind = SumStep::Kind;

// The steps that leave one more sum on the stack. As a starting value, it is empty for none.
using Sum = std::vector<SumStep>;

// What an order adds: the terms themselves, by their numbers, or the partial sums of another order.
// Every partial sum is used once, so its steps are moved into their place.
template <class Item>
using Items = std::span<Item>;

class Compiler {
 public:
  Compiler(std::vector<Narrowing>& roundings, std::optional<Narrowing> unit_output)
      : roundings_(roundings), unit_output_(unit_output) {}

  template <class Item>
  Sum sum(const Order& order, Items<Item> items, Sum start) {
    if (items.empty()) return start.empty() ? Sum{{Kind::zero}} : start;
    const Index length = std::ssize(items);
    switch (order.kind) {
      case OrderKind::chain:
        return chain(order, items, std::move(start));
      case OrderKind::halves:
      case OrderKind::neighbours:
        return tree(order, items, std::move(start));
      case OrderKind::lanes:
        return lanes_and_tail(order, items, std::move(start));
      case OrderKind::blocks:
        return blocks(order, items, order.size, std::move(start));
      case OrderKind::parts:
        return blocks(order, items, round_up(ceil_div(length, order.count), order.size),
                      std::move(start));
      case OrderKind::cascade:
        break;
    }
    return cascade(order, items, order.count, std::move(start));
  }

 private:
  int number_of(const Narrowing& to) {
    if (is_float32(to)) return SumStep::kExact;
    for (std::size_t i = 0; i < roundings_.size(); ++i) {
      const Narrowing& known = roundings_[i];
      if (known.mantissa_bits == to.mantissa_bits && known.min_exponent == to.min_exponent &&
          known.largest == to.largest && known.signed_zero == to.signed_zero) {
        return static_cast<int>(i);
      }
    }
    roundings_.push_back(to);
    return static_cast<int>(roundings_.size() - 1);
  }

  Sum converted(Sum sum, const std::optional<Narrowing>& to) {
    if (!to || is_float32(*to)) return sum;
    const int rounding = number_of(*to);
    const bool is_idle = sum.back().kind == Kind::zero || sum.back().rounding == rounding;
    if (!is_idle) sum.push_back({Kind::convert, rounding});
    return sum;
  }

  Sum added(const Order& order, Sum left, const Sum& right) {
    left.insert(left.end(), right.begin(), right.end());
    left.push_back({Kind::add, number_of(order.accumulator)});
    return left;
  }

  Sum chain(const Order& order, Items<Index> terms, Sum start) {
    const int rounding = unit_output_ ? SumStep::kExact : number_of(order.accumulator);
    Sum steps = start.empty() ? start : converted(std::move(start), unit_output_);
    bool follows_lone_terms = false;
    for (std::size_t at = 0, end; at < terms.size(); at = end) {
      for (end = at + 1; end < terms.size() && terms[end] == terms[end - 1] + 1;) ++end;
      const bool is_lone = end == at + 1;
      if (is_lone && follows_lone_terms) {
        SumStep& last = steps.back();
        const Index gap = terms[at] - terms[at - 1];
        if (last.count == 1 || last.stride == gap) {
          last.stride = gap;
          ++last.count;
          continue;
        }
      }
      steps.push_back(
          {Kind::terms, rounding, steps.empty(), terms[at], static_cast<Index>(end - at)});
      follows_lone_terms = is_lone;
    }
    return steps;
  }

  Sum chain(const Order& order, Items<Sum> sums, Sum start) {
    if (start.empty()) {
      start = converted(std::move(sums.front()), order.accumulator);
      sums = sums.subspan(1);
    }
    for (const Sum& sum : sums) start = added(order, std::move(start), sum);
    return start;
  }

  template <class Item>
  Sum tree(const Order& order, Items<Item> items, Sum start) {
    std::vector<Sum> level;
    for (std::size_t i = 0; i < items.size(); ++i) {
      level.push_back(chain(order, items.subspan(i, 1), {}));
    }
    while (level.size() > 1) {
      const bool by_halves = order.kind == OrderKind::halves;
      const std::size_t gap = by_halves ? std::bit_ceil(level.size()) / 2 : 1;
      const std::size_t kept = by_halves ? gap : (level.size() + 1) / 2;
      for (std::size_t i = 0; i < kept; ++i) {
        const std::size_t left = by_halves ? i : 2 * i;
        Sum sum = std::move(level[left]);
        if (left + gap < level.size()) sum = added(order, std::move(sum), level[left + gap]);
        level[i] = std::move(sum);
      }
      level.resize(kept);
    }
    return start.empty() ? std::move(level[0]) : added(order, std::move(start), level[0]);
  }

  template <class Item>
  Sum lanes_and_tail(const Order& order, Items<Item> items, Sum start) {
    const std::size_t left_over = order.tail == Tail::dealt ? 0 : items.size() % order.multiple;
    const Items<Item> body = items.first(items.size() - left_over), tail = items.last(left_over);
    if (order.tail == Tail::before && left_over) start = sum(*order.rest, tail, std::move(start));

    std::vector<std::vector<Item>> dealt(order.count);
    for (std::size_t i = 0; i < body.size(); ++i) {
      dealt[i / order.size % order.count].push_back(std::move(body[i]));
    }
    std::vector<Sum> sums;
    for (std::vector<Item>& lane : dealt) {
      sums.push_back(sum(*order.each, Items<Item>(lane), start_of_group(order, start)));
    }
    if (order.tail == Tail::first_lane) sums[0] = sum(*order.rest, tail, std::move(sums[0]));
    Sum total = combined(order, sums, std::move(start));
    return order.tail == Tail::after ? sum(*order.rest, tail, std::move(total)) : total;
  }

  template <class Item>
  Sum blocks(const Order& order, Items<Item> items, std::size_t size, Sum start) {
    std::vector<Sum> sums;
    for (std::size_t at = 0; at < items.size(); at += size) {
      const Items<Item> block = items.subspan(at, std::min(size, items.size() - at));
      sums.push_back(sum(*order.each, block, start_of_group(order, start)));
    }
    return combined(order, sums, std::move(start));
  }

  static Sum start_of_group(const Order& order, Sum& start) {
    return order.start_joins_first ? std::exchange(start, {}) : Sum{};
  }

  Sum combined(const Order& order, std::vector<Sum>& sums, Sum start) {
    for (Sum& partial : sums) partial = converted(std::move(partial), order.partial);
    return sum(*order.combine, Items<Sum>(sums), std::move(start));
  }

  template <class Item>
  Sum cascade(const Order& order, Items<Item> items, Index levels, Sum start) {
    const std::size_t size = order.size;
    if (items.size() <= size || levels == 1) return chain(order, items, std::move(start));
    std::vector<Sum> sums;
    for (std::size_t at = 0; at < items.size(); at += size) {
      sums.push_back(chain(order, items.subspan(at, std::min(size, items.size() - at)), {}));
    }
    return cascade(order, Items<Sum>(sums), levels - 1, std::move(start));
  }

  std::vector<Narrowing>& roundings_;
  const std::optional<Narrowing> unit_output_;
};

SumSteps::Dealing dealing_of(const Sum& steps) {
  const auto first = std::ranges::find(steps, Kind::terms, &SumStep::kind);
  if (first == steps.end()) return {};
  // In a short sum no lane has a second term, whose stride would tell their number.
  const Index lanes =
      first->count > 1 ? first->stride : std::ranges::count(steps, true, &SumStep::is_fresh);
  SumSteps::Dealing dealing{lanes, first->count, first->rounding};
  Index found = 0;
  for (const SumStep& step : steps) {
    if (step.kind != Kind::terms || step.first >= dealing.lanes) continue;
    const bool is_lane = step.is_fresh && (step.stride == dealing.lanes || step.count == 1);
    found += is_lane && step.rounding == dealing.rounding;
    dealing.rounds = std::min(dealing.rounds, step.count);
  }
  return found == dealing.lanes ? dealing : SumSteps::Dealing{};
}

}  // namespace

SumSteps::SumSteps(const Order& order, Index length, bool has_start,
                   std::optional<Narrowing> unit_output)
    : length(length) {
  std::vector<Index> terms(length);
  std::iota(terms.begin(), terms.end(), Index{0});
  steps = Compiler(roundings, unit_output)
              .sum(order, Items<Index>(terms), has_start ? Sum{{Kind::start}} : Sum{});
  dealing = dealing_of(steps);
  int height = 0;
  for (const SumStep& step : steps) {
    if (step.kind == Kind::zero || step.kind == Kind::start || step.is_fresh) ++height;
    if (step.kind == Kind::add) --height;
    stack_depth = std::max(stack_depth, height);
  }
}

}  // namespace fakelowp
