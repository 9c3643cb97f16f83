// The properties of the chip that the null GPU claims to be.
#include <stdlib.h>
#include <string.h>

#include "driver_types.h"
#include "null.h"

static const size_t kMemory = 80ul << 30;

static int setting(const char* name, int otherwise) {
  const char* text = getenv(name);
  return text ? atoi(text) : otherwise;
}

int capability(void) { return setting("NULL_SM", 90); }

int device_count(void) { return setting("NULL_DEVICES", 1); }

int shared_memory(void) {
  switch (capability()) {
    case 75:
      return 65536;
    case 80:
      return 166912;
    case 90:
    case 100:
      return 232448;
    default:
      return 101376;
  }
}

static int multiprocessors(void) {
  switch (capability()) {
    case 80:
      return 108;
    case 90:
      return 132;
    case 100:
      return 148;
    default:
      return 128;
  }
}

int device_attribute(int attribute) {
  const int values[] = {
      [cudaDevAttrComputeCapabilityMajor] = capability() / 10,
      [cudaDevAttrComputeCapabilityMinor] = capability() % 10,
      [cudaDevAttrMultiProcessorCount] = multiprocessors(),
      [cudaDevAttrMaxSharedMemoryPerBlock] = 49152,
      [cudaDevAttrMaxSharedMemoryPerBlockOptin] = shared_memory(),
      [cudaDevAttrMaxSharedMemoryPerMultiprocessor] = shared_memory() + 1024,
      [cudaDevAttrWarpSize] = 32,
      [cudaDevAttrMaxRegistersPerBlock] = 65536,
      [cudaDevAttrMaxRegistersPerMultiprocessor] = 65536,
      [cudaDevAttrMaxThreadsPerBlock] = 1024,
      [cudaDevAttrMaxThreadsPerMultiProcessor] = 2048,
      [cudaDevAttrMaxGridDimX] = 2147483647,
      [cudaDevAttrMaxGridDimY] = 65535,
      [cudaDevAttrMaxGridDimZ] = 65535,
      [cudaDevAttrClockRate] = 1980000,
      [cudaDevAttrMemoryClockRate] = 2619000,
      [cudaDevAttrGlobalMemoryBusWidth] = 5120,
  };
  const bool is_listed = (size_t)attribute < sizeof values / sizeof *values;
  if (attribute == cudaDevAttrComputeCapabilityMinor) return values[attribute];  // the one that may be 0
  return is_listed && values[attribute] ? values[attribute] : 1;
}

int cudaDeviceGetAttribute(int* value, int attribute, int device) {
  *value = device_attribute(attribute);
  return 0;
}

int cudaGetDeviceProperties(struct cudaDeviceProp* properties, int device) {
  *properties = (struct cudaDeviceProp){
      .name = "NVIDIA H100 (null)",
      .major = capability() / 10,
      .minor = capability() % 10,
      .totalGlobalMem = kMemory,
      .sharedMemPerBlock = device_attribute(cudaDevAttrMaxSharedMemoryPerBlock),
      .sharedMemPerBlockOptin = shared_memory(),
      .sharedMemPerMultiprocessor = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
      .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536,
      .warpSize = 32,
      .maxThreadsPerBlock = 1024,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {2147483647, 65535, 65535},
      .multiProcessorCount = multiprocessors(),
      .maxThreadsPerMultiProcessor = 2048,
      .l2CacheSize = 50 << 20,
      .maxBlocksPerMultiProcessor = 32,
      .memoryBusWidth = 5120,
  };
  return 0;
}

int cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  *free_bytes = *total_bytes = kMemory;
  return 0;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes* attributes, void* function) {
  *attributes = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024,
      .ptxVersion = capability(),
      .binaryVersion = capability(),
      .numRegs = 32,
      .maxDynamicSharedSizeBytes = shared_memory(),
  };
  return 0;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) {
  *blocks = 2;
  return 0;
}
