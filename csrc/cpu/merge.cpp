// Windowed mean pooling. A thread takes a range of merged tokens and streams along channels, so
// every byte is read or written once and nothing is transposed.
#include "parallel.h"
#include "simd.h"

namespace mmk {
namespace {

// Calls f(batch, token, window) for every token of `merged`, in parallel.
template <class F>
void for_windows(const Tensor& merged, const std::vector<GridRun>& runs, int height, int width, F f) {
  const int64_t tokens = merged.size[1];
  const int64_t grain = row_grain(merged.size[2] * std::min<int64_t>(int64_t{height} * width, 1024));
  parallel_ranges(merged.size[0] * tokens, grain, [&](int64_t begin, int64_t end) {
    const auto locate = [&](int64_t token) { return locate_window(runs.data(), runs.size(), token, height, width); };
    int64_t batch = begin / tokens, token = begin % tokens;
    // A window is located one step ahead, or its divisions would hold up its loads.
    Window next = locate(token);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t following = token + 1 < tokens ? token + 1 : 0;
      f(batch, token, std::exchange(next, locate(following)));
      token = following, batch += following == 0;
    }
  });
}

template <class T, class F>
MMK_INLINE void for_cells(const T* corner, int64_t cell_stride, Window window, F f) {
  for (int64_t row = 0; row < window.rows; ++row) {
    const T* cell = corner + row * window.pitch * cell_stride;
    for (int col = 0; col < window.cols; ++col, cell += cell_stride) f(cell, col);
  }
}

// Averages kVectors vectors of channels; the last of them has `count` real lanes.
template <int kVectors, class T>
MMK_INLINE void average(const T* corner, int64_t cell_stride, Window window, T* target, int count) {
  Vec totals[kVectors] = {};
  for_cells(corner, cell_stride, window, [&](const T* cell, int) MMK_LAMBDA_INLINE {
    MMK_UNROLL
    for (int i = 0; i < kVectors; ++i) totals[i] += load(cell + i * kLanes, count);
  });
  const float cells = static_cast<float>(window.rows) * window.cols;
  MMK_UNROLL
  for (int i = 0; i < kVectors; ++i) store(target + i * kLanes, totals[i] / cells, count);
}

// The usual window. With a load instruction for each cell, the CPU's prefetcher sees four steady strides.
template <class T>
void average_four(const T* top, int64_t cell_stride, int64_t pitch, T* target, int64_t channels) {
  const T* const bottom = top + pitch * cell_stride;
  for_vectors(channels, [&](int64_t c, int count) MMK_LAMBDA_INLINE {
    const Vec upper = load(top + c, count) + load(top + cell_stride + c, count);
    store(target + c, (upper + load(bottom + c, count) + load(bottom + cell_stride + c, count)) / 4, count);
  });
}

// The same for bfloat16, where widening would cost more than the memory traffic. Each 4-byte word is split in place
// into its even and its odd channel, so no lane moves.
template <int kVectors>
MMK_INLINE void average_pairs(const BFloat16* corner, int64_t cell_stride, Window window, int64_t channel,
                              BFloat16* target) {
  Vec even[kVectors / 2] = {}, odd[kVectors / 2] = {};
  for_cells(corner, cell_stride, window, [&](const BFloat16* cell, int col) MMK_LAMBDA_INLINE {
    // Cells are too short for the CPU's prefetcher to get ahead, so ask for the next window, each row in address order.
    const BFloat16* const next =
        cell + (window.cols - col) * cell_stride + (window.cols - 1) * channel + col * kVectors * kLanes;
    for (int i = 0; i < kVectors * kLanes; i += 32) __builtin_prefetch(next + i);
    MMK_UNROLL
    for (int i = 0; i < kVectors / 2; ++i) {
      Bits words;
      std::memcpy(&words, cell + 2 * i * kLanes, sizeof words);
      even[i] += (Vec)(words << 16);
      odd[i] += (Vec)(words & 0xffff0000);
    }
  });
  const float share = 1 / (static_cast<float>(window.rows) * window.cols);
  // A NaN here came from bfloat16 or from inf - inf, so its low half is zero and rounding keeps it a NaN.
  const auto round = [](Bits bits) MMK_LAMBDA_INLINE { return bits + 0x7fff + (bits >> 16 & 1); };
  MMK_UNROLL
  for (int i = 0; i < kVectors / 2; ++i) {
    const Bits words = round((Bits)(even[i] * share)) >> 16 | (round((Bits)(odd[i] * share)) & 0xffff0000);
    std::memcpy(static_cast<void*>(target + 2 * i * kLanes), &words, sizeof words);
  }
}

}  // namespace

// x [B, cells, C] -> merged [B, tokens, C]
void merge_forward(In x, Out merged, const std::vector<GridRun>& runs, int window_height, int window_width) {
  constexpr int kVectors = 8;
  const int64_t channels = x.size[2], cell_stride = x.stride[1];
  with_dtype(x.dtype, [&](auto element) {
    using T = decltype(element);
    for_windows(merged, runs, window_height, window_width, [&](int64_t b, int64_t token, Window w) {
      const T* corner = x.at<T>(b, w.first_cell);
      T* target = merged.at<T>(b, token);
      if (std::is_same_v<T, float> && w.rows == 2 && w.cols == 2)
        return average_four(corner, cell_stride, w.pitch, target, channels);
      int64_t c = 0;
      for (; c + kVectors * kLanes <= channels; c += kVectors * kLanes) {
        if constexpr (std::is_same_v<T, BFloat16>) {
          average_pairs<kVectors>(corner + c, cell_stride, w, c, target + c);
        } else {
          average<kVectors>(corner + c, cell_stride, w, target + c, kLanes);
        }
      }
      for_vectors(channels - c, [&](int64_t i, int count) MMK_LAMBDA_INLINE {
        average<1>(corner + c + i, cell_stride, w, target + c + i, count);
      });
    });
  });
}

// grad [B, tokens, C] -> grad_x [B, cells, C]. The cells before the first run get zeros.
void merge_backward(In grad, Out grad_x, const std::vector<GridRun>& runs, int window_height, int window_width) {
  const int64_t channels = grad.size[2];
  with_dtype(grad.dtype, [&](auto element) {
    using T = decltype(element);
    for_windows(grad, runs, window_height, window_width, [&](int64_t b, int64_t token, Window w) {
      if (token == 0) std::fill_n(grad_x.at<T>(b), runs[0].first_cell * channels, T{});
      const T* source = grad.at<T>(b, token);
      T* corner = grad_x.at<T>(b, w.first_cell);
      const float cells = static_cast<float>(w.rows) * w.cols;
      for_vectors(channels, [&](int64_t c, int count)
                                MMK_LAMBDA_INLINE { store(corner + c, load(source + c, count) / cells, count); });
      for (int64_t row = 0; row < w.rows; ++row) {
        for (int64_t col = row == 0; col < w.cols; ++col) {
          convert_row(corner, corner + (row * w.pitch + col) * channels, channels);
        }
      }
    });
  });
}

}  // namespace mmk
