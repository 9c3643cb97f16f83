// The matrix micro-kernel. One operand is a panel, with a token in each SIMD lane; the other is broadcast from plain
// rows.
//
// Operands are arrays of 4-byte words. A word is one float or, where the CPU has a bfloat16 dot product, two bfloat16
// values that are neighbours along the dimension being summed.
#pragma once

#include <algorithm>

#include "memory.h"

namespace mmk {

// The register tile is kTileRows x kPanelVectors: 24 of 32 registers, or 12 of 16.
#if defined(MMK_AVX512) || defined(__aarch64__)
constexpr int kTileRows = 8;
#else
constexpr int kTileRows = 4;
#endif
constexpr int kPanelVectors = 3;
constexpr int kPanel = kPanelVectors * kLanes;  // tokens that are worked on together

template <class T>
constexpr int kPerWord = kHasPairDot && std::is_same_v<T, BFloat16> ? 2 : 1;

// Calls f with the vector count as a compile-time constant.
template <class F>
MMK_INLINE void with_vectors(int64_t vectors, F f) {
  if (vectors >= 3) return f(std::integral_constant<int, 3>{});
  if (vectors == 2) return f(std::integral_constant<int, 2>{});
  f(std::integral_constant<int, 1>{});
}

template <class T>
MMK_INLINE Vec multiply_add(Vec total, Vec a, Vec b) {
  if constexpr (kPerWord<T> == 2) {
    return pair_dot(total, a, b);
  } else {
    return total + a * b;
  }
}

// tile[i][lane] = the sum over s of a[i * a_row + s * a_step] * b[s * b_step + lane]
// With `stream`, it fetches that memory on the way, `stream_step` bytes at each step.
template <class T, int kVectors, class Stream = std::nullptr_t>
MMK_INLINE void multiply(Vec (&tile)[kTileRows][kVectors], const float* a, int64_t a_row, int64_t a_step,
                         const float* b, int64_t b_step, int64_t steps, Stream stream = nullptr,
                         int64_t stream_step = 0) {
  MMK_UNROLL
  for (int i = 0; i < kTileRows; ++i) {
    MMK_UNROLL
    for (int v = 0; v < kVectors; ++v) tile[i][v] = Vec{};
  }
  _Pragma("GCC unroll 4") for (int64_t s = 0; s < steps; ++s, a += a_step, b += b_step) {
    if constexpr (std::is_pointer_v<Stream>) __builtin_prefetch(stream + s * stream_step);
    Vec columns[kVectors];
    MMK_UNROLL
    for (int v = 0; v < kVectors; ++v) columns[v] = load(b + v * kLanes);
    MMK_UNROLL
    for (int i = 0; i < kTileRows; ++i) {
      uint32_t word;  // read as bits: a pair of bfloat16 values is not a number to compute with
      std::memcpy(&word, a + i * a_row, sizeof word);
      const Vec factor = (Vec)(Bits{} + word);
      MMK_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        tile[i][v] = multiply_add<T>(tile[i][v], factor, columns[v]);
      }
    }
  }
}

template <int kVectors>
MMK_INLINE void add_tile(const Vec (&tile)[kTileRows][kVectors], float* totals, int64_t pitch, bool is_first = false) {
  MMK_UNROLL
  for (int i = 0; i < kTileRows; ++i) {
    MMK_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* total = totals + i * pitch + v * kLanes;
      store(total, is_first ? tile[i][v] : load(total) + tile[i][v]);
    }
  }
}

// The rows of one head of a [B, heads, S, D] tensor, or of any matrix.
template <class T>
struct Head {
  Head(const Tensor& tensor, int64_t batch, int64_t head)
      : data(tensor.at<T>(batch, head)), stride(tensor.stride[2]), dim(tensor.size[3]) {}

  Head(T* data, int64_t stride, int64_t dim) : data(data), stride(stride), dim(dim) {}

  T* operator[](int64_t token) const { return data + token * stride; }

  T* data;
  int64_t stride, dim;
};

// `count` words of a row, from word `first` on. A row whose `length` is odd ends in half a word.
template <class T>
MMK_INLINE Vec load_words(const T* row, int64_t first, int count, int64_t length = INT64_MAX) {
  if constexpr (kPerWord<T> == 2) {
    return load_bytes<Vec>(row + 2 * first, 2 * (first + count) > length ? 4 * count - 2 : 4 * count);
  } else {
    return load(row + first, count);
  }
}

// A word from each of `count` columns, for a sum that runs down the rows. `second` is the next row, or null.
template <class T>
MMK_INLINE Vec load_words_down(const T* first, const T* second, int count) {
  if constexpr (kPerWord<T> == 2) {
    return (Vec)((Bits)load(first, count) >> 16 | (Bits)(second ? load(second, count) : Vec{}));
  } else {
    return load(first, count);
  }
}

// panel[w][lane] = word w of token `lane`, and zero in the spare lanes of the last vector. read(token, w, n) gives n
// words.
template <class Read>
MMK_INLINE void pack_lanes(int64_t words, int64_t count, float* panel, Read read) {
  for (int64_t lane = 0; lane < count; lane += kLanes) {
    for_vectors(words, [&](int64_t w, int n) MMK_LAMBDA_INLINE {
      Vec block[kLanes];
      MMK_UNROLL
      for (int i = 0; i < kLanes; ++i) block[i] = lane + i < count ? read(lane + i, w, n) : Vec{};
      transpose(block);
      MMK_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (i < n) store(panel + (w + i) * kPanel + lane, block[i]);
      }
    });
  }
}

inline bool is_transposed(const Tensor& matrix) { return matrix.stride[1] != 1; }

// Word w of `count` rows of a transposed matrix.
template <class T>
MMK_INLINE Vec words_across(const Tensor& matrix, int64_t row, int64_t w, int count) {
  const T* const first = static_cast<const T*>(matrix.data) + row + w * kPerWord<T> * matrix.stride[1];
  return load_words_down(first, w * kPerWord<T> + 1 < matrix.size[1] ? first + matrix.stride[1] : nullptr, count);
}

// panel[w][lane] = word w of row `row_of(lane)`. The rows of a transposed matrix must be neighbours.
template <class T, class RowOf>
MMK_INLINE void pack_matrix(const Tensor matrix, int64_t lanes, RowOf row_of, float* panel) {
  const int64_t depth = matrix.size[1], words = ceil_div(depth, kPerWord<T>);
  if (is_transposed(matrix)) {
    for (int64_t w = 0, first = row_of(0); w < words; ++w) {
      for_vectors(lanes, [&](int64_t i, int n) MMK_LAMBDA_INLINE {
        store(panel + w * kPanel + i, words_across<T>(matrix, first + i, w, n));
      });
    }
    return;
  }
  const T* rows[kPanel];
  for (int64_t t = 0; t < lanes; ++t) rows[t] = matrix.at<T>(row_of(t));
  pack_lanes(words, lanes, panel,
             [&](int64_t t, int64_t w, int n) MMK_LAMBDA_INLINE { return load_words(rows[t], w, n, depth); });
}

template <class T>
void pack_panel(Head<T> head, int64_t first, int64_t count, float* panel) {
  pack_lanes(head.dim / kPerWord<T>, count, panel,
             [&](int64_t token, int64_t w, int n) MMK_LAMBDA_INLINE { return load_words(head[first + token], w, n); });
}

// Token first + lane = column `lane` of the fp32 panel [D][kPanel], times factors[lane / kLanes].
template <class T>
void unpack_panel(const float* panel, const Vec* factors, Head<T> head, int64_t first, int64_t count) {
  for (int64_t lane = 0; lane < count; lane += kLanes) {
    for_vectors(head.dim, [&](int64_t d, int dims) MMK_LAMBDA_INLINE {
      Vec block[kLanes];
      MMK_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        block[i] = i < dims ? load(panel + (d + i) * kPanel + lane) * factors[lane / kLanes] : Vec{};
      }
      transpose(block);
      MMK_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (lane + i < count) store(head[first + lane + i] + d, block[i], dims);
      }
    });
  }
}

}  // namespace mmk
