// Takes the place of <immintrin.h>: the AVX-512 intrinsics that csrc/cpu/simd.h uses, as two AVX2 halves.
#pragma once

#include_next <immintrin.h>

#include <cstring>

namespace emulated {

template <class Whole, class Half>
inline Whole join(Half low, Half high) {
  const Half halves[] = {low, high};
  Whole whole;
  std::memcpy(&whole, halves, sizeof whole);
  return whole;
}

template <class Half, class Whole>
inline Half half(const Whole& whole, int index) {
  Half part;
  std::memcpy(&part, reinterpret_cast<const char*>(&whole) + index * sizeof part, sizeof part);
  return part;
}

// Intel's definition of VDPBF16PS: the odd pair's product is added first, then the even pair's.
inline __m256 pair_dot(__m256 total, __m256i a, __m256i b) {
  const auto odd = [](__m256i x) { return (__m256)_mm256_and_si256(x, _mm256_set1_epi32(0xffff0000)); };
  const auto even = [](__m256i x) { return (__m256)_mm256_slli_epi32(x, 16); };
  return _mm256_fmadd_ps(even(a), even(b), _mm256_fmadd_ps(odd(a), odd(b), total));
}

// Copies the 16-bit lanes that `mask` marks, and touches no other.
inline void copy_masked(void* target, const void* source, uint32_t mask) {
  for (int i = 0; i < 32; ++i) {
    if (mask >> i & 1) std::memcpy(static_cast<char*>(target) + 2 * i, static_cast<const char*>(source) + 2 * i, 2);
  }
}

inline __m512i load_masked(uint32_t mask, const void* source) {
  __m512i whole{};
  copy_masked(&whole, source, mask);
  return whole;
}

}  // namespace emulated

#define MMK_BOTH_HALVES(Whole, expression)             \
  [&] {                                                \
    const auto of = [&](int i) { return expression; }; \
    return emulated::join<Whole>(of(0), of(1));        \
  }()
#define MMK_HALF(Half, whole) emulated::half<Half>(whole, i)

#undef _mm512_cvtps_ph
#define _mm512_max_ps(a, b) MMK_BOTH_HALVES(__m512, _mm256_max_ps(MMK_HALF(__m256, a), MMK_HALF(__m256, b)))
#define _mm512_cvtepu16_epi32(x) MMK_BOTH_HALVES(__m512i, _mm256_cvtepu16_epi32(MMK_HALF(__m128i, x)))
#define _mm512_cvtph_ps(x) MMK_BOTH_HALVES(__m512, _mm256_cvtph_ps(MMK_HALF(__m128i, x)))
#define _mm512_cvtps_ph(x, mode) MMK_BOTH_HALVES(__m256i, _mm256_cvtps_ph(MMK_HALF(__m256, x), mode))
#define _mm512_maskz_loadu_epi16(mask, source) emulated::load_masked(mask, source)
#define _mm512_mask_storeu_epi16(target, mask, whole) emulated::copy_masked(target, &whole, mask)
#define _mm512_dpbf16_ps(total, a, b) \
  MMK_BOTH_HALVES(__m512, emulated::pair_dot(MMK_HALF(__m256, total), MMK_HALF(__m256i, a), MMK_HALF(__m256i, b)))
