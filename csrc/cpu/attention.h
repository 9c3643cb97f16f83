// Pieces shared by attention's forward and backward.
//
// Scores are held transposed, with one query in each SIMD lane. Softmax then needs no reduction
// across lanes, keys and values are broadcast from plain rows, and a key count such as 577 costs no
// masking: the loops simply end. Masked keys are left out when a head is packed.
//
// Operands are arrays of 4-byte words. A word is one float or, where the CPU has a bfloat16 dot
// product, two bfloat16 values that are neighbours along the dimension being summed.
#pragma once

#include <cmath>
#include <vector>

#include "parallel.h"
#include "simd.h"

namespace mmk {

// The register tile is kTileRows x kPanelVectors: 24 of 32 registers, or 12 of 16.
#if defined(MMK_AVX512) || defined(__aarch64__)
constexpr int kTileRows = 8;
#else
constexpr int kTileRows = 4;
#endif
constexpr int kPanelVectors = 3;
constexpr int kPanel = kPanelVectors * kLanes;  // queries that are worked on together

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
template <class T, int kVectors>
MMK_INLINE void multiply(Vec (&tile)[kTileRows][kVectors], const float* a, int64_t a_row, int64_t a_step,
                         const float* b, int64_t b_step, int64_t steps) {
  MMK_UNROLL
  for (int i = 0; i < kTileRows; ++i) {
    MMK_UNROLL
    for (int v = 0; v < kVectors; ++v) tile[i][v] = Vec{};
  }
  _Pragma("GCC unroll 4") for (int64_t s = 0; s < steps; ++s, a += a_step, b += b_step) {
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

// Rounds two vectors to bfloat16 and joins them lane by lane.
MMK_INLINE Vec join_pair(Vec first, Vec second) {
  return (Vec)((((Bits)first + 0x8000) >> 16) | (((Bits)second + 0x8000) & 0xffff0000));
}

// The tokens that attend to each other: a batch entry, or a stretch of a packed one.
struct Span {
  int64_t batch, first, length;
};

class Spans {
 public:
  Spans(In q, In cu_seqlens) : q_(q), bounds_(cu_seqlens) {}

  int64_t count() const { return bounds_ ? bounds_.size[0] - 1 : q_.size[0]; }

  Span operator[](int64_t i) const {
    if (!bounds_) return {i, 0, q_.size[2]};
    const int64_t first = *bounds_.at<int32_t>(i);
    return {0, first, *bounds_.at<int32_t>(i + 1) - first};
  }

  int64_t longest() const {
    int64_t length = 0;
    for (int64_t i = 0; i < count(); ++i) length = std::max(length, (*this)[i].length);
    return length;
  }

 private:
  In q_, bounds_;
};

inline void list_keys(Span span, In key_mask, std::vector<int64_t>& keys) {
  keys.clear();
  for (int64_t token = span.first; token < span.first + span.length; ++token) {
    if (!key_mask || *key_mask.at<uint8_t>(span.batch, token)) keys.push_back(token);
  }
}

// One head of a [B, heads, S, D] tensor.
template <class T>
struct Head {
  Head(In tensor, int64_t batch, int64_t head)
      : data(tensor.at<T>(batch, head)), stride(tensor.stride[2]), dim(tensor.size[3]) {}

  T* operator[](int64_t token) const { return data + token * stride; }

  T* data;
  int64_t stride, dim;
};

// `count` words of a row, from word `first` on.
template <class T>
MMK_INLINE Vec load_words(const T* row, int64_t first, int count) {
  if constexpr (kPerWord<T> == 2) {
    return load(reinterpret_cast<const float*>(row) + first, count);
  } else {
    return load(row + first, count);
  }
}

// For sums over the head dimension: target[j] is the words of keys[j]. The last key repeats to fill
// a tile, which leaves the largest score as it is.
template <class T>
void pack_rows(Head<T> head, const std::vector<int64_t>& keys, float* target) {
  const int64_t words = head.dim / kPerWord<T>, count = keys.size();
  for (int64_t j = 0; j < round_up(count, kTileRows); ++j, target += words) {
    const T* row = head[keys[std::min(j, count - 1)]];
    for_vectors(words,
                [&](int64_t w, int lanes) MMK_LAMBDA_INLINE { store(target + w, load_words(row, w, lanes), lanes); });
  }
}

// For sums over tokens: each row of `target` is `pitch` words, and word d holds dimension d of
// kPerWord tokens. Spare lanes and a missing second token are zero.
template <class T, class TokenAt>
void pack_columns(Head<T> head, int64_t count, TokenAt token_at, float* target, int64_t pitch) {
  for (int64_t j = 0; j < count; j += kPerWord<T>, target += pitch) {
    const T* first = head[token_at(j)];
    const T* second = kPerWord<T> == 2 && j + 1 < count ? head[token_at(j + 1)] : nullptr;
    for_vectors(head.dim, [&](int64_t d, int lanes) MMK_LAMBDA_INLINE {
      Vec words = load(first + d, lanes);
      if constexpr (kPerWord<T> == 2) {
        words = (Vec)((Bits)words >> 16 | (Bits)(second ? load(second + d, lanes) : Vec{}));
      }
      store(target + d, words);
    });
  }
}

// panel[w][lane] = word w of token first + lane, and zero in the spare lanes of the last vector.
template <class T>
void pack_panel(Head<T> head, int64_t first, int64_t count, float* panel) {
  for (int64_t lane = 0; lane < count; lane += kLanes) {
    for_vectors(head.dim / kPerWord<T>, [&](int64_t w, int words) MMK_LAMBDA_INLINE {
      Vec block[kLanes];
      MMK_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        block[i] = lane + i < count ? load_words(head[first + lane + i], w, words) : Vec{};
      }
      transpose(block);
      for (int i = 0; i < words; ++i) store(panel + (w + i) * kPanel + lane, block[i]);
    });
  }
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
      for (int i = 0; i < std::min<int64_t>(kLanes, count - lane); ++i) {
        store(head[first + lane + i] + d, block[i], dims);
      }
    });
  }
}

// panel[d][lane] = keep[lane] * panel[d][lane] + the sum over keys j of columns[j][d] * weights[j][lane]
template <class T, int kVectors>
MMK_INLINE void accumulate_panel(float* panel, const Vec* keep, const float* columns, int64_t pitch, int64_t dim,
                                 const float* weights, int64_t keys) {
  for (int64_t d = 0; d < dim; d += kTileRows) {
    Vec tile[kTileRows][kVectors];
    multiply<T>(tile, columns + d, 1, pitch, weights, kPanel, ceil_div(keys, kPerWord<T>));
    MMK_UNROLL
    for (int i = 0; i < kTileRows; ++i) {
      MMK_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* total = panel + (d + i) * kPanel + v * kLanes;
        store(total, load(total) * keep[v] + tile[i][v]);
      }
    }
  }
}

}  // namespace mmk
