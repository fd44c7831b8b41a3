#include "kernels/formulas/schedule.hpp"

#include <stdexcept>

namespace fakelowp::FAKELOWP_ISA {
namespace {

constexpr Index kPieceFloats = 1024;
constexpr Index kMostTileRows = 64;
constexpr int kNone = -1;

// One pass, and the value that it makes. Values are numbered as `Schedule::homes`.
struct Node {
  Pass pass;
  int arity = 0;
  bool is_full = false;     // Whether it runs piece by piece.
  bool gives_full = false;  // A reduction runs so, but gives a value for each row.
  bool is_store = false;
  bool reads_whole_rows = false;
  int phase = 0;
  int ready = 0;  // The first phase that can read it.
  int direct_array = kNone;
};

class Builder {
 public:
  Builder(const Formula& formula, const std::vector<Schedule::Array>& arrays, Index length,
          Schedule& schedule)
      : formula_(formula), arrays_(arrays), length_(length), schedule_(schedule) {
    std::vector<int> readers(formula.instructions.size());
    for (const Instruction& instruction : formula.instructions) {
      for (const int operand : instruction.operands) ++readers[operand];
    }
    for (const int output : formula.outputs) ++readers[output];
    for (const Instruction& instruction : formula.instructions) {
      const bool joins = instruction.opcode == Opcode::convert &&
                         readers[instruction.operands[0]] == 1 && join_rounding(instruction);
      values_.push_back(joins ? values_[instruction.operands[0]] : add(instruction));
    }
    const std::size_t first_output = arrays.size() - formula.outputs.size();
    for (std::size_t i = 0; i < formula.outputs.size(); ++i) {
      add_output(values_[formula.outputs[i]], static_cast<int>(first_output + i));
    }
    delay_full_values();
  }

  std::vector<Node> nodes;

 private:
  // A rounding becomes a part of the arithmetic pass before it.
  bool join_rounding(const Instruction& convert) {
    const Instruction& source = formula_.instructions[convert.operands[0]];
    const Narrower narrow(convert.to);
    if (source.opcode != Opcode::binary || !can_round(static_cast<Binary>(source.function)) ||
        !can_round_by(convert.to)) {
      return false;
    }
    nodes[values_[convert.operands[0]]].pass.narrow = narrow;
    return true;
  }

  int append(Node node, const std::vector<int>& operands) {
    node.pass.result = static_cast<int>(nodes.size());
    for (const int operand : operands) {
      node.pass.operands[node.arity++] = operand;
      node.phase = std::max(node.phase, nodes[operand].ready + node.reads_whole_rows);
    }
    node.ready = node.phase + (node.is_full && !node.gives_full && !node.is_store);
    nodes.push_back(node);
    return node.pass.result;
  }

  int as_full(int value) {
    if (nodes[value].gives_full) return value;
    Node node{.pass = {.run = spread_pass()}, .is_full = true, .gives_full = true};
    return append(node, {value});
  }

  int add(const Instruction& instruction) {
    std::vector<int> operands;
    Node node;
    for (const int operand : instruction.operands) {
      operands.push_back(values_[operand]);
      node.is_full |= nodes[operands.back()].gives_full;
    }
    const auto per_row = [&] {
      if (!node.is_full) return PerRow::neither;
      if (!nodes[operands[0]].gives_full) return PerRow::first;
      return nodes[operands[1]].gives_full ? PerRow::neither : PerRow::second;
    };
    Pass& pass = node.pass;
    const int function = instruction.function;
    switch (instruction.opcode) {
      case Opcode::load:
        node.is_full = arrays_[function].varies_along_rows;
        pass.array = function;
        if (is_direct(function)) {
          node.direct_array = function;
        } else {
          pass.run = load_pass(arrays_[function].element);
        }
        break;
      case Opcode::constant:
        schedule_.constants.push_back({static_cast<int>(nodes.size()), instruction.constant});
        break;
      case Opcode::unary:
        pass.run = unary_pass(static_cast<Unary>(function));
        break;
      case Opcode::binary:
        pass.run = binary_pass(static_cast<Binary>(function), per_row());
        break;
      case Opcode::compare:
        pass.run = compare_pass(static_cast<Comparison>(function), per_row());
        break;
      case Opcode::fma:
      case Opcode::select:
        pass.run = instruction.opcode == Opcode::fma ? fma_pass(instruction.to) : select_pass();
        if (instruction.opcode == Opcode::fma) pass.narrow = Narrower(instruction.to);
        for (int& operand : operands) operand = node.is_full ? as_full(operand) : operand;
        break;
      case Opcode::convert:
        pass.run = convert_pass();
        pass.narrow = Narrower(instruction.to);
        break;
      case Opcode::look_up:
        pass.run = look_up_pass(static_cast<Element>(function));
        pass.table = instruction.table;
        pass.table_size = instruction.table_size;
        break;
      case Opcode::mufu:
        pass.run = mufu_pass(static_cast<Mufu>(function));
        pass.mufu_rows = instruction.mufu_rows;
        break;
      case Opcode::reduce:
        if (instruction.order) {
          pass.run = ordered_pass(static_cast<Reduction>(function));
          pass.sum_steps = std::make_shared<SumSteps>(*instruction.order, length_, false);
          ++schedule_.reductions;
          for (int& operand : operands) operand = as_full(operand);
          node.is_full = false;
          node.reads_whole_rows = true;
          break;
        }
        pass.run = reduce_pass(static_cast<Reduction>(function));
        pass.sum_block = instruction.sum_block;
        pass.array = schedule_.reductions++;
        node.is_full = true;
        return append(node, {as_full(operands[0])});
    }
    node.gives_full = node.is_full;
    return append(node, operands);
  }

  bool is_direct(int array) const {
    return arrays_[array].element == Element::float32 && arrays_[array].is_contiguous;
  }

  void add_output(int value, int array) {
    const bool is_full = arrays_[array].varies_along_rows;
    if (!is_full && nodes[value].gives_full) {
      throw std::invalid_argument("an output has one element for a row that varies");
    }
    if (is_full) value = as_full(value);
    if (is_full && is_direct(array) && nodes[value].direct_array == kNone) {
      nodes[value].direct_array = array;
      return;
    }
    const Pass store{.run = store_pass(arrays_[array].element), .array = array};
    append({.pass = store, .is_full = is_full, .is_store = true}, {value});
  }

  // What is not needed before a reduction is computed after it, and so need not be kept.
  void delay_full_values() {
    std::vector<int> first_use(nodes.size(), kNone);
    for (std::size_t i = nodes.size(); i-- > 0;) {
      Node& node = nodes[i];
      const bool reads_full = std::any_of(node.pass.operands, node.pass.operands + node.arity,
                                          [&](int x) { return nodes[x].gives_full; });
      const bool is_light = !reads_full || (node.arity == 1 && !nodes[node.pass.operands[0]].arity);
      if (node.gives_full && is_light && first_use[i] != kNone) node.phase = first_use[i];
      for (int n = 0; n < node.arity; ++n) {
        int& use = first_use[node.pass.operands[n]];
        const int needed = node.phase - node.reads_whole_rows;
        use = use == kNone ? needed : std::min(use, needed);
      }
    }
  }

  const Formula& formula_;
  const std::vector<Schedule::Array>& arrays_;
  const Index length_;
  Schedule& schedule_;
  std::vector<int> values_;  // The node of each instruction.
};

}  // namespace

bool has_reduction(const Formula& formula) {
  return std::any_of(formula.instructions.begin(), formula.instructions.end(),
                     [](const Instruction& x) { return x.opcode == Opcode::reduce; });
}

Schedule::Schedule(const Formula& formula, const std::vector<Array>& arrays, Index length) {
  const Index padded = round_up(length, kLanes);
  piece_columns = std::min(padded, has_reduction(formula) ? kPieceFloats / kLanes : kPieceFloats);
  tile_rows =
      has_reduction(formula) ? kLanes : std::min(kPieceFloats / piece_columns, kMostTileRows);
  const std::vector<Node> nodes = Builder(formula, arrays, length, *this).nodes;

  std::vector<int> last_reader(nodes.size(), kNone);
  std::vector<bool> outlives_phase(nodes.size());
  for (const Node& node : nodes) {
    for (int n = 0; n < node.arity; ++n) {
      const int operand = node.pass.operands[n];
      last_reader[operand] = node.pass.result;
      if (node.phase != nodes[operand].phase) outlives_phase[operand] = true;
    }
    phases.resize(std::max<std::size_t>(phases.size(), node.phase + 1));
    if (node.pass.run)
      (node.is_full ? phases[node.phase].full : phases[node.phase].per_row).push_back(node.pass);
  }

  const auto reserve = [&](Index floats) {
    return std::exchange(scratch_floats, scratch_floats + round_up(floats, kLanes));
  };
  homes.resize(nodes.size());
  std::vector<Index> pieces;  // Their offsets. Every phase may use them all.
  for (std::size_t phase = 0; phase < phases.size(); ++phase) {
    std::vector<Index> unused = pieces;
    for (const Node& node : nodes) {
      if (node.phase != static_cast<int>(phase)) continue;
      // A pass reads an element before it writes it, so its result may replace an operand.
      for (int n = 0; n < node.arity; ++n) {
        const int operand = node.pass.operands[n];
        const Home& home = homes[operand];
        const bool is_piece = nodes[operand].gives_full && !home.has_whole;
        if (is_piece && last_reader[operand] == node.pass.result &&
            std::find(unused.begin(), unused.end(), home.offset) == unused.end()) {
          unused.push_back(home.offset);
        }
      }
      Home& home = homes[node.pass.result];
      if (node.direct_array != kNone) {
        home = {.array = node.direct_array, .has_whole = true};
      } else if (!node.gives_full) {
        home = {.offset = node.is_store ? 0 : reserve(tile_rows)};
      } else if (outlives_phase[node.pass.result]) {
        // One more vector keeps the rows from sharing the sets of L1.
        home = {.offset = reserve(tile_rows * (padded + kLanes)),
                .pitch = padded + kLanes,
                .has_whole = true};
      } else {
        if (unused.empty())
          unused.push_back(pieces.emplace_back(reserve(tile_rows * piece_columns)));
        home = {.offset = unused.back(), .pitch = piece_columns};
        unused.pop_back();
      }
    }
  }
}

}  // namespace fakelowp::FAKELOWP_ISA
