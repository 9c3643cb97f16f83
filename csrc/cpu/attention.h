// Pieces shared by attention's forward and backward.
//
// Scores are held transposed, with one query in each SIMD lane. Softmax then needs no reduction
// across lanes, keys and values are broadcast from plain rows, and a key count such as 577 costs no
// masking: the loops simply end. Masked keys are left out when a head is packed.
#pragma once

#include <cmath>
#include <vector>

#include "attention_limits.h"
#include "parallel.h"
#include "tile.h"

namespace mmk {

// Rounds two vectors to bfloat16 and joins them lane by lane.
MMK_INLINE Vec join_pair(Vec first, Vec second) {
  return (Vec)((((Bits)first + 0x8000) >> 16) | (((Bits)second + 0x8000) & 0xffff0000));
}

// Heads so short that several are not worth waking a thread.
constexpr int64_t head_grain(int64_t queries, int64_t keys, int64_t dim) {
  return std::max(queries, keys) > 256 ? 1 : row_grain(round_up(queries, kLanes) * keys * dim / 4);
}

// The tokens that attend to each other: a batch entry, or a stretch of a packed one.
struct Span {
  int64_t batch, first, length;
};

class Spans {
 public:
  Spans(In q, In k, In cu_seqlens) : q_(q), k_(k), bounds_(cu_seqlens) {}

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

  // Unpacked, keys may outnumber queries, and a group of query heads may share them.
  Span keys_of(Span span) const { return bounds_ ? span : Span{span.batch, 0, k_.size[2]}; }
  int64_t most_keys() const { return bounds_ ? longest() : k_.size[2]; }
  int64_t key_head(int64_t head) const { return head / (q_.size[1] / k_.size[1]); }

 private:
  In q_, k_, bounds_;
};

inline void list_keys(Span span, In key_mask, std::vector<int64_t>& keys) {
  keys.clear();
  keys.reserve(span.length);
  for (int64_t token = span.first; token < span.first + span.length; ++token) {
    if (!key_mask || *key_mask.at<uint8_t>(span.batch, token)) keys.push_back(token);
  }
}

constexpr int64_t kRowsAhead = 8;

// A head's rows lie a page or so apart, and the hardware does not fetch across pages.
template <class T>
MMK_INLINE void fetch_row(Head<T> head, int64_t token) {
  Prefetcher({head[token], 1, head.dim * int64_t{sizeof(T)}}, 1)();
}

// For sums over the head dimension: target[j] is the words of keys[j]. The last key repeats to fill
// a tile, which leaves the largest score as it is.
template <class T>
void pack_rows(Head<T> head, const std::vector<int64_t>& keys, float* target) {
  const int64_t words = head.dim / kPerWord<T>, count = keys.size();
  for (int64_t j = 0; j < round_up(count, kTileRows); ++j, target += words) {
    const T* row = head[keys[std::min(j, count - 1)]];
    fetch_row(head, keys[std::min(j + kRowsAhead, count - 1)]);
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
    for (int i = 0; i < kPerWord<T>; ++i) fetch_row(head, token_at(std::min(j + i + kRowsAhead, count - 1)));
    for_vectors(head.dim, [&](int64_t d, int lanes) MMK_LAMBDA_INLINE {
      store(target + d, load_words_down(first + d, second ? second + d : nullptr, lanes));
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
