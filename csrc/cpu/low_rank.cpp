// The thin products of a low-rank adapter, in fp32. Each makes one pass over a wide tensor of any dtype, so that tensor
// is neither widened in memory nor transposed. `kept` is absent, or dropout's zeros and ones in its shape and dtype.
#include "parallel.h"
#include "tile.h"

namespace mmk {
namespace {

constexpr int64_t kBlockRows = 32, kBlockColumns = 192;  // widened, such a block stays in L1
constexpr int64_t kBlockPitch = kBlockColumns + 16;
static_assert(kBlockRows % kTileRows == 0 && kBlockColumns % kPanel == 0);

struct Block {
  int64_t row, rows, column, columns;
};

// The hardware does not follow so many short runs, so each block asks for the one below it.
template <class T>
MMK_INLINE void fetch_below(const Tensor& x, int64_t row, int64_t column, int64_t columns) {
  if (!x || row + kBlockRows >= x.size[0]) return;
  Prefetcher({x.at<T>(row + kBlockRows, column), 1, columns * int64_t{sizeof(T)}}, 1)();
}

// Whole tiles of rows and whole vectors are written, with zeros past the block's end.
template <class T>
void widen_block(const Tensor& x, const Tensor& kept, Block block, float* target, int64_t pitch) {
  for (int64_t t = 0; t < block.rows; ++t) {
    const T* const row = x.at<T>(block.row + t, block.column);
    const T* const keeps = kept ? kept.at<T>(block.row + t, block.column) : nullptr;
    for (const Tensor* each : {&x, &kept}) fetch_below<T>(*each, block.row + t, block.column, block.columns);
    for_vectors(block.columns, [=](int64_t c, int count) MMK_LAMBDA_INLINE {
      store(target + t * pitch + c, keeps ? load(row + c, count) * load(keeps + c, count) : load(row + c, count));
    });
  }
  std::fill(target + block.rows * pitch, target + round_up(block.rows, kTileRows) * pitch, 0.f);
}

// A factor [columns, depth] as panels [depth][kPanel], with a column in each lane.
class Panels {
 public:
  explicit Panels(const Tensor& factor) : depth_(factor.size[1]), floats_(round_up(factor.size[0], kPanel) * depth_) {
    for (int64_t first = 0; first < factor.size[0]; first += kPanel) {
      pack_matrix<float>(
          factor, std::min<int64_t>(kPanel, factor.size[0] - first), [=](int64_t lane) { return first + lane; },
          floats_ + first * depth_);
    }
  }

  const float* at(int64_t column, int64_t step = 0) const { return floats_ + column * depth_ + step * kPanel; }

 private:
  const int64_t depth_;
  Scratch floats_;
};

// totals[i][lane] (+)= the sum over s of a[i * a_row + s * a_step] * b[s * b_step + lane], for up to kPanel lanes
__attribute__((noinline)) void add_products(const float* a, int64_t a_row, int64_t a_step, int64_t rows, const float* b,
                                            int64_t b_step, int64_t lanes, int64_t steps, float* totals, int64_t pitch,
                                            bool is_first) {
  with_vectors(ceil_div(lanes, kLanes), [&](auto vectors) MMK_LAMBDA_INLINE {
    for (int64_t i = 0; i < rows; i += kTileRows) {
      Vec tile[kTileRows][vectors()];
      multiply<float>(tile, a + i * a_row, a_row, a_step, b, b_step, steps);
      add_tile(tile, totals + i * pitch, pitch, is_first);
    }
  });
}

}  // namespace

// hidden [M, R] = scale * (x * kept) [M, K] times factor [R, K]
void low_rank_down(InRows x, InRows kept, const Matrix& factor, float scale, OutRows hidden) {
  const int64_t depth = x.size[1], rank = factor.size[0], pitch = round_up(rank, kLanes);
  with_dtype(x.dtype, [&](auto element) {
    parallel_ranges(x.size[0], row_grain(depth), [&](int64_t begin, int64_t end) {
      const Panels panels(factor);
      const Scratch wide(kBlockRows * kBlockPitch), totals(kBlockRows * pitch);
      for (int64_t row = begin; row < end; row += kBlockRows) {
        const int64_t rows = std::min(kBlockRows, end - row);
        for (int64_t k = 0; k < depth; k += kBlockColumns) {
          const int64_t steps = std::min(kBlockColumns, depth - k);
          widen_block<decltype(element)>(x, kept, {row, rows, k, steps}, wide, kBlockPitch);
          for (int64_t r = 0; r < rank; r += kPanel) {
            add_products(wide, kBlockPitch, 1, rows, panels.at(r, k), kPanel, rank - r, steps, totals + r, pitch,
                         k == 0);
          }
        }
        for (int64_t t = 0; t < rows; ++t) {
          for_vectors(rank, [&](int64_t r, int count) MMK_LAMBDA_INLINE {
            store(hidden.at<float>(row + t, r), load(totals + t * pitch + r) * scale, count);
          });
        }
      }
    });
  });
}

// target [M, N] += kept * (hidden [M, R] times factor [N, R])
void low_rank_up(InRows hidden, const Matrix& factor, InRows kept, OutRows target) {
  const int64_t width = target.size[1], rank = factor.size[1], pitch = round_up(rank, kLanes);
  with_dtype(target.dtype, [&](auto element) {
    using T = decltype(element);
    parallel_ranges(target.size[0], row_grain(width), [&](int64_t begin, int64_t end) {
      const Panels panels(factor);
      const Scratch thin(kBlockRows * pitch), sums(kBlockRows * kBlockPitch);
      for (int64_t row = begin; row < end; row += kBlockRows) {
        const int64_t rows = std::min(kBlockRows, end - row);
        widen_block<float>(hidden, {}, {row, rows, 0, rank}, thin, pitch);
        for (int64_t n = 0; n < width; n += kBlockColumns) {
          const int64_t columns = std::min(kBlockColumns, width - n);
          for (int64_t c = 0; c < columns; c += kPanel) {
            add_products(thin, pitch, 1, rows, panels.at(n + c), kPanel, columns - c, rank, sums + c, kBlockPitch,
                         true);
          }
          for (int64_t t = 0; t < rows; ++t) {
            T* const out = target.at<T>(row + t, n);
            const T* const keeps = kept ? kept.at<T>(row + t, n) : nullptr;
            fetch_below<T>(target, row + t, n, columns);
            for_vectors(columns, [=, sum = sums + t * kBlockPitch](int64_t c, int count) MMK_LAMBDA_INLINE {
              const Vec update = keeps ? load(sum + c) * load(keeps + c, count) : load(sum + c);
              store(out + c, load(out + c, count) + update, count);
            });
          }
        }
      }
    });
  });
}

// grad [R, K] = the sum over rows of hidden [M, R] times (x * kept) [M, K]. Threads split the columns, so each sum has
// a fixed order.
void low_rank_grad(InRows hidden, InRows x, InRows kept, OutRows grad) {
  const int64_t tokens = x.size[0], width = x.size[1], rank = hidden.size[1];
  const int64_t pitch = round_up(rank, std::max(kLanes, kTileRows));
  with_dtype(x.dtype, [&](auto element) {
    parallel_ranges(ceil_div(width, kPanel), row_grain(tokens * kPanel), [&](int64_t begin, int64_t end) {
      const int64_t first = begin * kPanel, share = std::min(end * kPanel, width) - first;
      const int64_t totals_pitch = round_up(share, kPanel) + kLanes;
      const Scratch thin(kBlockRows * pitch), wide(kBlockRows * kBlockPitch), totals(pitch * totals_pitch);
      std::fill_n(static_cast<float*>(thin), kBlockRows * pitch, 0.f);
      for (int64_t row = 0; row < tokens; row += kBlockRows) {
        const int64_t rows = std::min(kBlockRows, tokens - row);
        widen_block<float>(hidden, {}, {row, rows, 0, rank}, thin, pitch);
        for (int64_t k = 0; k < share; k += kBlockColumns) {
          const int64_t columns = std::min(kBlockColumns, share - k);
          widen_block<decltype(element)>(x, kept, {row, rows, first + k, columns}, wide, kBlockPitch);
          for (int64_t c = 0; c < columns; c += kPanel) {
            add_products(thin, 1, pitch, rank, wide + c, kBlockPitch, columns - c, rows, totals + k + c, totals_pitch,
                         row == 0);
          }
        }
      }
      for (int64_t r = 0; r < rank; ++r) convert_row(totals + r * totals_pitch, grad.at<float>(r, first), share);
    });
  });
}

}  // namespace mmk
