// The CUDA runtime and cuBLAS, with kernels that do nothing. Device memory is host memory that is never touched, but
// for small copies. A function names its parameters only up to the last one that it uses.
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "driver_types.h"
#include "null.h"

// Read from Python; see __init__.py.
_Atomic long n_launch, n_gemm, n_graph_launch, n_sync, n_capture, n_illegal;

static __thread int last_error;

static int fail(int error) { return last_error = error; }

static int give(int* target, int value) {
  *target = value;
  return 0;
}

static int new_handle(void** handle) {
  *handle = malloc(8);
  return 0;
}

// Devices and errors

int cudaGetDeviceCount(int* count) { return give(count, device_count()); }
int cudaGetDevice(int* device) { return give(device, current_device()); }
int cudaDriverGetVersion(int* version) { return give(version, kCudaVersion); }
int cudaRuntimeGetVersion(int* version) { return give(version, kCudaVersion); }
int cudaPeekAtLastError(void) { return last_error; }
const char* cudaGetErrorName(int error) { return "cudaError"; }

int cudaSetDevice(int device) {
  context = device + 1;
  return 0;
}

int cudaGetLastError(void) {
  const int error = last_error;
  last_error = 0;
  return error;
}

const char* cudaGetErrorString(int error) {
  if (error == kIllegalInCapture) return "operation not permitted when stream is capturing";
  if (error == kCaptureInvalidated) return "operation failed due to a previous error during capture";
  return "an error on the null GPU";
}

// Streams and capture

enum { kMaxStreams = 4096, kSpecialStreams = 16 };

typedef struct {
  bool is_capturing, is_invalidated;
  unsigned long long capture_id;
} Stream;

static Stream streams[kMaxStreams];
static _Atomic long streams_made = kSpecialStreams;
static _Atomic int open_captures;
static __thread int capture_mode;

static Stream* stream_of(void* handle) { return &streams[(uintptr_t)handle % kMaxStreams]; }

int enqueue(void* stream) {
  return stream_of(stream)->is_capturing && stream_of(stream)->is_invalidated ? fail(kCaptureInvalidated) : 0;
}

static int break_capture(const char* call, Stream* stream) {
  fprintf(stderr, "null GPU: %s during capture\n", call);
  ++n_illegal;
  stream->is_invalidated = true;
  return fail(kIllegalInCapture);
}

int cudaStreamCreate(void** stream) {
  *stream = (void*)(kSpecialStreams * kMaxStreams + ++streams_made);  // torch reads the low bits of small handles
  return 0;
}
int cudaStreamCreateWithFlags(void** stream) { return cudaStreamCreate(stream); }
int cudaStreamCreateWithPriority(void** stream) { return cudaStreamCreate(stream); }
int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return give(least, 0) | give(greatest, -5); }

int cudaStreamSynchronize(void* stream) {
  ++n_sync;
  return stream_of(stream)->is_capturing ? break_capture(__func__, stream_of(stream)) : 0;
}

int cudaDeviceSynchronize(void) {
  ++n_sync;
  for (int i = 0; open_captures && i < kMaxStreams; ++i)
    if (streams[i].is_capturing) return break_capture(__func__, &streams[i]);
  return 0;
}

int cudaStreamBeginCapture(void* stream) {
  if (stream_of(stream)->is_capturing) return fail(kIllegalState);
  *stream_of(stream) = (Stream){.is_capturing = true, .capture_id = ++n_capture};
  ++open_captures;
  return 0;
}

int cudaStreamEndCapture(void* stream, void** graph) {
  stream_of(stream)->is_capturing = false;
  --open_captures;
  *graph = NULL;
  return stream_of(stream)->is_invalidated ? fail(kCaptureInvalidated) : new_handle(graph);
}

int cudaStreamIsCapturing(void* stream, int* status) {
  if (!stream_of(stream)->is_capturing) return give(status, cudaStreamCaptureStatusNone);
  const bool is_invalidated = stream_of(stream)->is_invalidated;
  return give(status, is_invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive);
}

int cudaStreamGetCaptureInfo(void* stream, int* status, unsigned long long* id, void** graph, void** dependencies,
                             void** edges, size_t* dependency_count) {
  if (id) *id = stream_of(stream)->capture_id;
  if (graph) *graph = stream_of(stream);
  if (dependency_count) *dependency_count = 0;
  return cudaStreamIsCapturing(stream, status);
}

int cudaThreadExchangeStreamCaptureMode(int* mode) {
  const int previous = capture_mode;
  capture_mode = *mode;
  return give(mode, previous);
}

int cudaGraphGetNodes(void* graph, void* nodes, size_t* count) {
  *count = 1;
  return 0;
}

int cudaGraphInstantiateWithFlags(void** executable) { return new_handle(executable); }

int cudaGraphLaunch(void) {
  ++n_graph_launch;
  return 0;
}

int cudaEventCreate(void** event) { return new_handle(event); }
int cudaEventCreateWithFlags(void** event) { return new_handle(event); }

int cudaEventElapsedTime(float* milliseconds) {
  *milliseconds = 1;
  return 0;
}

// Memory

enum { kMaxBlocks = 65536, kLargestRealCopy = 65536 };

static struct {
  char* start;
  size_t size;
} blocks[kMaxBlocks];
static int block_count;
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

int cudaMalloc(void** address, size_t size) {
  cudaSetDevice(current_device());  // the real runtime makes a context at its first use
  *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) return kOutOfMemory;
  pthread_mutex_lock(&blocks_lock);
  blocks[block_count].start = *address;
  blocks[block_count++].size = size;
  pthread_mutex_unlock(&blocks_lock);
  return 0;
}

// The index of the block that holds this address, or -1. The caller holds the lock.
static int find_block(const char* address) {
  for (int i = 0; i < block_count; ++i)
    if (blocks[i].start <= address && address < blocks[i].start + blocks[i].size) return i;
  return -1;
}

int cudaFree(void* address) {
  pthread_mutex_lock(&blocks_lock);
  const int index = find_block(address);
  if (index >= 0) {
    munmap(address, blocks[index].size);
    blocks[index] = blocks[--block_count];
  }
  pthread_mutex_unlock(&blocks_lock);
  return 0;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes* attributes, void* address) {
  pthread_mutex_lock(&blocks_lock);
  const bool is_on_device = find_block(address) >= 0;
  pthread_mutex_unlock(&blocks_lock);
  memset(attributes, 0, sizeof *attributes);
  attributes->type = is_on_device ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
  return 0;
}

int cudaHostAlloc(void** address, size_t size) {
  *address = calloc(1, size);
  return 0;
}

int cudaMemcpyAsync(void* target, const void* source, size_t size, int kind, void* stream) {
  ++n_launch;
  if (!stream_of(stream)->is_capturing && size <= kLargestRealCopy) memmove(target, source, size);
  return enqueue(stream);
}

int cudaMemcpy(void* target, const void* source, size_t size, int kind) {
  return cudaMemcpyAsync(target, source, size, kind, NULL);
}

int cudaMemsetAsync(void* target, int value, size_t size, void* stream) {
  ++n_launch;
  if (!stream_of(stream)->is_capturing && size <= kLargestRealCopy) memset(target, value, size);
  return enqueue(stream);
}

// torch's own kernels

typedef struct {
  unsigned x, y, z;
} Dim3;

static __thread void* configured_stream;

unsigned __cudaPushCallConfiguration(Dim3 grid, Dim3 block, size_t shared, void* stream) {
  configured_stream = stream;
  return 0;
}

int __cudaPopCallConfiguration(Dim3* grid, Dim3* block, size_t* shared, void** stream) {
  *stream = configured_stream;
  return 0;
}

int __cudaGetKernel(void** kernel, void* function) {
  *kernel = function;
  return 0;
}

void** __cudaRegisterFatBinary(void) {
  static void* handle;
  return &handle;
}

int cudaLaunchKernel(void* function, Dim3 grid, Dim3 block, void** arguments, size_t shared, void* stream) {
  ++n_launch;
  return enqueue(stream);
}

int __cudaLaunchKernel(void* function, Dim3 grid, Dim3 block, void** arguments, size_t shared, void* stream) {
  return cudaLaunchKernel(function, grid, block, arguments, shared, stream);
}

int cudaLaunchKernelExC(const cudaLaunchConfig_t* config) {
  ++n_launch;
  return enqueue(config->stream);
}

// cuBLAS

enum { kHeuristicResultBytes = 96 };

static int constant_handle(void** handle) {
  static char object;
  *handle = &object;
  return 0;
}

static int count_product(void) {
  ++n_gemm;
  return 0;
}

int cublasCreate_v2(void** handle) { return constant_handle(handle); }
int cublasLtMatmulDescCreate(void** handle) { return constant_handle(handle); }
int cublasLtMatmulPreferenceCreate(void** handle) { return constant_handle(handle); }
int cublasLtMatrixLayoutCreate(void** handle) { return constant_handle(handle); }
size_t cublasLtGetVersion(void) { return 130101; }

int cublasLtMatmulAlgoGetHeuristic(void* handle, void* operation, void* a, void* b, void* c, void* d, void* preference,
                                   int wanted, void* results, int* found) {
  memset(results, 0, kHeuristicResultBytes);
  return give(found, 1);
}

int cublasLtMatmul(void) { return count_product(); }
int cublasGemmEx(void) { return count_product(); }
int cublasGemmStridedBatchedEx(void) { return count_product(); }
int cublasSgemm_v2(void) { return count_product(); }
int cublasSgemmEx(void) { return count_product(); }
int cublasSgemmStridedBatched(void) { return count_product(); }
int cublasDgemm_v2(void) { return count_product(); }
int cublasDgemmStridedBatched(void) { return count_product(); }
