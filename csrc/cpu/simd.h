// One vector type for every instruction set, on the compiler's vector extensions. All intrinsics in
// the project are in this file. CMake defines MMK_AVX2, MMK_AVX512 and MMK_AVX512_BF16 per build.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <type_traits>
#include <utility>

#include "../kernels.h"

#if defined(MMK_AVX2) || defined(MMK_AVX512)
#include <immintrin.h>
#endif

#define MMK_INLINE inline __attribute__((always_inline))
#define MMK_LAMBDA_INLINE __attribute__((always_inline))
#define MMK_UNROLL _Pragma("GCC unroll 16")

namespace mmk {

#if defined(MMK_AVX512)
constexpr int kLanes = 16;
#elif defined(MMK_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// Calls f with a value of the element type that `dtype` names.
template <class F>
void with_dtype(DType dtype, F f) {
  switch (dtype) {
    case DType::kFloat32:
      return f(float{});
    case DType::kFloat16:
      return f(Half{});
    case DType::kBFloat16:
      return f(BFloat16{});
    default:
      throw std::invalid_argument("the CPU kernels take float32, float16 and bfloat16");
  }
}

// Subtracting zero, unlike adding it, changes no value, so it folds to a broadcast.
MMK_INLINE Vec splat(float x) { return x - Vec{}; }

// Returns b where either is NaN.
MMK_INLINE Vec max(Vec a, Vec b) {
#if defined(MMK_AVX512)
  return (Vec)_mm512_max_ps((__m512)a, (__m512)b);
#elif defined(MMK_AVX2)
  return (Vec)_mm256_max_ps((__m256)a, (__m256)b);
#else
  return a > b ? a : b;
#endif
}

MMK_INLINE Bits widen(Shorts x) {
#if defined(MMK_AVX512)
  return (Bits)_mm512_cvtepu16_epi32((__m256i)x);
#elif defined(MMK_AVX2)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)x);
#else
  return __builtin_convertvector(x, Bits);
#endif
}

// Every lane must fit 16 bits.
MMK_INLINE Shorts narrow(Bits x) {
#if defined(MMK_AVX2)
  return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
#else
  return __builtin_convertvector(x, Shorts);
#endif
}

MMK_INLINE Vec decode(Vec x, float) { return x; }
MMK_INLINE Vec encode(Vec x, float) { return x; }

MMK_INLINE Vec decode(Shorts x, BFloat16) { return (Vec)(widen(x) << 16); }

// The nearest bfloat16, ties to even, in each lane's low half.
MMK_INLINE Bits rounded_bits(Vec x) {
  const Bits bits = (Bits)x;
  return x == x ? (bits + 0x7fff + ((bits >> 16) & 1)) >> 16 : Bits{} + 0x7fc0;
}

MMK_INLINE Shorts encode(Vec x, BFloat16) { return narrow(rounded_bits(x)); }

MMK_INLINE Vec decode(Shorts x, Half) {
#if defined(MMK_AVX512)
  return (Vec)_mm512_cvtph_ps((__m256i)x);
#elif defined(MMK_AVX2)
  return (Vec)_mm256_cvtph_ps((__m128i)x);
#else
  const Bits bits = widen(x), exponent = bits & 0x7c00, magnitude = (bits & 0x7fff) << 13;
  const Bits subnormal = (Bits)((Vec)(magnitude + (113 << 23)) - 0x1p-14f);
  const Bits finite = exponent == 0 ? subnormal : magnitude + (112 << 23);
  return (Vec)((exponent == 0x7c00 ? magnitude | 0x7f800000 : finite) | (bits & 0x8000) << 16);
#endif
}

MMK_INLINE Shorts encode(Vec x, Half) {
#if defined(MMK_AVX512)
  return (Shorts)_mm512_cvtps_ph((__m512)x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(MMK_AVX2)
  return (Shorts)_mm256_cvtps_ph((__m256)x, _MM_FROUND_TO_NEAREST_INT);
#else
  const Bits magnitude = (Bits)x & 0x7fffffff;
  // Adding 0.5 leaves a subnormal's rounded mantissa in the low bits.
  const Bits subnormal = (Bits)((Vec)magnitude + 0.5f) - (126 << 23);
  const Bits normal = (magnitude - (112 << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  Bits bits = magnitude < (113 << 23) ? subnormal : normal;
  bits = magnitude >= (143 << 23) ? Bits{} + 0x7c00 : bits;
  bits = magnitude > 0x7f800000 ? Bits{} + 0x7e00 : bits;
  return narrow(bits | ((Bits)x >> 16 & 0x8000));
#endif
}

template <class T>
MMK_INLINE Vec round_to(Vec x) {
  if constexpr (std::is_same_v<T, BFloat16>) return (Vec)(rounded_bits(x) << 16);
  return decode(encode(x, T{}), T{});
}

// The rest of the result is zero.
template <class Raw>
MMK_INLINE Raw load_bytes(const void* source, int bytes) {
  Raw raw{};
#if defined(MMK_AVX512)
  if (!__builtin_constant_p(bytes)) {
    const __m512i masked = _mm512_maskz_loadu_epi16((uint64_t{1} << bytes / 2) - 1, source);
    std::memcpy(&raw, &masked, sizeof raw);
    return raw;
  }
#endif
  std::memcpy(&raw, source, bytes);
  return raw;
}

template <class Raw>
MMK_INLINE void store_bytes(void* target, Raw raw, int bytes) {
#if defined(MMK_AVX512)
  if (!__builtin_constant_p(bytes)) {
    __m512i whole{};
    std::memcpy(&whole, &raw, sizeof raw);
    return _mm512_mask_storeu_epi16(target, (uint64_t{1} << bytes / 2) - 1, whole);
  }
#endif
  std::memcpy(target, &raw, bytes);
}

// Reads `count` elements as floats; the other lanes are zero.
template <class T>
MMK_INLINE Vec load(const T* source, int count = kLanes) {
  return decode(load_bytes<decltype(encode(Vec{}, T{}))>(source, count * sizeof(T)), T{});
}

template <class T>
MMK_INLINE void store(T* target, Vec x, int count = kLanes) {
  store_bytes(target, encode(x, T{}), count * sizeof(T));
}

// Calls f(offset, count) for each vector of a row. Only the last call has a run-time count.
template <class F>
MMK_INLINE void for_vectors(int64_t length, F f) {
  int64_t offset = 0;
  for (; offset + kLanes <= length; offset += kLanes) f(offset, kLanes);
  if (offset < length) f(offset, static_cast<int>(length - offset));
}

template <class From, class To>
MMK_INLINE void convert_row(const From* source, To* target, int64_t length) {
  if constexpr (std::is_same_v<From, To>) {
    std::memcpy(target, source, length * sizeof(To));
  } else {
    for_vectors(length,
                [&](int64_t i, int count) MMK_LAMBDA_INLINE { store(target + i, load(source + i, count), count); });
  }
}

// For a loop that waits: leaves the core's units to its other thread.
MMK_INLINE void spin_pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

constexpr float kLog2E = 1.4426950408889634f;

// 2^x for x <= 0, exactly 1 at 0 and exactly 0 below -126.5. Each polynomial is the shortest minimax fit
// on [-0.5, 0.5] whose relative error, noted beside it, is below T's rounding.
template <class T>
MMK_INLINE Vec exp2(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves the biased exponent in the low bits
  x = max(splat(-127), x);
  const Vec rounded = x + kRounder;
  const Vec f = x - (rounded - kRounder);
  Vec p;
  if constexpr (std::is_same_v<T, BFloat16>) {
    p = (5.500893088e-2f * f + 2.422109693e-1f) * f + 6.932829283e-1f;  // 1.0e-4
  } else if constexpr (std::is_same_v<T, Half>) {
    p = ((9.582853221e-3f * f + 5.590642621e-2f) * f + 2.402409862e-1f) * f + 6.931241932e-1f;  // 2.8e-6
  } else {
    p = ((1.326472721e-3f * f + 9.671512812e-3f) * f + 5.550733745e-2f) * f + 2.402224208e-1f;
    p = p * f + 6.931469776e-1f;  // 9.1e-8
  }
  return (p * f + 1.f) * (Vec)((Bits)rounded << 23);
}

// Lane i of the result is lane Pick::from(i) of a and b side by side.
template <class Pick, int... kLane>
MMK_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::from(kLane)...);
#else
  return __builtin_shuffle(a, b, Bits{Pick::from(kLane)...});
#endif
}

template <int kGap>
struct Across {
  static constexpr uint32_t from(int lane) { return lane ^ kGap; }
};

template <int kGap = kLanes / 2>
MMK_INLINE float sum_lanes(Vec x) {
  x += shuffle<Across<kGap>>(x, x, std::make_integer_sequence<int, kLanes>{});
  if constexpr (kGap > 1) return sum_lanes<kGap / 2>(x);
  return x[0];
}

// One round of a transpose, between rows kGap apart. The first two rounds interleave within each four lanes and the
// later ones move whole fours, since each of those is one instruction.
template <int kGap, bool kUpper>
struct TransposeRound {
  static constexpr uint32_t from(int lane) {
    if (kGap < 4) return lane / 4 * 4 + 2 * kUpper + lane % 4 / 2 + lane % 2 * kLanes;
    return (lane & kGap ? kLanes + lane - kGap : lane) + kUpper * kGap;
  }
};

template <int kGap = 2>
MMK_INLINE void transpose(Vec (&rows)[kLanes]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
  MMK_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i & kGap) continue;
    const Vec a = rows[i], b = rows[i + kGap];
    rows[i] = shuffle<TransposeRound<kGap, false>>(a, b, lanes);
    rows[i + kGap] = shuffle<TransposeRound<kGap, true>>(a, b, lanes);
  }
  constexpr int kNext = kGap == 2 ? 1 : kGap == 1 ? 4 : 2 * kGap;
  if constexpr (kNext < kLanes) transpose<kNext>(rows);
}

#if defined(MMK_AVX512_BF16)
constexpr bool kHasPairDot = true;

// Each lane of a and b holds two bfloat16 values; adds both products to the lane of `total`.
MMK_INLINE Vec pair_dot(Vec total, Vec a, Vec b) {
  return (Vec)_mm512_dpbf16_ps((__m512)total, (__m512bh)a, (__m512bh)b);
}
#else
constexpr bool kHasPairDot = false;
Vec pair_dot(Vec total, Vec a, Vec b);  // named only in discarded branches
#endif

}  // namespace mmk
