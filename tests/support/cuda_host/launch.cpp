// Runs a CUDA kernel on the host, one block after another.
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

#include "block.h"
#include SOURCE

// False if a block's threads came to wait for each other for ever.
extern "C" bool launch(void (*kernel)(Job), unsigned blocks, unsigned across, unsigned down, unsigned shared_bytes,
                       void** parameters) {
  Job job;
  std::memcpy(&job, *parameters, sizeof job);
  gridDim = {blocks, 1}, blockDim = {across, down};
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    if (!host::run_block([&] { kernel(job); }, shared_bytes)) return false;
  }
  return true;
}
