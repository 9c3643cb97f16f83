// What routing adds around the library GEMM: the plan, a gather before it, and a scatter after it
// that applies RoPE and the output cast in the same pass.
#include "parallel.h"
#include "simd.h"

namespace mmk {
namespace {

// Calls f(From{}, To{}, i, row) for each i below `count`; row is rows[i], or i without `rows`.
template <class F>
void for_rows(In source, In rows, Out target, int64_t count, F f) {
  with_dtype(source.dtype, [&](auto from) {
    with_dtype(target.dtype, [&](auto to) {
      parallel_ranges(count, row_grain(source.size[1]), [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) f(from, to, i, rows ? *rows.at<int32_t>(i) : i);
      });
    });
  });
}

template <class From, class To>
void rotate_head(const From* source, To* target, const float* cos, const float* sin, int64_t half, bool transposed) {
  for_vectors(half, [&](int64_t i, int count) MMK_LAMBDA_INLINE {
    const Vec low = load(source + i, count), high = load(source + half + i, count);
    const Vec sin_low = load(sin + i, count), sin_high = load(sin + half + i, count);
    const Vec into_low = transposed ? sin_high : -sin_low;
    const Vec into_high = transposed ? -sin_low : sin_high;
    store(target + i, low * load(cos + i, count) + high * into_low, count);
    store(target + half + i, high * load(cos + half + i, count) + low * into_high, count);
  });
}

}  // namespace

// visual_mask [N] -> order [N], the text tokens and then the visual ones, and text_count [1]
void route(In visual_mask, Out order, Out text_count) {
  const uint8_t* visual = visual_mask.at<uint8_t>();
  const int32_t tokens = visual_mask.size[0];
  int32_t next[2] = {0, static_cast<int32_t>(std::count(visual, visual + tokens, 0))};
  *text_count.at<int32_t>() = next[1];
  for (int32_t i = 0; i < tokens; ++i) *order.at<int32_t>(next[visual[i] != 0]++) = i;
}

// gathered[i] = source[rows[i]]
void gather_rows(In source, In rows, Out gathered) {
  for_rows(source, rows, gathered, gathered.size[0], [&](auto from, auto to, int64_t i, int64_t row) {
    convert_row(source.at<decltype(from)>(row), gathered.at<decltype(to)>(i), source.size[1]);
  });
}

// scattered[rows[i]] = source[i]. With fp32 cos and sin [B, T, D], each head of D columns is rotated
// by the angles of the token it lands on; `transposed` applies the rotation's transpose.
void scatter_rows(In source, In rows, Out scattered, In cos, In sin, bool transposed) {
  const int64_t width = source.size[1], length = cos.size[1], head_dim = cos.size[2];
  for_rows(source, rows, scattered, source.size[0], [&](auto from, auto to, int64_t i, int64_t row) {
    const auto* input = source.at<decltype(from)>(i);
    auto* output = scattered.at<decltype(to)>(row);
    if (!cos) return convert_row(input, output, width);
    const int64_t b = row / length, t = row % length;
    for (int64_t head = 0; head < width; head += head_dim) {
      rotate_head(input + head, output + head, cos.at<float>(b, t), sin.at<float>(b, t), head_dim / 2, transposed);
    }
  });
}

}  // namespace mmk
