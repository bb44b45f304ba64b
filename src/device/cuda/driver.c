/* The CUDA target: kernels from NVRTC, in each GPU's primary context, which PyTorch uses too. */
#include "device/cuda/driver.h"

#include "base/process.h"
#include "base/symbols.h"
#include "device/cuda/driver_api.h"

#include <dlfcn.h>
#include <stdlib.h>

enum {
  MOST_GPUS = 64,
  OLDEST_DRIVER = 12000,
  OLDEST_ARCH = 75,
  PORTABLE_CLUSTER = 8,
  LARGEST_CLUSTER = 16
};

/* The allocator's pool keeps this much for reuse across a synchronisation. */
#define POOL_RESERVE (UINT64_C(1) << 30)

static struct { SF_DRIVER_FUNCTIONS(SF_SYMBOL_FIELD) } api;

typedef struct {
  sf_target target;
  void *context, *pool;
  void *fault_record;
  char name[128];
} gpu;

/* Written under sf_lock. */
static struct {
  int generation; /* of the process that started it; 0 until then */
  int version, gpu_count;
  gpu *gpus[MOST_GPUS];
} driver;

static const gpu *gpu_of(const sf_target *target) { return (const gpu *)target; }

sf_status sf_check_driver(int result, const char *action, sf_error *err) {
  if (!result) return SF_OK;
  const char *cause = NULL;
  api.cuGetErrorString(result, &cause);
  return sf_fail(err, result == CU_OUT_OF_MEMORY ? SF_ERR_MEMORY : SF_ERR_DEVICE,
                 "CUDA could not %s: %s (error %d)", action, cause ? cause : "unknown", result);
}

static sf_status refuse_inherited(sf_error *err) {
  return sf_fail(err, SF_ERR_DEVICE,
                 "CUDA was started before this process was forked, and does not survive a fork. "
                 "Start workers with the 'spawn' method, or fork before the first use of a GPU.");
}

static sf_status start_driver(sf_error *err) {
  if (driver.generation)
    return driver.generation == sf_generation() ? SF_OK : refuse_inherited(err);
  void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library)
    return sf_fail(err, SF_ERR_DEVICE,
                   "the CUDA driver was not found (%s). Install NVIDIA's driver, or use the CPU.",
                   dlerror());
  if (sf_bind_symbols(library, SF_DRIVER_FUNCTIONS(SF_SYMBOL_NAME), &api) ||
      api.cuDriverGetVersion(&driver.version) || driver.version < OLDEST_DRIVER)
    return sf_fail(err, SF_ERR_DEVICE,
                   "the CUDA driver is too old. Install one for CUDA %d or later, or use the CPU.",
                   OLDEST_DRIVER / 1000);
  int result = api.cuInit(0);
  if (!result) result = api.cuDeviceGetCount(&driver.gpu_count);
  if (sf_generation() > 1 && result == CU_NOT_INITIALIZED) return refuse_inherited(err);
  SF_TRY(sf_check_driver(result,
                         "start (check nvidia-smi and CUDA_VISIBLE_DEVICES, or use the CPU)", err));
  driver.generation = sf_generation();
  return SF_OK;
}

sf_status sf_driver_version(int *out_version, int *out_gpu_count, sf_error *err) {
  sf_lock();
  sf_status status = start_driver(err);
  *out_version = driver.version;
  *out_gpu_count = driver.gpu_count;
  sf_unlock();
  return status;
}

sf_status sf_gpu_enter(const sf_target *target, bool *out_pushed, sf_error *err) {
  if (driver.generation != sf_generation()) return refuse_inherited(err);
  void *current = NULL;
  api.cuCtxGetCurrent(&current);
  *out_pushed = current != gpu_of(target)->context;
  if (!*out_pushed) return SF_OK;
  /* A thread with none keeps the default GPU's, as after a launch by the CUDA runtime. PyTorch's
   * backward thread counts on that, or warns when it calls cuBLAS. */
  *out_pushed = current || target->machine.device.index;
  return sf_check_driver(api.cuCtxPushCurrent_v2(gpu_of(target)->context),
                         "enter the GPU's context", err);
}

void sf_gpu_leave(bool pushed) {
  void *popped;
  if (pushed) api.cuCtxPopCurrent_v2(&popped);
}

sf_status sf_begin_gpu_setup(const sf_target *target, sf_gpu_setup *saved, sf_error *err) {
  SF_TRY(sf_gpu_enter(target, &saved->pushed, err));
  saved->capture_mode = CU_CAPTURE_RELAXED;
  api.cuThreadExchangeStreamCaptureMode(&saved->capture_mode);
  return SF_OK;
}

void sf_end_gpu_setup(sf_gpu_setup *saved) {
  api.cuThreadExchangeStreamCaptureMode(&saved->capture_mode);
  sf_gpu_leave(saved->pushed);
}

static void identify(const sf_target *target, sf_hasher *hasher) {
  sf_hasher_add(hasher, &target->machine.arch, sizeof target->machine.arch);
}

static sf_status load(const sf_target *target, sf_blob binary, void **out_handle, sf_error *err) {
  sf_gpu_setup saved;
  SF_TRY(sf_begin_gpu_setup(target, &saved, err));
  int result = api.cuModuleLoadData(out_handle, binary.data);
  sf_end_gpu_setup(&saved);
  return sf_check_driver(result, "load a built kernel", err);
}

/* Lifts the default limits once, so that no launch has to. A launch takes only what it asks for. */
static int lift_limits(void *function, const sf_machine *machine) {
  int fixed;
  int result = api.cuFuncGetAttribute(&fixed, CU_FUNCTION_STATIC_SHARED, function);
  if (!result)
    result = api.cuFuncSetAttribute(function, CU_FUNCTION_DYNAMIC_SHARED,
                                    (int)machine->shared_per_block - fixed);
  if (!result && machine->max_cluster > PORTABLE_CLUSTER)
    result = api.cuFuncSetAttribute(function, CU_FUNCTION_LARGE_CLUSTERS, 1);
  return result;
}

static sf_status find(const sf_module *module, sf_function *function, sf_error *err) {
  sf_gpu_setup saved;
  SF_TRY(sf_begin_gpu_setup(module->target, &saved, err));
  int result = api.cuModuleGetFunction(&function->handle, module->handle, function->name);
  if (!result) result = lift_limits(function->handle, &module->target->machine);
  sf_end_gpu_setup(&saved);
  sf_status status = sf_check_driver(result, "prepare it", err);
  if (status != SF_OK) sf_add_context(err, "kernel %s", function->name);
  return status;
}

static cu_launch_config configure(const sf_function *function, const sf_launch *launch,
                                  int64_t blocks, cu_launch_attribute attributes[2]) {
  enum { FIRST_TO_CAPTURE_OVERLAP = 12030 };
  unsigned count = 0;
  if (launch->cluster > 1)
    attributes[count++] = (cu_launch_attribute){CU_LAUNCH_CLUSTER_SHAPE, {launch->cluster, 1, 1}};
  if (launch->may_start_early && function->target->machine.arch >= 90 &&
      driver.version >= FIRST_TO_CAPTURE_OVERLAP)
    attributes[count++] = (cu_launch_attribute){CU_LAUNCH_MAY_OVERLAP, {1}};
  return (cu_launch_config){
      .grid = {blocks, 1, 1},
      .block = {launch->threads[0], sf_max(launch->threads[1], 1), sf_max(launch->threads[2], 1)},
      .shared_bytes = launch->shared_bytes,
      .stream = launch->stream,
      .attributes = attributes,
      .attribute_count = count};
}

static sf_status launch_kernel(const sf_function *function, const sf_launch *launch,
                               int64_t first_block, int64_t blocks, sf_error *err) {
  cu_launch_attribute attributes[2];
  cu_launch_config config = configure(function, launch, blocks, attributes);
  void *arguments[] = {(void *)launch->params, &first_block};
  bool pushed;
  SF_TRY(sf_gpu_enter(function->target, &pushed, err));
  int result = api.cuLaunchKernelEx(&config, function->handle, arguments, NULL);
  sf_gpu_leave(pushed);
  return sf_check_driver(result, "launch it", err);
}

static sf_status encode_tensor_map(const sf_target *target, const sf_boxed_array *array,
                                   sf_tensor_map *out_map, sf_error *err) {
  static const int types[] = {[1] = CU_MAP_UINT8, [2] = CU_MAP_UINT16, [4] = CU_MAP_TFLOAT32};
  const int type = array->is_written ? CU_MAP_FLOAT32 : types[array->element_bytes];
  const unsigned rank = array->outer_size ? 4 : 3, steps[] = {1, 1, 1, 1};
  const unsigned box[] = {128 / array->element_bytes, array->box_rows,
                          rank > 3 ? array->box_planes : 1, 1};
  const long long sizes[] = {array->sizes[0], array->sizes[1], array->sizes[2], array->outer_size};
  const long long strides[] = {array->stride_bytes[0], array->stride_bytes[1],
                               array->outer_stride_bytes};
  const int promotion = array->is_streamed ? CU_MAP_PROMOTE_128 : CU_MAP_PROMOTE_256;
  bool pushed;
  SF_TRY(sf_gpu_enter(target, &pushed, err));
  int result = api.cuTensorMapEncodeTiled(out_map, type, rank, array->data, sizes, strides, box,
                                          steps, 0, CU_MAP_SWIZZLE_128, promotion, 0);
  sf_gpu_leave(pushed);
  return sf_check_driver(result, "describe an operand to the copy engine", err);
}

static int attribute(int device, int which) {
  int value = 0;
  api.cuDeviceGetAttribute(&value, which, device);
  return value;
}

static sf_machine measure(int index, int device) {
  return (sf_machine){
      .device = {SF_DEVICE_CUDA, index},
      .is_cuda = true,
      .arch = 10 * attribute(device, CU_DEVICE_MAJOR) + attribute(device, CU_DEVICE_MINOR),
      .processors = attribute(device, CU_DEVICE_PROCESSORS),
      .vector_bytes = 16,
      .max_cluster = attribute(device, CU_DEVICE_HAS_CLUSTERS) ? LARGEST_CLUSTER : 1,
      .shared_per_block = attribute(device, CU_DEVICE_SHARED_PER_BLOCK)};
}

/* The driver answers only for a kernel, so it is asked about one that does nothing, in blocks that
 * each fill a multiprocessor. A slice of a chip may hold fewer than the whole. */
static int largest_cluster(const sf_machine *machine) {
  static const char probe[] =
      ".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry probe() { ret; }\n";
  void *module = NULL, *function = NULL;
  if (api.cuModuleLoadData(&module, probe)) return PORTABLE_CLUSTER;
  cu_launch_config config = {.grid = {LARGEST_CLUSTER, 1, 1},
                             .block = {1024, 1, 1},
                             .shared_bytes = (unsigned)machine->shared_per_block};
  int blocks = 0;
  bool has_failed = api.cuModuleGetFunction(&function, module, "probe") ||
                    lift_limits(function, machine) ||
                    api.cuOccupancyMaxPotentialClusterSize(&blocks, function, &config);
  api.cuModuleUnload(module);
  if (has_failed || blocks < 1) return PORTABLE_CLUSTER;
  return (int)sf_min(1 << (31 - __builtin_clz((unsigned)blocks)), LARGEST_CLUSTER);
}

static void create_pool(gpu *opened, int device) {
  cu_pool_properties properties = {
      .allocation_type = CU_POOL_PINNED, .location_type = CU_POOL_ON_DEVICE, .location = device};
  uint64_t reserve = POOL_RESERVE;
  if (!attribute(device, CU_DEVICE_HAS_POOLS) || api.cuMemPoolCreate(&opened->pool, &properties))
    opened->pool = NULL;
  else
    api.cuMemPoolSetAttribute(opened->pool, CU_POOL_RELEASE_THRESHOLD, &reserve);
}

static sf_status start_gpu(gpu *opened, int index, sf_error *err) {
  static const sf_backend backend = {identify,          load,           find, launch_kernel,
                                     encode_tensor_map, &sf_cuda_graphs};
  int device;
  SF_TRY(sf_check_driver(api.cuDeviceGet(&device, index), "find the GPU", err));
  api.cuDeviceGetName(opened->name, sizeof opened->name, device);
  opened->target = (sf_target){measure(index, device), &backend};
  if (opened->target.machine.arch < OLDEST_ARCH)
    return sf_fail(err, SF_ERR_DEVICE,
                   "GPU %d (%s) is sm_%d, and kernels need sm_%d or later. Use another GPU or the "
                   "CPU.",
                   index, opened->name, opened->target.machine.arch, OLDEST_ARCH);
  SF_TRY(
      sf_check_driver(api.cuDevicePrimaryCtxRetain(&opened->context, device), "open the GPU", err));
  sf_gpu_setup saved;
  SF_TRY(sf_begin_gpu_setup(&opened->target, &saved, err));
  size_t record_bytes = 4 * sizeof(int64_t);
  int result = api.cuMemHostAlloc(&opened->fault_record, record_bytes, CU_HOST_PORTABLE_AND_MAPPED);
  if (!result) {
    memset(opened->fault_record, 0, record_bytes);
    create_pool(opened, device);
    sf_machine *machine = &opened->target.machine;
    if (machine->max_cluster > 1) machine->max_cluster = largest_cluster(machine);
  }
  sf_end_gpu_setup(&saved);
  return sf_check_driver(result, "share memory with the host", err);
}

static sf_status open_gpu(int index, const sf_target **out_target, sf_error *err) {
  SF_TRY(start_driver(err));
  if (index < 0 || index >= driver.gpu_count || index >= MOST_GPUS)
    return sf_fail(err, SF_ERR_DEVICE,
                   "there is no GPU %d: the driver shows %d, numbered from 0. Check the index and "
                   "CUDA_VISIBLE_DEVICES.",
                   index, driver.gpu_count);
  if (!driver.gpus[index]) {
    gpu *opened = sf_heap_alloc(sizeof *opened);
    if (!opened) return sf_out_of_memory(err);
    sf_status status = start_gpu(opened, index, err);
    if (status != SF_OK) return free(opened), status;
    driver.gpus[index] = opened;
  }
  *out_target = &driver.gpus[index]->target;
  return SF_OK;
}

sf_status sf_open_cuda(int index, const sf_target **out_target, sf_error *err) {
  sf_lock();
  sf_status status = open_gpu(index, out_target, err);
  sf_unlock();
  return status;
}

sf_status sf_gpu_allocate(const sf_target *target, void *stream, size_t bytes, void **out_data,
                          sf_error *err) {
  void *pool = gpu_of(target)->pool;
  bool pushed;
  SF_TRY(sf_gpu_enter(target, &pushed, err));
  int result = pool ? api.cuMemAllocFromPoolAsync(out_data, bytes, pool, stream)
                    : api.cuMemAlloc_v2(out_data, bytes);
  sf_gpu_leave(pushed);
  sf_status status = sf_check_driver(result, "allocate it", err);
  if (status != SF_OK) sf_add_context(err, "a tensor of %zu bytes", bytes);
  return status;
}

void sf_gpu_free(const sf_target *target, void *stream, void *data) {
  bool pushed;
  if (sf_gpu_enter(target, &pushed, NULL) != SF_OK) return;
  if (gpu_of(target)->pool)
    api.cuMemFreeAsync(data, stream);
  else
    api.cuMemFree_v2(data);
  sf_gpu_leave(pushed);
}

sf_status sf_gpu_copy(const sf_target *target, void *stream, void *to, const void *from,
                      size_t bytes, sf_error *err) {
  bool pushed;
  SF_TRY(sf_gpu_enter(target, &pushed, err));
  int result = api.cuMemcpyAsync(to, from, bytes, stream);
  if (!result) result = api.cuStreamSynchronize(stream);
  sf_gpu_leave(pushed);
  return sf_check_driver(result, "finish a copy or the work before it", err);
}

volatile int64_t *sf_gpu_fault_record(const sf_target *target) {
  return gpu_of(target)->fault_record;
}

const char *sf_gpu_name(const sf_target *target) { return gpu_of(target)->name; }
