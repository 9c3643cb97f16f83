// LayerNorm of one fp32 row that is already in cache, or without `centers`, RMSNorm.
#pragma once

#include <cmath>

#include "memory.h"

namespace mmk {

// The mean over a row of term(offset, count), whose spare lanes must be zero.
template <class F>
MMK_INLINE float row_mean(int64_t length, F term) {
  Vec totals[4] = {};
  int64_t c = 0;
  for (; c + 4 * kLanes <= length; c += 4 * kLanes) {
    MMK_UNROLL
    for (int i = 0; i < 4; ++i) totals[i] += term(c + i * kLanes, kLanes);
  }
  for_vectors(length - c, [&](int64_t i, int count) MMK_LAMBDA_INLINE { totals[0] += term(c + i, count); });
  return sum_lanes(totals[0] + totals[1] + (totals[2] + totals[3])) / length;
}

// Subtracts the row's mean in place and returns 1 / its standard deviation.
inline float center(float* row, int64_t length, float eps, bool centers) {
  if (centers) {
    const float mean = row_mean(length, [&](int64_t c, int count) MMK_LAMBDA_INLINE { return load(row + c, count); });
    for_vectors(length,
                [&](int64_t c, int count) MMK_LAMBDA_INLINE { store(row + c, load(row + c, count) - mean, count); });
  }
  const float variance = row_mean(
      length, [&](int64_t c, int count) MMK_LAMBDA_INLINE { return load(row + c, count) * load(row + c, count); });
  return 1 / std::sqrt(variance + eps);
}

MMK_INLINE void add_to(float* total, Vec x, int count) { store(total, load(total, count) + x, count); }

// Replaces the norm's input in `row` by its gradient, and adds to the weight's and the bias's.
template <class T>
void norm_backward(float* row, const T* grad, const T* weight, int64_t length, float eps, float* grad_weight,
                   float* grad_bias, bool centers = true) {
  const float scale = center(row, length, eps, centers);
  const auto weighted = [&](int64_t c, int count)
                            MMK_LAMBDA_INLINE { return load(grad + c, count) * load(weight + c, count); };
  const float shift = centers ? row_mean(length, weighted) : 0;
  const float slope = scale * row_mean(length, [&](int64_t c, int count) MMK_LAMBDA_INLINE {
                        return weighted(c, count) * load(row + c, count);
                      });
  for_vectors(length, [&](int64_t c, int count) MMK_LAMBDA_INLINE {
    const Vec normed = load(row + c, count) * scale, incoming = load(grad + c, count);
    add_to(grad_weight + c, incoming * normed, count);
    add_to(grad_bias + c, incoming, count);
    store(row + c, (weighted(c, count) - shift - normed * slope) * scale, count);
  });
}

// `bias` may be null. Overwrites `row`.
template <class T>
void normalize(float* row, const T* weight, const T* bias, int64_t length, float eps, T* target, bool centers = true) {
  const float scale = center(row, length, eps, centers);
  for_vectors(length, [&](int64_t c, int count) MMK_LAMBDA_INLINE {
    const Vec normed = load(row + c, count) * scale;  // which Llama's RMSNorm rounds
    const Vec scaled = (centers ? normed : round_to<T>(normed)) * load(weight + c, count);
    store(target + c, bias ? scaled + load(bias + c, count) : scaled, count);
  });
}

}  // namespace mmk
