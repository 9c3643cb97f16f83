// One token's attention over a span of cached keys, for the query heads that share them. Spans are combined later.
#pragma once

#include <limits>

#include "dots.h"
#include "layer_norm.h"

namespace mmk {

constexpr int64_t kKeysAtOnce = 128;

// What one query head has gathered from one span. `sums` is followed by the rest of the head's channels.
struct Partial {
  float top, total;  // the largest score, in powers of two, and the sum of 2^(score - top)
  float* sums() { return &total + 1; }

  static constexpr int64_t floats(int64_t head_dim) { return 2 + head_dim; }
  static Partial& at(float* partials, int64_t index, int64_t head_dim) {
    return *reinterpret_cast<Partial*>(partials + index * floats(head_dim));
  }
};

// Turns scores into weights, and rescales what the head has gathered so far to their new largest.
inline void weigh_scores(float* scores, int64_t count, const bool* is_seen, Partial& head, int64_t head_dim) {
  float top = head.top;
  for (int64_t i = 0; i < count; ++i) {
    if (is_seen && !is_seen[i]) scores[i] = -std::numeric_limits<float>::infinity();
    top = std::max(top, scores[i]);
  }
  for_vectors(
      count, [&](int64_t i, int n) MMK_LAMBDA_INLINE { store(scores + i, exp2<float>(load(scores + i, n) - top), n); });
  const float decay = std::exp2(head.top - top);
  Vec total{};
  for_vectors(count, [&](int64_t i, int n) MMK_LAMBDA_INLINE { total += load(scores + i, n); });
  head.top = top, head.total = head.total * decay + sum_lanes(total);
  for (int64_t c = 0; c < head_dim; ++c) head.sums()[c] *= decay;
}

// Adds weights . values to kVectors vectors of channels, from `channel` on, in each of kHeads heads.
template <int kHeads, int kVectors, class T>
MMK_INLINE void add_values(const float* weights, const T* values, int64_t count, int64_t head_dim, int64_t channel,
                           int lanes, float* partials) {
  Vec totals[kHeads][kVectors] = {};
  for (int64_t i = 0; i < count; ++i) {
    MMK_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vec value = load(values + i * head_dim + channel + v * kLanes, lanes);
      MMK_UNROLL
      for (int h = 0; h < kHeads; ++h) totals[h][v] += value * weights[h * kKeysAtOnce + i];
    }
  }
  MMK_UNROLL
  for (int h = 0; h < kHeads; ++h) {
    float* const sums = Partial::at(partials, h, head_dim).sums() + channel;
    MMK_UNROLL
    for (int v = 0; v < kVectors; ++v) add_to(sums + v * kLanes, totals[h][v], lanes);
  }
}

// queries [heads, D], already scaled, and keys and values [length, D] -> one Partial for each head. `is_seen` may be
// null, and `scores` has room for [heads, kKeysAtOnce].
template <class T>
void attend_span(const float* queries, int64_t heads, int64_t head_dim, const T* keys, const T* values,
                 const bool* is_seen, int64_t length, float* scores, float* partials) {
  std::fill_n(partials, heads * Partial::floats(head_dim), 0.f);
  for (int64_t h = 0; h < heads; ++h) Partial::at(partials, h, head_dim).top = std::numeric_limits<float>::lowest();
  for (int64_t start = 0; start < length; start += kKeysAtOnce) {
    const int64_t count = std::min(kKeysAtOnce, length - start);
    const T* const block = values + start * head_dim;
    dot_block(queries, heads, head_dim, keys + start * head_dim, count, head_dim, scores, kKeysAtOnce);
    fetch_streams(block, count, head_dim, kKeysAtOnce * head_dim);
    for (int64_t h = 0; h < heads; ++h) {
      weigh_scores(scores + h * kKeysAtOnce, count, is_seen ? is_seen + start : nullptr,
                   Partial::at(partials, h, head_dim), head_dim);
    }
    for (int64_t h = 0; h < heads; h += 3) {
      with_vectors(heads - h, [&](auto group) {
        const float* const weights = scores + h * kKeysAtOnce;
        float* const own = partials + h * Partial::floats(head_dim);
        int64_t c = 0;
        for (; c + 4 * kLanes <= head_dim; c += 4 * kLanes) {
          add_values<group(), 4>(weights, block, count, head_dim, c, kLanes, own);
        }
        for_vectors(head_dim - c, [&](int64_t rest, int lanes) MMK_LAMBDA_INLINE {
          add_values<group(), 1>(weights, block, count, head_dim, c + rest, lanes, own);
        });
      });
    }
  }
}

// One head's result from its Partials, which are `step` Partials apart. A head that saw no key gives zeros.
inline void combine_spans(float* partials, int64_t spans, int64_t step, int64_t head_dim, float* out) {
  float top = std::numeric_limits<float>::lowest(), total = 0;
  for (int64_t s = 0; s < spans; ++s) top = std::max(top, Partial::at(partials, s * step, head_dim).top);
  std::fill_n(out, head_dim, 0.f);
  for (int64_t s = 0; s < spans; ++s) {
    Partial& span = Partial::at(partials, s * step, head_dim);
    const float share = std::exp2(span.top - top);
    total += span.total * share;
    for (int64_t c = 0; c < head_dim; ++c) out[c] += span.sums()[c] * share;
  }
  const float scale = total == 0 ? 0 : 1 / total;
  for (int64_t c = 0; c < head_dim; ++c) out[c] *= scale;
}

}  // namespace mmk
