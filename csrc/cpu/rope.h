// Rotate-half RoPE on one token's heads.
#pragma once

#include "simd.h"

namespace mmk {

// cos and sin are fp32 [B or 1, T, D], and `token` counts through B * T. `transposed` applies the rotation's transpose.
template <class From, class To>
void rotate_heads(const From* source, To* target, int64_t width, In cos_table, In sin_table, int64_t token,
                  bool transposed) {
  const int64_t length = cos_table.size[1], half = cos_table.size[2] / 2;
  const int64_t batch = cos_table.size[0] == 1 ? 0 : token / length;
  const float *cos = cos_table.at<float>(batch, token % length), *sin = sin_table.at<float>(batch, token % length);
  for (const From* end = source + width; source < end; source += 2 * half, target += 2 * half) {
    for_vectors(half, [&](int64_t i, int count) MMK_LAMBDA_INLINE {
      const Vec low = load(source + i, count), high = load(source + half + i, count);
      const Vec sin_low = load(sin + i, count), sin_high = load(sin + half + i, count);
      const Vec into_low = transposed ? sin_high : -sin_low;
      const Vec into_high = transposed ? -sin_low : sin_high;
      store(target + i, low * load(cos + i, count) + high * into_low, count);
      store(target + half + i, high * load(cos + half + i, count) + low * into_high, count);
    });
  }
}

}  // namespace mmk
