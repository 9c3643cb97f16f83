// Which input cells each merged token averages. Shared by the CPU and CUDA kernels, so it includes
// nothing: NVRTC has no standard library.
#pragma once

#ifdef __CUDACC__
#define MMK_SHARED __device__ __forceinline__
#else
#define MMK_SHARED inline
#endif

namespace mmk {

// Consecutive grids of one size. A run ends where the next one starts.
struct GridRun {
  long long first_cell;   // token index of the first grid's first cell in the input
  long long first_token;  // index of its first merged token in the output
  int height, width;
};

struct Window {
  long long first_cell;  // top-left cell; cell (r, c) is at first_cell + r * pitch + c
  int pitch;
  int rows, cols;  // smaller than the nominal window at the bottom and right edges
};

MMK_SHARED Window locate_window(const GridRun* runs, int run_count, long long token, int window_height,
                                int window_width) {
  int low = 0;
  for (int high = run_count; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (runs[middle].first_token <= token) {
      low = middle;
    } else {
      high = middle;
    }
  }
  const GridRun run = runs[low];
  const int across = (run.width - 1) / window_width + 1;
  const int per_grid = ((run.height - 1) / window_height + 1) * across;
  const long long grid = (token - run.first_token) / per_grid;
  const int inside = static_cast<int>(token - run.first_token - grid * per_grid);
  const int top = inside / across * window_height;
  const int left = inside % across * window_width;
  return {run.first_cell + (grid * run.height + top) * run.width + left, run.width,
          run.height - top < window_height ? run.height - top : window_height,
          run.width - left < window_width ? run.width - left : window_width};
}

}  // namespace mmk
