// Up to three linear layers on the same tokens, summed in fp32, with the gather, bias, RoPE and scatter on the way.
#include <cmath>

#include "parallel.h"
#include "project_worker.h"
#include "rope.h"

namespace mmk {
namespace {

constexpr int64_t kPackedFloats = 8 << 20;  // bounds a thread's scratch in the long sums of a weight's gradient

// The tokens order[0, tokens) times weights[i * step] -> outputs[i]
template <class T>
void project_tokens(const Tensor& x, const int32_t* order, int64_t tokens, const Matrix* weights, const Input* biases,
                    int64_t step, const std::vector<OutputRows>& outputs, In cos, In sin, bool adds) {
  // Threads split the columns into units. A head stays whole, for RoPE.
  const int64_t unit = cos ? cos.size[2] : kTileRows, units_at_once = ceil_div(kColumns, unit);
  const int64_t vectors = ceil_div(tokens, kLanes), threads = thread_count();
  int64_t units = 0;
  bool by_dots = tokens <= kFewTokens && !is_transposed(x);
  for (size_t i = 0; i < outputs.size(); ++i) {
    units += ceil_div(outputs[i].size[1], unit);
    by_dots &= !is_transposed(weights[i * step]);
  }
  // A thread copies its tokens and its columns, which costs least when there are as many of each.
  const int64_t square = std::sqrt(static_cast<double>(tokens) * threads / (units * unit));
  const int64_t largest = std::clamp<int64_t>(kPackedFloats / x.size[1], kPanel, kGroup);
  int64_t groups = std::max(ceil_div(tokens, largest), std::min(square, tokens / kPanel));
  if (groups > 1 && groups * 2 >= threads) groups = std::min(round_up(groups, threads), vectors);
  const auto first_token = [&](int64_t group) { return std::min(tokens, vectors * group / groups * kLanes); };

  parallel_ranges(groups * units, row_grain(unit * x.size[1] * vectors), [&](int64_t begin, int64_t end) {
    Worker<T> worker(x, order, std::min(tokens, ceil_div(vectors, groups) * kLanes),
                     std::min(units_at_once, units) * unit, by_dots);
    for (int64_t at = begin, taken; at < end; at += taken) {
      const int64_t group = at / units;
      int64_t i = 0, column = at % units * unit;
      if (at == begin || column == 0) worker.take(first_token(group), first_token(group + 1) - first_token(group));
      while (column >= outputs[i].size[1]) column -= round_up(outputs[i++].size[1], unit);
      const int64_t columns = std::min(std::min(units_at_once, end - at) * unit, outputs[i].size[1] - column);
      taken = ceil_div(columns, unit);
      const T* const bias = biases[i * step] ? biases[i * step].at<T>() + column : nullptr;
      worker.run(weights[i * step], outputs[i], column, columns,
                 [&, bias, adds, columns, rotates = cos && i < 2](int64_t token, float* results) {
                   T* const target = outputs[i].at<T>(token) + column;
                   for_vectors(columns, [=](int64_t c, int count) MMK_LAMBDA_INLINE {
                     Vec sum = load(results + c, count);
                     if (bias) sum += load(bias + c, count);
                     if (adds) sum += load(target + c, count);
                     rotates ? store(results + c, sum, count) : store(target + c, sum, count);
                   });
                   if (rotates) rotate_heads(results, target, columns, cos, sin, token, false);
                 });
    }
  });
}

}  // namespace

// x [M, K], weights [N, K] and biases [N] -> outputs [M, N], all of one dtype. With a plan, each output has a text and
// then a visual weight and bias. With cos and sin, the first two outputs are rotated. With `adds`, the
// products are added to what the outputs hold.
void project(const Matrix& x, In order, In text_count, const std::vector<Matrix>& weights,
             const std::vector<Input>& biases, In cos, In sin, bool adds, const std::vector<OutputRows>& outputs) {
  if (order) check_plan(order, text_count);
  const int64_t tokens = x.size[0], texts = order ? *text_count.at<int32_t>() : tokens, experts = order ? 2 : 1;
  with_dtype(x.dtype, [&](auto element) {
    for (int64_t visual = 0; visual < experts; ++visual) {
      const int32_t* rows = order ? order.at<int32_t>() + visual * texts : nullptr;
      if (const int64_t count = visual ? tokens - texts : texts) {
        project_tokens<decltype(element)>(x, rows, count, &weights[visual], &biases[visual], experts, outputs, cos, sin,
                                          adds);
      }
    }
  });
}

}  // namespace mmk
