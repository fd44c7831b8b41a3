// Prints a checksum of each kernel's results on fixed inputs. Every compiler and every CPU must
// print the same; it fails by itself if two instruction sets of this CPU disagree.
#include <bit>
#include <cmath>
#include <cstdio>
#include <map>
#include <random>

#include "core/kernels.hpp"
#include "core/quantization.hpp"
#include "core/threads.hpp"

namespace {

using namespace fakelowp;
using Floats = std::vector<float>;
using Digests = std::map<std::string, std::uint64_t>;

constexpr float kMax = 0x1.FFFFFEp127f;
constexpr Narrowing kSingle{23, -126, kMax, INFINITY, true}, kHalf{10, -14, 65504, INFINITY, true},
    kClampedHalf{10, -14, 65504, 65504, true}, kBfloat{7, -126, 0x1.FEp127f, INFINITY, true},
    kTf32{10, -126, 0x1.FFCp127f, INFINITY, true}, kE4m3{3, -6, 448, NAN, true},
    kE5m2fnuz{2, -15, 57344, 57344, false}, kE2m1{1, 0, 6, 6, true},
    kThirteenBits{13, -126, 0x1.FFF8p127f, INFINITY, true};
constexpr Narrowing kFormats[] = {kSingle, kHalf, kClampedHalf, kBfloat, kE4m3, kE5m2fnuz};

struct Exponents {
  int low, high;
};
// Ordinary, around fp16's subnormals, around float32's, and everything with infinities and NaN.
constexpr Exponents kOrdinary{-3, 2}, kRanges[] = {kOrdinary, {-26, -8}, {-127, -120}, {-127, 128}};

class Run {
 public:
  explicit Run(const Kernels& kernels) : k_(kernels) {}

  Digests all() {
    for (const Exponents range : kRanges) {
      rounding(range), elementwise(range), chains(range), matrix_units(range), embeddings(range);
      quantization(range), convolutions(range), narrow_operands(range);
    }
    integers();
    return digests_;
  }

 private:
  // Unlike the standard's distributions, its engines are the same everywhere.
  Floats values(Index count, Exponents range) {
    Floats x(count);
    for (float& value : x) {
      const std::uint32_t exponent = range.low + 127 + random_() % (range.high - range.low + 1);
      const std::uint32_t bits = random_(), kind = random_() % 16;
      const std::uint32_t kept = kind < 4 ? 0x807FF000 : kind == 4 ? 0x80000000 : 0x807FFFFF;
      value = std::bit_cast<float>((bits & kept) | (kind == 5 ? 0 : exponent << 23));
    }
    return x;
  }

  void note(const std::string& name, const Floats& results) {
    std::uint64_t& digest = digests_[name];
    for (const float x : results) {
      digest = (digest ^ (x == x ? std::bit_cast<std::uint32_t>(x) : 1)) * 0x9E3779B97F4A7C15u;
      digest ^= digest >> 32;
    }
  }

  static std::string named(const char* name, int number) {
    return std::string(name).append(" ").append(std::to_string(number));
  }

  static Order in_lanes(Index count, Index run, const Narrowing& accumulator) {
    const auto simple = [&](OrderKind kind) {
      return std::make_shared<Order>(
          Order{kind, accumulator, 1, 1, 1, Tail::dealt, false, {}, {}, {}, {}});
    };
    const auto chain = simple(OrderKind::chain), halves = simple(OrderKind::halves);
    return {OrderKind::lanes, accumulator, count, run, count * run, Tail::after, false, {}, chain,
            halves,           chain};
  }

  void rounding(Exponents range) {
    constexpr Index kSize = 1003;
    const Floats x = values(kSize, range);
    std::vector<double> doubles(x.begin(), x.end());
    for (double& value : doubles) value *= 1 + 0x1p-40;
    Floats out(kSize);
    for (int mode = 0; mode <= static_cast<int>(Rounding::stochastic); ++mode) {
      for (const Narrowing& to : kFormats) {
        Narrowing in_mode = to;
        in_mode.mode = static_cast<Rounding>(mode);
        k_.round({x.data(), false, out.data(), kSize, in_mode, 7});
        note(named("round", mode), out);
        k_.round({doubles.data(), true, out.data(), kSize, in_mode, 7});
        note(named("round doubles", mode), out);
      }
    }
  }

  void elementwise(Exponents range) {
    constexpr Index kRows = 21, kLength = 51, kSize = kRows * kLength;
    const Floats a = values(kSize, range), b = values(kSize, kOrdinary),
                 table = values(kHalfValues, kOrdinary);
    Floats out(kSize);
    std::vector<MufuRow> mufu_rows;  // Of no function, but of the sizes that real ones have.
    for (int i = 0; i < 128; ++i) mufu_rows.push_back({(1 << 25) + 250007 * i, 1000003 * (i + 1)});
    for (const Narrowing& to : kFormats) {
      // Values 2 and 3 are `a` and `b`, rounded. The last of `body` is rounded into `out`.
      const auto evaluate = [&](const std::vector<Instruction>& body) {
        Formula formula{{{Opcode::load, 0, {}},
                         {Opcode::load, 1, {}},
                         {Opcode::convert, 0, {0}, 0, to},
                         {Opcode::convert, 0, {1}, 0, to}},
                        {}};
        std::vector<Instruction>& all = formula.instructions;
        all.insert(all.end(), body.begin(), body.end());
        const int last = static_cast<int>(all.size()) - 1;
        all.push_back({Opcode::convert, 0, {last}, 0, to});
        formula.outputs.push_back(last + 1);
        const Layout rows{Element::float32, {kLength, 1}};
        void* const data[] = {const_cast<float*>(a.data()), const_cast<float*>(b.data()),
                              out.data()};
        k_.prepare({formula, {kRows, kLength}, {rows, rows, rows}, false})->run(data);
      };
      for (int op = 0; op <= static_cast<int>(Unary::atanh); ++op) {
        evaluate({{Opcode::unary, op, {2}}}), note(named("unary", op), out);
      }
      for (int op = 0; op <= static_cast<int>(Binary::scale); ++op) {
        evaluate({{Opcode::binary, op, {2, 3}}}), note(named("binary", op), out);
      }
      for (int op = 0; op <= static_cast<int>(Mufu::cos); ++op) {
        Instruction mufu{Opcode::mufu, op, {2}};
        mufu.mufu_rows = mufu_rows.data();
        evaluate({mufu}), note(named("mufu", op), out);
      }
      evaluate({{Opcode::fma, 0, {0, 1, 3}, 0, to}}), note("fma", out);
      for (int op = 0; op <= static_cast<int>(Comparison::less_equal); ++op) {
        evaluate({{Opcode::compare, op, {2, 3}}, {Opcode::select, 0, {4, 0, 1}}});
        note(named("compare and select", op), out);
      }
      Instruction by_index{Opcode::look_up, static_cast<int>(Element::float32), {2}};
      by_index.table = table.data(), by_index.table_size = 5;
      evaluate({by_index}), note("look_up by index", out);
      for (const Element key : {Element::half, Element::bfloat}) {
        evaluate({{Opcode::look_up, static_cast<int>(key), {1}, 0, {}, 0, table.data()}});
        note("look_up", out);
      }
      // Depending on the vectors' width, some of these lanes run side by side.
      for (const Index lanes : {4, 6, 16, 21}) {
        for (const Reduction op : {Reduction::sum, Reduction::dot}) {
          Instruction sum{Opcode::reduce, static_cast<int>(op), {2}};
          if (op == Reduction::dot) sum.operands.push_back(3);
          sum.order = std::make_shared<Order>(in_lanes(lanes, 1, to));
          evaluate({sum, {Opcode::binary, static_cast<int>(Binary::sub), {3, 4}}});
          note(named("sum in lanes", sum.function), out);
        }
      }
      for (int op = 0; op <= static_cast<int>(Reduction::min); ++op) {
        for (const Index block : {0, 4}) {
          evaluate({{Opcode::reduce, op, {2}, 0, {}, block},
                    {Opcode::binary, static_cast<int>(Binary::sub), {3, 4}}});
          note(named("reduce rows", op), out);
        }
      }
      for (const Reduction op : {Reduction::sum, Reduction::dot, Reduction::running_squares}) {
        Instruction sum{Opcode::reduce, static_cast<int>(op), {2}};
        if (op == Reduction::dot) sum.operands.push_back(3);
        sum.order = std::make_shared<Order>(in_lanes(5, 1, to));
        evaluate({sum, {Opcode::binary, static_cast<int>(Binary::sub), {3, 4}}});
        note(named("sum in lanes", static_cast<int>(op)), out);
      }
      Narrowing truncating = to;
      truncating.mode = Rounding::toward_zero;
      truncating.flush = Flush::keeping_sign;
      evaluate({{Opcode::fma, 0, {2, 3, 1}, 0, truncating}}), note("fma, truncated", out);
      for (const Lines lines : {Lines{kRows, kLength, 1}, Lines{3, kLength, kRows / 3}}) {
        for (int op = 0; op <= static_cast<int>(Reduction::min); ++op) {
          Floats totals(kRows);
          k_.reduce(static_cast<Reduction>(op), {a.data(), totals.data(), lines, to, to});
          note(named("reduce", op), totals);
        }
      }
    }
    const Distance distance = k_.distance(a.data(), b.data(), kSize);
    note("distance", {distance.gap, distance.magnitude});
  }

  // With few and with many rows; B plain, transposed and packed.
  void product(const std::string& name, const Unit& unit, const Narrowing& read,
               const Narrowing& sums, Exponents range) {
    constexpr Index kDepth = 70, kColumns = 67, kRuns = 5;
    for (const Index rows : {1, 3, 7}) {
      const Floats a = values(rows * kDepth, range), b = values(kDepth * kColumns, kOrdinary);
      Floats c = values(rows * kColumns, range), scales(kRuns * kColumns);
      k_.round({c.data(), false, c.data(), rows * kColumns, sums, 0});
      for (float& scale : scales) scale = 1 << random_() % 9;
      const Matrix plain{b.data(), kColumns, 1}, transposed{b.data(), 1, kDepth};
      const Packed packed = k_.pack(plain, kDepth, kColumns, read);
      const MatrixUnit* const blocks = std::get_if<MatrixUnit>(&unit);
      const float* const scale = blocks && blocks->scale_block ? scales.data() : nullptr;
      const SumSteps steps(in_lanes(3, blocks ? 16 : 1, kSingle), kDepth, true, sums);
      for (int variant = 0; variant < (scale ? 3 : 6); ++variant) {
        const int layout = variant % 3;
        Floats out = c;
        k_.dot({{a.data(), kDepth, 1},
                layout ? plain : transposed,
                layout == 2 ? &packed : nullptr,
                out.data(),
                {},
                rows,
                kDepth,
                kColumns,
                true,
                unit,
                read,
                read,
                kSingle,
                scale,
                scale,
                kRuns,
                variant < 3 ? nullptr : &steps});
        note(name, out);
      }
    }
  }

  void chains(Exponents range) {
    const auto chain = [&](const char* name, const Narrowing& read, bool fused,
                           const Narrowing& sums, bool flush) {
      product(name, Chain{fused, read, sums, flush, flush, 0x1p-14f}, read, sums, range);
    };
    chain("fp32", kSingle, true, kSingle, false);
    chain("fp16-acc32", kHalf, true, kSingle, false);
    chain("bf16-acc32", kBfloat, true, kSingle, false);
    chain("fp16-acc16", kHalf, false, kHalf, false);
    chain("bf16-acc16", kBfloat, false, kBfloat, false);
    chain("flushing fp16", kHalf, false, kHalf, true);
    chain("fused fp16", kHalf, true, kHalf, false);
  }

  // A product with everything but its operands, in fp16 with float32 sums.
  static DotCall plain_product(Index rows, Index depth, Index columns, float* out) {
    const Chain chain{true, kHalf, kSingle, false, false, 0x1p-14f};
    return {{},    {},    nullptr, out,   {},    rows,    depth,   columns,
            false, chain, kHalf,   kHalf, kHalf, nullptr, nullptr, 0};
  }

  // 3 x 3 windows, read from the image in place. One filter takes the depthwise kernel.
  void convolutions(Exponents range) {
    constexpr Index kTaps = 3, kDepth = kTaps * kTaps;
    for (const Index side : {4, 9, 16, 37}) {
      const Floats image = values(side * side, range);
      std::vector<Index> taps;
      for (Index k = 0; k < kDepth; ++k) taps.push_back(k / kTaps * side + k % kTaps);
      for (const Index stride : {1, 2, 3}) {
        std::vector<Index> windows;
        for (Index y = 0; y + kTaps <= side; y += stride) {
          for (Index x = 0; x + kTaps <= side; x += stride) windows.push_back(y * side + x);
        }
        const Index columns = std::ssize(windows);
        for (const Index filters : {1, 7}) {
          const Floats weights = values(filters * kDepth, kOrdinary);
          Floats out(filters * columns);
          DotCall call = plain_product(filters, kDepth, columns, out.data());
          call.a = {weights.data(), kDepth, 1}, call.b = {image.data(), 0, 0};
          call.is_gathered = true;
          call.b_row_offsets = taps.data(), call.b_column_offsets = windows.data();
          k_.dot(call), note(named("convolution", static_cast<int>(filters)), out);
        }
      }
    }
  }

  // Arrays of 16-bit values: a formula writes them, and a product with an epilogue reads them.
  void narrow_operands(Exponents range) {
    constexpr Index kSide = 37, kSize = kSide * kSide;
    Floats x = values(kSize, range), out(kSize);
    std::vector<std::uint16_t> codes(kSize);
    const Layout floats{Element::float32, {kSide, 1}};
    const Formula copy{{{Opcode::load, 0, {}}}, {0}};
    const Formula relu{{{Opcode::load, 0, {}}, {Opcode::unary, static_cast<int>(Unary::relu), {0}}},
                       {1}};
    const auto epilogue = k_.prepare({relu, {kSide, kSide}, {floats, floats}, true});
    for (const Element element : {Element::half, Element::bfloat}) {
      void* const arrays[] = {x.data(), codes.data()};
      k_.prepare({copy, {kSide, kSide}, {floats, {element, {kSide, 1}}}, false})->run(arrays);
      for (const Index rows : {Index{1}, kSide}) {
        Floats sums(kSize);
        void* const results[] = {sums.data(), out.data()};
        const auto* const operand = reinterpret_cast<const float*>(codes.data());
        DotCall call = plain_product(rows, kSide, kSide, sums.data());
        call.a = {operand, kSide, 1}, call.b = {operand, 1, kSide};
        call.a_element = call.b_element = element;
        if (rows == kSide) call.epilogue = epilogue.get(), call.epilogue_data = results;
        k_.dot(call), note("16-bit operands", call.epilogue ? out : sums);
      }
    }
  }

  void matrix_units(Exponents range) {
    using enum Family;
    struct Row {
      const char* name;
      Family family;
      Narrowing read, result;
      int block, bits = 0, floor = -133, lanes = 1, group = 1, scale_block = 0, phases = 0;
      bool wormhole = false;
    };
    const Row rows[] = {
        {"volta", aligned, kHalf, kSingle, 4, 23},
        {"volta to fp16", aligned, kHalf, kHalf, 4, 23, -19},
        {"ampere tf32", aligned, kTf32, kSingle, 4, 24, -132},
        {"hopper bf16", aligned, kBfloat, kSingle, 16, 25},
        {"ampere fp16", aligned, kHalf, kSingle, 8, 24, -132},
        {"hopper e4m3", aligned, kE4m3, kThirteenBits, 32, 13},
        {"blackwell e4m3", aligned, kE4m3, kSingle, 32, 25},
        {"odd block", aligned, kBfloat, kSingle, 5, 30},
        {"scaled", aligned, kE4m3, kSingle, 32, 25, -133, 1, 1, 32},
        {"grouped", aligned, kE2m1, kSingle, 64, 35, -139, 1, 16, 16},
        {"widened", widened, kE4m3, kSingle, 32, 25},
        {"cdna1", exact, kBfloat, kSingle, 4},
        {"cdna2", pairwise, kBfloat, kSingle, 4},
        {"cdna3", lanes, kBfloat, kSingle, 8},
        {"cdna3 fp16", lanes, kHalf, kSingle, 8},
        {"cdna3 fp8", lanes, kE5m2fnuz, kSingle, 16, 0, 0, 2},
        {"arm", odd_pairs, kBfloat, kSingle, 4},
        {"power10", fused_pairs, kBfloat, kSingle, 2},
        {"x86 pairs", saturating_pairs, kE5m2fnuz, kSingle, 2},
        {"tensix", phased, kTf32, kSingle, 16, 0, 0, 1, 1, 0, 0b1111},
        {"tensix to bf16", phased, kBfloat, kBfloat, 32, 0, 0, 1, 1, 0, 0b0011},
        {"wormhole", phased, kHalf, kSingle, 16, 0, 0, 1, 1, 0, 0b1111, true},
    };
    for (const Row& r : rows) {
      const int lowest = r.read.min_exponent;
      const float flush = r.family == pairwise ? std::ldexp(1.0f, lowest) : 0;
      const bool toward_zero = r.result.min_exponent == -126;
      product(
          r.name,
          MatrixUnit{r.family, r.block, lowest, lowest, flush, flush, r.result, toward_zero, r.bits,
                     r.floor, r.lanes, r.group, r.scale_block, -127, r.phases, r.wormhole},
          r.read, r.result, range);
    }
  }

  void quantization(Exponents range) {
    constexpr Index kBands = 5, kHeight = 2, kCount = 7, kWidth = 19, kBlocks = kBands * kCount;
    const Floats x = values(kBlocks * kHeight * kWidth, range), factor = values(kBlocks, kOrdinary);
    Floats magnitude(kBlocks), low(kBlocks), high(kBlocks), out(x.size());
    for (const Narrowing& read : {kSingle, kBfloat}) {
      const BlockedArray blocks{x.data(), Element::float32, kBands, kHeight, kCount, kWidth, read};
      k_.block_extrema({blocks, magnitude.data(), low.data(), high.data()});
      note("extrema", magnitude), note("extrema", low), note("extrema", high);
      for (const Quantizer& how : {Quantizer{true, read, kE2m1, Rounding::nearest_even, -6, 6},
                                   Quantizer{false, read, kE5m2fnuz, Rounding::nearest_even, 0, 0},
                                   Quantizer{true, read, {}, Rounding::nearest_even, -8, 7},
                                   Quantizer{false, read, {}, Rounding::nearest_away, 0, 15}}) {
        k_.quantize({blocks, how, factor.data(), nullptr, nullptr, out.data()});
        note("quantize", out);
        k_.quantize({blocks, how, factor.data(), factor.data(), high.data(), out.data()});
        note("quantize", out);
      }
    }
  }

  void integers() {
    constexpr Index kRows = 7, kDepth = 531, kColumns = 67;
    std::vector<std::uint8_t> codes(kDepth * kColumns);
    for (std::uint8_t& code : codes) code = static_cast<std::uint8_t>(random_());
    std::vector<std::int64_t> sums(kRows * kColumns);
    k_.integer_dot({{codes.data(), kDepth, 1, false},
                    {codes.data(), kColumns, 1, true},
                    sums.data(),
                    {},
                    kRows,
                    kDepth,
                    kColumns});
    note("integer_dot", Floats(sums.begin(), sums.end()));

    Floats x(codes.begin(), codes.end()), out(sums.size());
    for (float& value : x) value -= 128;
    x[5] = NAN;
    const Matrix b{x.data(), kColumns, 1};
    const Packed packed = k_.pack(b, kDepth, kColumns, kBfloat);
    const MatrixUnit unit{Family::integer, 1, 0, 0, 0, 0, kSingle, false, 0, 0, 1, 1, 0, 0};
    for (const Packed* weights : {&packed, static_cast<const Packed*>(nullptr)}) {
      k_.dot({{x.data(), kDepth, 1},
              b,
              weights,
              out.data(),
              {},
              kRows,
              kDepth,
              kColumns,
              false,
              unit,
              kBfloat,
              kBfloat,
              kSingle,
              nullptr,
              nullptr,
              0});
      note("integer sum", out);
    }
  }

  Floats halves(Index count) {
    Floats x = values(count, kOrdinary);
    k_.round({x.data(), false, x.data(), count, kHalf, 0});
    return x;
  }

  void embeddings(Exponents range) {
    constexpr Index kRows = 9, kLongestRow = 77;
    const Floats x = values(kRows * kLongestRow, range), weights = halves(kRows);
    constexpr Index kColumns = 40, kIndices[] = {0, 3, 8, 3, 1, 2, 7}, kOffsets[] = {0, 2, 2, 7};
    for (const int bits : {4, 8, 16, 32}) {
      for (int pooling = 0; pooling <= static_cast<int>(Pooling::fused); ++pooling) {
        Floats out(3 * kColumns);
        const Index row_bytes = (kColumns + (bits <= 8 ? 8 : 0)) * bits / 8;
        if (k_.pool_rows({reinterpret_cast<const std::uint8_t*>(x.data()), bits, row_bytes,
                          kColumns, kIndices, kOffsets, 3, weights.data(), out.data(),
                          static_cast<Pooling>(pooling), pooling ? kClampedHalf : kSingle,
                          false})) {
          note(named("pool_rows", 10 * bits + pooling), out);
        }
      }
    }
  }

  const Kernels& k_;
  std::mt19937 random_;
  Digests digests_;
};

}  // namespace

int main() {
  set_num_threads(2);
  const Digests first = Run(*available_kernels().front()).all();
  int disagreements = 0;
  for (const Kernels* kernels : available_kernels()) {
    for (const auto& [name, digest] : Run(*kernels).all()) {
      if (digest == first.at(name)) continue;
      std::fprintf(stderr, "%s differs on %s\n", name.c_str(), kernels->name);
      ++disagreements;
    }
  }
  for (const auto& [name, digest] : first) {
    std::printf("%016llx %s\n", static_cast<unsigned long long>(digest), name.c_str());
  }
  return disagreements != 0;
}
