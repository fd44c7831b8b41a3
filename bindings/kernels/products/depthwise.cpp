// One filter against gathered windows. Each is used once, so copying them would not pay.
#include "core/threads.hpp"
#include "kernels/products/gemm.hpp"
#include "kernels/products/windows.hpp"
#include "kernels/vector/copy.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

constexpr Index kColumnsAtOnce = 1024;

void run_part(const DotCall& call, Index item, Index first_column) {
  const Walk::Offsets offsets = call.batch.offsets(item);
  const Index depth = call.depth, columns = std::min(kColumnsAtOnce, call.columns - first_column);
  alignas(64) float filter[kBlockDepth], sums[kColumnsAtOnce];
  const Source a{call.a.data, call.a_element, offsets.a, depth, call.a.column_stride};
  copy_rounded(a, 1, depth, Narrower(call.read_a), filter, kBlockDepth);

  float* const out = call.out + item * call.columns + first_column;
  const float* const image = call.b.data + offsets.b;
  const Index* const taps = call.b_row_offsets;
  const Narrower write(call.write);
  Narrower(call.read_b).specialise_quick([&](auto narrow) {
    for (Index j = 0; j < columns; j += kLanes) {
      F32 sum = call.accumulate ? load_first(out + j, columns - j) : F32{};
      with_window_lanes(call.b_column_offsets + first_column + j, columns - j, [&](auto fetch) {
        for (Index k = 0; k < depth; ++k) {
          sum = fma(splat(filter[k]), narrow(fetch(image + taps[k])), sum);
        }
      });
      store(sums + j, write(sum));
    }
  });
  if (!call.epilogue) return void(std::copy_n(sums, columns, out));
  call.epilogue->run(call.epilogue_data, {item, 0, 1, first_column, columns}, {sums, 0, 1});
}

}  // namespace

bool is_depthwise(const DotCall& call) {
  const Chain* const chain = std::get_if<Chain>(&call.unit);
  return call.is_gathered && call.rows == 1 && 0 < call.depth && call.depth <= kBlockDepth &&
         chain && is_fused_in_float32(*chain) && Narrower(call.read_b).is_quick();
}

void depthwise_dot(const DotCall& call) {
  const Index parts = ceil_div(call.columns, kColumnsAtOnce);
  const Index products = call.depth * std::min(call.columns, kColumnsAtOnce);
  // A product here costs a load and a rounding too, so fewer than usual are worth a thread.
  const Index grain = ceil_div(kProductsPerTask / 8, products);
  parallel_ranges(call.batch.size() * parts, grain, [&](Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      run_part(call, task / parts, task % parts * kColumnsAtOnce);
    }
  });
}

}  // namespace fakelowp::FAKELOWP_ISA
