// A linear layer on few rows, such as the text tokens of a prompt that is mostly image. Only the rows are repacked. The
// weight is read once, in order, and a 16-bit weight is widened a few rows at a time in cache.
#include "parallel.h"
#include "tile.h"

namespace mmk {
namespace {

constexpr int64_t kOutputs = 48;  // a task's share of the weight's rows
constexpr int64_t kDepth = 256;   // a panel this deep stays in L1

// totals[i][lane] += the sum over k of weights[i][k] * panel[k][lane]
template <int kVectors>
__attribute__((noinline)) void add_block(const float* weights, const float* panel, int64_t depth, float* totals) {
  for (int64_t i = 0; i < kOutputs; i += kTileRows) {
    Vec tile[kTileRows][kVectors];
    multiply<float>(tile, weights + i * kDepth, kDepth, 1, panel, kPanel, depth);
    add_tile(tile, totals + i * kPanel, kPanel);
  }
}

}  // namespace

// fp32 x [M, K], weight [N, K] and bias [N] of any one dtype -> fp32 out [M, N]
void short_linear(In x, In weight, In bias, Out out) {
  const int64_t rows = x.size[0], depth = x.size[1], width = weight.size[0], panels = ceil_div(rows, kPanel);
  const auto in_panel = [&](int64_t p) { return std::min<int64_t>(kPanel, rows - p * kPanel); };
  const Scratch packed(panels * depth * kPanel);
  parallel_ranges(panels, row_grain(depth * kPanel), [&](int64_t begin, int64_t end) {
    for (int64_t p = begin; p < end; ++p) {
      pack_panel<float>({x.at<float>(), x.stride[0], depth}, p * kPanel, in_panel(p), packed + p * depth * kPanel);
    }
  });

  with_dtype(weight.dtype, [&](auto element) {
    using T = decltype(element);
    parallel_tasks(ceil_div(width, kOutputs), [&] {
      return [&, block = Scratch(kOutputs * kDepth), totals = Scratch(panels * kOutputs * kPanel)](int64_t task) {
        const int64_t first = task * kOutputs, count = std::min(kOutputs, width - first);
        const auto output = [&](int64_t i) { return first + std::min(i, count - 1); };  // the last one fills the block
        for (int64_t i = 0; i < panels * kOutputs; ++i) {
          std::fill_n(totals + i * kPanel, kPanel, bias ? load(bias.at<T>(output(i % kOutputs)), 1)[0] : 0.f);
        }
        for (int64_t k = 0; k < depth; k += kDepth) {
          const int64_t part = std::min(kDepth, depth - k);
          for (int64_t i = 0; i < kOutputs; ++i) convert_row(weight.at<T>(output(i), k), block + i * kDepth, part);
          for (int64_t p = 0; p < panels; ++p) {
            with_vectors(ceil_div(in_panel(p), kLanes), [&](auto vectors) {
              add_block<vectors()>(block, packed + (p * depth + k) * kPanel, part, totals + p * kOutputs * kPanel);
            });
          }
        }
        const Vec ones[] = {splat(1), splat(1), splat(1)};
        for (int64_t p = 0; p < panels; ++p) {
          const Head<float> target{out.at<float>(0, first), out.stride[0], count};
          unpack_panel(totals + p * kOutputs * kPanel, ones, target, p * kPanel, in_panel(p));
        }
      };
    });
  });
}

}  // namespace mmk
