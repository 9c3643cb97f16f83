// A residual add and the LayerNorm or RMSNorm after it, in one pass over each row. The add is optional.
#include "layer_norm.h"
#include "parallel.h"

namespace mmk {

// x, update [rows, C] -> total = x + update, and normed, the norm of `total` as it was stored
void add_norm_forward(InRows x, InRows update, In weight, In bias, float eps, bool centers, OutRows total,
                      OutRows normed) {
  const int64_t channels = x.size[1];
  with_dtype(x.dtype, [&](auto element) {
    using T = decltype(element);
    parallel_ranges(x.size[0], row_grain(channels), [&](int64_t begin, int64_t end) {
      const Scratch row(channels);
      for (int64_t i = begin; i < end; ++i) {
        const T *first = x.at<T>(i), *second = update.at<T>(i);
        if (T* sum = total.at<T>(i)) {
          for_vectors(channels, [&](int64_t c, int count) MMK_LAMBDA_INLINE {
            store(sum + c, load(first + c, count) + load(second + c, count), count);
          });
          first = sum;
        }
        convert_row(first, static_cast<float*>(row), channels);
        normalize(row, weight.at<T>(), bias.at<T>(), channels, eps, normed.at<T>(i), centers);
      }
    });
  });
}

// -> grad [rows, C], for x and update alike, and fp32 sums [groups, 2, C]: the weight's and the bias's gradient over
// each group of rows. Groups do not depend on the thread count, so neither does the result.
void add_norm_backward(InRows grad_total, InRows grad_normed, InRows total, In weight, float eps, bool centers,
                       OutRows grad, Out sums) {
  const int64_t rows = total.size[0], channels = total.size[1], per_group = ceil_div(rows, sums.size[0]);
  with_dtype(total.dtype, [&](auto element) {
    using T = decltype(element);
    parallel_ranges(sums.size[0], row_grain(per_group * channels), [&](int64_t begin, int64_t end) {
      const Scratch scratch(channels);
      float* const row = scratch;
      for (int64_t group = begin; group < end; ++group) {
        std::fill_n(sums.at<float>(group), 2 * channels, 0.f);
        for (int64_t i = group * per_group; i < std::min(rows, (group + 1) * per_group); ++i) {
          convert_row(total.at<T>(i), row, channels);
          norm_backward(row, grad_normed.at<T>(i), weight.at<T>(), channels, eps, sums.at<float>(group, 0),
                        sums.at<float>(group, 1), centers);
          const T* direct = grad_total.at<T>(i);
          T* target = grad.at<T>(i);
          for_vectors(channels, [&](int64_t c, int count) MMK_LAMBDA_INLINE {
            store(target + c, direct ? load(row + c, count) + load(direct + c, count) : load(row + c, count), count);
          });
        }
      }
    });
  });
}

}  // namespace mmk
