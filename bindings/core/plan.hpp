// A list of kernel calls whose shapes are fixed, and whose memory is given anew for each run.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "core/kernels.hpp"
#include "core/quantization.hpp"

namespace fakelowp {

// An array within one of a run's slots of memory. The offset counts bytes, and strides elements.
struct View {
  int slot;
  Index offset;
  Index item_bytes;
  std::optional<Element> element;  // None for what only copying can handle.
  std::vector<Index> shape;
  std::vector<Index> strides;
};

// A formula with its arrays. The inputs broadcast to one shape, and each output has that shape, or
// 1 for its last extent.
struct Application {
  std::shared_ptr<const Formula> formula;
  std::vector<View> inputs;
  std::vector<View> outputs;
};

struct Product {
  View a;
  std::optional<View> b;
  std::shared_ptr<const Packed> packed;  // Stands in for `b`.
  // If there are any, `b` is [..., L], and its matrices' elements lie at the sums of these.
  std::optional<std::vector<Index>> row_offsets;
  std::optional<std::vector<Index>> column_offsets;
  View out;  // Contiguous.
  bool accumulate;
  Unit unit;
  Narrowing read_a;
  Narrowing read_b;
  Narrowing write;
  // Its first input is `out`, which then need not be written.
  std::optional<Application> epilogue;
  std::shared_ptr<const SumSteps> sum_steps = nullptr;
  // A scaled unit's, contiguous: [..., rows, runs], and [..., runs, columns] or [runs, columns].
  std::optional<View> scale_a = std::nullopt;
  std::optional<View> scale_b = std::nullopt;
};

class Plan {
 public:
  // The bytes, around its address, that the steps touch in a slot.
  struct Reach {
    Index begin = 0;
    Index end = 0;
    bool is_written = false;
  };

  void add(const Application& application);
  void add(const Product& product);
  void add_copy(const View& from, const View& to);
  void add_reduction(Reduction op, const View& x, const View& out, Narrowing read, Narrowing write);
  // `x` is a BlockedArray.
  void add_extrema(const View& x, Narrowing read, const std::optional<View>& magnitude,
                   const std::optional<View>& low, const std::optional<View>& high);
  void add_quantization(const View& x, Narrowing read, const Quantizer& how, const View& factor,
                        const std::optional<View>& zero, const std::optional<View>& scale,
                        const View& out);

  const std::vector<Reach>& reaches() const { return reaches_; }
  void run(char* const* slots) const;

 private:
  struct Address {
    int slot;
    Index offset;
    char* in(char* const* slots) const { return slots[slot] + offset; }
  };
  struct Bound {
    std::shared_ptr<const Formula> formula;  // It owns the tables that the evaluator reads.
    std::shared_ptr<const Evaluator> evaluator;
    std::vector<Address> addresses;
    std::vector<void*> data(char* const* slots) const;
  };

  Address use(const View& view, bool is_written);
  std::optional<Address> use_floats(const std::optional<View>& view,
                                    const std::vector<Index>& shape, bool is_written);
  static float* floats_at(const std::optional<Address>& address, char* const* slots);
  Bound bind(const Application& application, const std::vector<Index>& shape, bool is_epilogue);

  const Kernels& kernels_ = active_kernels();
  std::vector<std::function<void(char* const*)>> steps_;
  std::vector<Reach> reaches_;
};

}  // namespace fakelowp
