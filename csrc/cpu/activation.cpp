// activation(x + bias) * up in one pass, where bias and up are optional. With `grad` the pass gives the gradients of x
// and up instead.
#include "gates.h"

namespace mmk {
namespace {

template <class MakeGate>
void activate_with(InRows x, In bias, InRows up, InRows grad, OutRows out, OutRows grad_up, MakeGate make_gate) {
  const int64_t width = x.size[1];
  with_dtype(x.dtype, [&](auto element) {
    using T = decltype(element);
    parallel_ranges(x.size[0], row_grain(4 * width), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        for (int64_t c = 0; c < width; c += kChunk) {
          const auto at = [&](const Tensor& rows) { return rows ? rows.at<T>(row, c) : nullptr; };
          (grad ? activate_chunk<true, T, MakeGate>
                : activate_chunk<false, T, MakeGate>)(at(x), bias.at<T>(c), at(up), at(grad), at(out), at(grad_up),
                                                      std::min(kChunk, width - c), make_gate);
        }
      }
    });
  });
}

}  // namespace

// bias is [C] and the rest [rows, C].
void activate(InRows x, In bias, InRows up, InRows grad, int kind, OutRows out, OutRows grad_up) {
  with_gate(kind, [&](auto make_gate) { activate_with(x, bias, up, grad, out, grad_up, make_gate); });
}

}  // namespace mmk
