// What the stand-ins for the CUDA runtime and the driver share.
#pragma once
#include <stdbool.h>
#include <stddef.h>

enum {
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInvalidContext = 201,
  kInvalidHandle = 400,
  kIllegalState = 401,
  kNotFound = 500,
  kNotSupported = 801,
  kIllegalInCapture = 900,
  kCaptureInvalidated = 901,
};
enum { kCudaVersion = 13000 };

// The chip that NULL_SM names, as in sm_90, and the number of them, NULL_DEVICES.
int capability(void);
int device_count(void);
int shared_memory(void);
int device_attribute(int attribute);

// A context is its device's index plus one; 0 is none.
extern __thread size_t context;
static inline int current_device(void) { return context ? (int)context - 1 : 0; }

// Accounts for work on a stream, and fails if that stream's capture has been broken.
int enqueue(void* stream);
const char* cudaGetErrorString(int error);
