// What routing adds around the library GEMM: the plan, a gather before it, and a scatter after it
// that applies RoPE and the output cast in the same pass.
#include "parallel.h"
#include "rope.h"

namespace mmk {
namespace {

// Calls f(From{}, To{}, i, row) for each i below `count`; row is rows[i], or i without `rows`.
template <class F>
void for_rows(InRows source, In rows, OutRows target, int64_t count, F f) {
  with_dtype(source.dtype, [&](auto from) {
    with_dtype(target.dtype, [&](auto to) {
      parallel_ranges(count, row_grain(source.size[1]), [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) f(from, to, i, rows ? *rows.at<int32_t>(i) : i);
      });
    });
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

// The indices become addresses, so a forged plan must stop here.
void check_plan(In order, In text_count) {
  const int32_t tokens = order.size[0], texts = *text_count.at<int32_t>();
  std::vector<uint8_t> seen(tokens);
  bool valid = 0 <= texts && texts <= tokens;
  for (int32_t i = 0; valid && i < tokens; ++i) {
    const int32_t token = *order.at<int32_t>(i);
    valid = 0 <= token && token < tokens && !std::exchange(seen[token], 1);
  }
  if (!valid)
    throw std::invalid_argument("the plan does not list each token exactly once; make it with mmkernels.route");
}

// gathered[i] = source[rows[i]]
void gather_rows(InRows source, In rows, OutRows gathered) {
  for_rows(source, rows, gathered, gathered.size[0], [&](auto from, auto to, int64_t i, int64_t row) {
    convert_row(source.at<decltype(from)>(row), gathered.at<decltype(to)>(i), source.size[1]);
  });
}

// scattered[rows[i]] = source[i]. With cos and sin, each head is rotated by the angles of the token it lands on.
void scatter_rows(InRows source, In rows, OutRows scattered, In cos, In sin, bool transposed) {
  for_rows(source, rows, scattered, source.size[0], [&](auto from, auto to, int64_t i, int64_t row) {
    const auto* input = source.at<decltype(from)>(i);
    auto* output = scattered.at<decltype(to)>(row);
    if (!cos) return convert_row(input, output, source.size[1]);
    rotate_heads(input, output, source.size[1], cos, sin, row, transposed);
  });
}

}  // namespace mmk
