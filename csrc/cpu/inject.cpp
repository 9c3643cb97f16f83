// [prefix; registers; patches] + position embedding, then an optional LayerNorm, one row at a time
// in cache. Backward gives a thread whole token positions, so sums over views need no atomics.
#include "layer_norm.h"
#include "parallel.h"

namespace mmk {
namespace {

template <class T>
struct Sequence {
  In patches, prefix, position, view_index, registers;
  const int64_t prefix_tokens = prefix.size[1];
  const int64_t lead_tokens = prefix_tokens + registers.size[0];
  const int64_t channels = patches.size[2];

  // Writes one token, before the norm.
  template <class To>
  void assemble(int64_t view, int64_t token, To* target) const {
    const bool is_prefix = token < prefix_tokens;
    if (!is_prefix && token < lead_tokens) {
      return convert_row(registers.at<T>(token - prefix_tokens), target, channels);
    }
    const int64_t row = view_index ? *view_index.at<int64_t>(view) : view % prefix.size[0];
    const T* source = is_prefix ? prefix.at<T>(row, token) : patches.at<T>(view, token - lead_tokens);
    const T* place = position.at<T>(is_prefix ? token : token - registers.size[0]);
    for_vectors(channels, [&](int64_t c, int count) MMK_LAMBDA_INLINE {
      store(target + c, load(source + c, count) + load(place + c, count), count);
    });
  }
};

}  // namespace

// patches [V, N, C], prefix [rows, P, C], position [P + N, C], registers [R, C]
//   -> tokens [V, P + R + N, C]
void inject_forward(In patches, In prefix, In position, In view_index, In registers, In weight, In bias, float eps,
                    Out tokens) {
  const int64_t length = tokens.size[1], channels = tokens.size[2];
  with_dtype(tokens.dtype, [&](auto element) {
    using T = decltype(element);
    const Sequence<T> sequence{patches, prefix, position, view_index, registers};
    parallel_ranges(tokens.size[0] * length, row_grain(channels), [&](int64_t begin, int64_t end) {
      const Scratch scratch(channels);
      float* const row = scratch;
      for (int64_t i = begin; i < end; ++i) {
        T* target = tokens.at<T>(i / length, i % length);
        if (!weight) {
          sequence.assemble(i / length, i % length, target);
          continue;
        }
        sequence.assemble(i / length, i % length, row);
        normalize(row, weight.at<T>(), bias.at<T>(), channels, eps, target);
      }
    });
  });
}

// grad [V, S, C] -> grad_patches [V, N, C], fp32 grad_prefix [V, P, C], and fp32 sums [3, S, C]:
// over views, the gradients of the assembled tokens and of the norm's weight and bias.
void inject_backward(In grad, In patches, In prefix, In position, In view_index, In registers, In weight, float eps,
                     Out grad_patches, Out grad_prefix, Out sums) {
  const int64_t views = grad.size[0], channels = grad.size[2];
  with_dtype(grad.dtype, [&](auto element) {
    using T = decltype(element);
    const Sequence<T> sequence{patches, prefix, position, view_index, registers};
    parallel_ranges(grad.size[1], row_grain(views * channels), [&](int64_t begin, int64_t end) {
      const Scratch scratch(channels);
      float* const row = scratch;
      for (int64_t token = begin; token < end; ++token) {
        for (int64_t i = 0; i < sums.size[0]; ++i) std::fill_n(sums.at<float>(i, token), channels, 0.f);
        float* total = sums.at<float>(0, token);
        for (int64_t view = 0; view < views; ++view) {
          sequence.assemble(view, token, row);
          norm_backward(row, grad.at<T>(view, token), weight.at<T>(), channels, eps, sums.at<float>(1, token),
                        sums.at<float>(2, token));
          for_vectors(channels,
                      [&](int64_t c, int count) MMK_LAMBDA_INLINE { add_to(total + c, load(row + c, count), count); });
          if (token < sequence.prefix_tokens) {
            convert_row(row, grad_prefix.at<float>(view, token), channels);
          } else if (token >= sequence.lead_tokens) {
            convert_row(row, grad_patches.at<T>(view, token - sequence.lead_tokens), channels);
          }
        }
      }
    });
  });
}

}  // namespace mmk
