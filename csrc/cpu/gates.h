// The activations. Every kind is x * gate(x).
#pragma once

#include "parallel.h"
#include "simd.h"

namespace mmk {

struct Gate {
  Vec value, slope;
};

MMK_INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }

// sigmoid(z), given z and its derivative. The exponent is never positive, so nothing overflows.
MMK_INLINE Gate logistic(Vec z, Vec z_slope) {
  const Vec small = exp2<float>(magnitude(z) * -kLog2E), large = 1.f / (1.f + small);
  return {z < 0 ? small * large : large, small * large * large * z_slope};
}

// The normal distribution function. Its tail is exp(-x^2 / 2) times a minimax polynomial in 1 / (1 + 0.3 |x|).
MMK_INLINE Gate normal(Vec x) {
  constexpr float kTail[] = {3.242406214e-02f, -1.399737343e-01f, 1.682048246e-01f, -7.950129752e-03f,
                             9.651234753e-02f, 1.130379361e-01f,  1.178466898e-01f, 1.198980114e-01f};
  const Vec t = 1.f / (1.f + 0.3f * magnitude(x)), bell = exp2<float>(x * x * (-0.5f * kLog2E));
  Vec tail{};
  MMK_UNROLL
  for (const float coefficient : kTail) tail = (tail + coefficient) * t;
  tail *= bell;
  return {x < 0 ? tail : 1.f - tail, bell * 0.3989422804f};
}

// A gate is one long chain of dependent instructions. With a loop to itself, the CPU overlaps several of them.
constexpr int64_t kChunk = 256;

template <bool kBackward, class T, class MakeGate>
void activate_chunk(const T* x, const T* bias, const T* up, const T* grad, T* out, T* grad_up, int64_t length,
                    MakeGate make_gate) {
  Vec values[kChunk / kLanes], slopes[kChunk / kLanes];
  for_vectors(length, [&](int64_t c, int count) MMK_LAMBDA_INLINE {
    values[c / kLanes] = bias ? load(x + c, count) + load(bias + c, count) : load(x + c, count);
  });
  for (int64_t i = 0; i < ceil_div(length, kLanes); ++i) {
    const Gate gate = make_gate(values[i]);
    if constexpr (kBackward) slopes[i] = gate.value + values[i] * gate.slope;
    values[i] *= gate.value;
  }
  for_vectors(length, [&](int64_t c, int count) MMK_LAMBDA_INLINE {
    Vec result = values[c / kLanes];
    if constexpr (kBackward) {
      const Vec flow = load(grad + c, count);
      if (up) store(grad_up + c, flow * result, count);
      result = flow * slopes[c / kLanes];
    } else if (up) {
      result = round_to<T>(result);  // as two separate ops do
    }
    store(out + c, up ? result * load(up + c, count) : result, count);
  });
}

// Calls f with the gate of the activation that `kind` indexes in KINDS, in mmkernels/ops/activation/reference.py.
template <class F>
void with_gate(int kind, F f) {
  if (kind == 0) return f([](Vec v) MMK_LAMBDA_INLINE { return normal(v); });
  // GELU's tanh form, quick GELU and SiLU are all sigmoid(linear * x + cubic * x^3).
  const float linear = kind == 1 ? 1.5957691216f : kind == 2 ? 1.702f : 1.f, cubic = kind == 1 ? 0.0713548163f : 0.f;
  f([=](Vec v) MMK_LAMBDA_INLINE { return logistic(v * (linear + cubic * v * v), linear + 3 * cubic * v * v); });
}

}  // namespace mmk
