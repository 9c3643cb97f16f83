// Runs a barrier-free CUDA kernel on the host, one thread after another.
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline

static struct {
  unsigned x, y;
} blockIdx, blockDim, threadIdx;

#include SOURCE

extern "C" void launch(void (*kernel)(Job), unsigned blocks, unsigned across, unsigned down, Job** parameters) {
  blockDim = {across, down};
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (threadIdx.y = 0; threadIdx.y < down; ++threadIdx.y) {
      for (threadIdx.x = 0; threadIdx.x < across; ++threadIdx.x) kernel(**parameters);
    }
  }
}
