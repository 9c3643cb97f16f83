// The CUDA driver API, as Triton's launchers and cuda-bindings use it. A launch is checked and counted, and does
// nothing. A function names its parameters only up to the last one that it uses.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "null.h"

// Read and set from Python; see __init__.py.
_Atomic long n_driver_launch;
void (*on_launch)(const char* name, unsigned blocks, void* stream, int device, void** parameters);

__thread size_t context;
static __thread size_t pushed_contexts[8];
static __thread int depth;

static int give(int* target, int value) {
  *target = value;
  return 0;
}

int cuDriverGetVersion(int* version) { return give(version, kCudaVersion); }
int cuDeviceGet(int* device, int index) { return give(device, index); }
int cuDeviceGetCount(int* count) { return give(count, device_count()); }
int cuDeviceGetAttribute(int* value, int attribute) { return give(value, device_attribute(attribute)); }
int cuCtxGetDevice(int* device) { return give(device, current_device()); }

int cuGetErrorString(int error, const char** text) {
  *text = cudaGetErrorString(error);
  return 0;
}

int cuPointerGetAttribute(uint64_t* device_address, int attribute, uint64_t address) {
  *device_address = address;
  return 0;
}

// Contexts

int cuDevicePrimaryCtxRetain(size_t* primary, int device) {
  *primary = device + 1;
  return 0;
}

int cuDevicePrimaryCtxGetState(int device, int* flags, int* is_active) { return give(flags, 0) | give(is_active, 1); }

int cuCtxGetCurrent(size_t* current) {
  *current = context;
  return 0;
}

int cuCtxSetCurrent(size_t next) {
  context = next;
  return 0;
}

int cuCtxPushCurrent_v2(size_t next) {
  pushed_contexts[depth++] = context;
  return cuCtxSetCurrent(next);
}

int cuCtxPopCurrent_v2(size_t* popped) {
  if (popped) *popped = context;
  return cuCtxSetCurrent(pushed_contexts[--depth]);
}

// Modules and launches. A module is only the context that it was loaded in.

typedef struct {
  char* name;
  size_t context;
} Function;

typedef struct {
  unsigned grid[3], block[3], shared;
  void* stream;
} LaunchConfig;

enum { kMaxThreadsAttribute = 0, kRegistersAttribute = 4 };

int cuModuleLoadData(size_t* module) {
  *module = context;
  return context ? 0 : kInvalidContext;
}

int cuModuleLoad(size_t* module) {
  *module = current_device() + 1;
  return 0;
}

int cuModuleGetFunction(Function** function, size_t module, const char* name) {
  *function = malloc(sizeof(Function));
  **function = (Function){strdup(name), module};
  return 0;
}

int cuFuncGetAttribute(int* value, int attribute) {
  return give(value, attribute == kMaxThreadsAttribute ? 1024 : attribute == kRegistersAttribute ? 32 : 0);
}

int cuLaunchKernelEx(const LaunchConfig* config, const Function* function, void** parameters) {
  ++n_driver_launch;
  if (function->context != (size_t)current_device() + 1) return kInvalidHandle;
  if (config->shared > (unsigned)shared_memory()) return kInvalidValue;
  if (on_launch) on_launch(function->name, config->grid[0], config->stream, current_device(), parameters);
  return enqueue(config->stream);
}

int cuLaunchKernel(const Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared, void* stream, void** parameters) {
  const LaunchConfig config = {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared, stream};
  return cuLaunchKernelEx(&config, function, parameters);
}

// Entry points by name. One that is not written here succeeds.

static int succeed(void) { return 0; }

static void* entry_point(const char* name) {
  Dl_info own;
  dladdr(succeed, &own);
  void* library = dlopen(own.dli_fname, RTLD_NOW);
  char versioned[256];
  snprintf(versioned, sizeof versioned, "%s_v2", name);
  void* found = dlsym(library, versioned);
  if (!found) found = dlsym(library, name);
  return found ? found : (void*)succeed;
}

// The real runtime, which other libraries link statically, gives up cleanly without the driver's private tables.
int cuGetExportTable(void** table) {
  *table = NULL;
  return kNotSupported;
}

int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags, int* status) {
  *function = strcmp(name, "cuGetExportTable") ? entry_point(name) : NULL;
  if (status) *status = 0;
  return *function ? 0 : kNotFound;
}

int cudaGetDriverEntryPointByVersion(const char* name, void** function, int version, uint64_t flags, int* status) {
  *function = entry_point(name);
  if (status) *status = 0;
  return 0;
}
