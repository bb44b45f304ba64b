/* driver_api.h: the part of the CUDA driver's interface that we use, so that building needs no
 * toolkit. Handles and device addresses are pointers here; every function returns a CUresult. */
#ifndef SF_DRIVER_API_H
#define SF_DRIVER_API_H

#include <stddef.h>

enum {
  CU_OUT_OF_MEMORY = 2,
  CU_NOT_INITIALIZED = 3,

  CU_DEVICE_PROCESSORS = 16,
  CU_DEVICE_MAJOR = 75,
  CU_DEVICE_MINOR = 76,
  CU_DEVICE_SHARED_PER_BLOCK = 97,
  CU_DEVICE_HAS_POOLS = 115,
  CU_DEVICE_HAS_CLUSTERS = 120,

  CU_FUNCTION_STATIC_SHARED = 1,
  CU_FUNCTION_DYNAMIC_SHARED = 8,
  CU_FUNCTION_LARGE_CLUSTERS = 14,

  CU_LAUNCH_CLUSTER_SHAPE = 4,
  CU_LAUNCH_MAY_OVERLAP = 6,
  CU_CAPTURE_RELAXED = 2,
  CU_HOST_PORTABLE_AND_MAPPED = 3,
  CU_POOL_PINNED = 1,
  CU_POOL_ON_DEVICE = 1,
  CU_POOL_RELEASE_THRESHOLD = 4,

  CU_MAP_UINT8 = 0,
  CU_MAP_UINT16 = 1,
  CU_MAP_FLOAT32 = 7,
  CU_MAP_TFLOAT32 = 11,
  CU_MAP_SWIZZLE_128 = 3,
  CU_MAP_PROMOTE_128 = 2,
  CU_MAP_PROMOTE_256 = 3
};

typedef struct {
  int id;
  _Alignas(8) unsigned value[16];
} cu_launch_attribute;

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
  cu_launch_attribute *attributes;
  unsigned attribute_count;
} cu_launch_config;

typedef struct {
  int allocation_type, handle_types, location_type, location;
  void *reserved[9];
} cu_pool_properties;

typedef struct {
  void *function;
  unsigned grid[3], block[3], shared_bytes;
  void **arguments, **extra;
  void *kernel, *context;
} cu_kernel_node;

/* Port 1 with type 1 lets the later kernel start early. */
typedef struct {
  unsigned char from_port, to_port, type, reserved[5];
} cu_edge;

/* clang-format off */
#define SF_DRIVER_FUNCTIONS(X)                                                                     \
  X(int, cuInit, (unsigned flags))                                                                 \
  X(int, cuDriverGetVersion, (int *version))                                                       \
  X(int, cuGetErrorString, (int result, const char **text))                                        \
  X(int, cuDeviceGetCount, (int *count))                                                           \
  X(int, cuDeviceGet, (int *device, int index))                                                    \
  X(int, cuDeviceGetName, (char *name, int length, int device))                                    \
  X(int, cuDeviceGetAttribute, (int *value, int attribute, int device))                            \
  X(int, cuDevicePrimaryCtxRetain, (void **context, int device))                                   \
  X(int, cuCtxGetCurrent, (void **context))                                                        \
  X(int, cuCtxPushCurrent_v2, (void *context))                                                     \
  X(int, cuCtxPopCurrent_v2, (void **context))                                                     \
  X(int, cuThreadExchangeStreamCaptureMode, (int *mode))                                           \
  X(int, cuModuleLoadData, (void **module, const void *image))                                     \
  X(int, cuModuleUnload, (void *module))                                                           \
  X(int, cuOccupancyMaxPotentialClusterSize,                                                       \
    (int *blocks, void *function, const cu_launch_config *config))                                 \
  X(int, cuModuleGetFunction, (void **function, void *module, const char *name))                   \
  X(int, cuFuncGetAttribute, (int *value, int attribute, void *function))                          \
  X(int, cuFuncSetAttribute, (void *function, int attribute, int value))                           \
  X(int, cuLaunchKernelEx,                                                                         \
    (const cu_launch_config *config, void *function, void **arguments, void **extra))              \
  X(int, cuTensorMapEncodeTiled,                                                                   \
    (void *map, int type, unsigned rank, const void *data, const long long *sizes,                 \
     const long long *strides, const unsigned *box, const unsigned *steps, int interleave,         \
     int swizzle, int promotion, int fill))                                                        \
  X(int, cuMemAlloc_v2, (void **data, size_t bytes))                                               \
  X(int, cuMemFree_v2, (void *data))                                                               \
  X(int, cuMemHostAlloc, (void **data, size_t bytes, unsigned flags))                              \
  X(int, cuMemPoolCreate, (void **pool, const cu_pool_properties *properties))                     \
  X(int, cuMemPoolSetAttribute, (void *pool, int attribute, void *value))                          \
  X(int, cuMemAllocFromPoolAsync, (void **data, size_t bytes, void *pool, void *stream))           \
  X(int, cuMemFreeAsync, (void *data, void *stream))                                               \
  X(int, cuMemcpyAsync, (void *to, const void *from, size_t bytes, void *stream))                  \
  X(int, cuStreamSynchronize, (void *stream))

/* From CUDA 12.3. */
#define SF_GRAPH_FUNCTIONS(X)                                                                      \
  X(int, cuStreamIsCapturing, (void *stream, int *state))                                          \
  X(int, cuGraphCreate, (void **graph, unsigned flags))                                            \
  X(int, cuGraphAddKernelNode_v2,                                                                  \
    (void **node, void *graph, void **earlier, size_t count, const cu_kernel_node *described))     \
  X(int, cuGraphKernelNodeSetAttribute, (void *node, int attribute, const void *value))            \
  X(int, cuGraphAddDependencies_v2,                                                                \
    (void *graph, void **from, void **to, const cu_edge *edges, size_t count))                     \
  X(int, cuGraphInstantiateWithFlags, (void **executable, void *graph, unsigned long long flags))  \
  X(int, cuGraphExecKernelNodeSetParams_v2,                                                        \
    (void *executable, void *node, const cu_kernel_node *described))                               \
  X(int, cuGraphLaunch, (void *executable, void *stream))                                          \
  X(int, cuGraphExecDestroy, (void *executable))                                                   \
  X(int, cuGraphDestroy, (void *graph))
/* clang-format on */

#endif
