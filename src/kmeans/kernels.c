#include "kmeans/kernels.h"

#include "codegen/cache.h"
#include "kmeans/source.h"
#include "shapefuse/kmeans.h"

#include <stdatomic.h>

enum { ITEM, TEAM, BLOCK };
enum { VALUE, ROW, MUCH, SERIAL };

#define KM_KERNEL_INFO(name, module, shape, cost) {"km_" #name, KM_##module, shape, cost},
static const struct {
  const char *name;
  km_module module;
  int shape, cost;
} infos[] = {KM_KERNELS(KM_KERNEL_INFO)};

enum {
  RING_BYTES = 160 * 1024,  /* leaves room for the points in flight */
  CPU_BLOCK_VALUES = 16384, /* enough work to be worth a thread */
};

static km_method choose_method(const sf_machine *machine, const km_class *class) {
  if (!machine->is_cuda) return KM_VECTOR;
  if (class->in_double || machine->arch < 80) return KM_PLAIN;
  return machine->arch == 90 && machine->device.kind == SF_DEVICE_CUDA ? KM_WGMMA : KM_MMA;
}

/* Points stay in registers while they fit. Wider ones are read again for each tile of centroids,
 * which is then as large as the accumulators allow. */
static void shape_stages(const km_class *class, km_geometry *geometry) {
  int planes = sf_dtype_bytes(class->dtype) / 2, padded = (class->dims + 31) / 32 * 32;
  bool hopper = geometry->method == KM_WGMMA, wide = padded * planes > 256;
  geometry->chunk = wide ? 64 / planes : padded;
  geometry->tile = (int)sf_min(class->tile, (hopper ? 128 : 64) * (wide ? 2 : 1));
  geometry->slots = wide ? 3 : 0;
  geometry->warpgroups = hopper && padded * planes <= 128 ? 3 : 2;
  geometry->block_points = 64 * geometry->warpgroups;
  geometry->stage_bytes = (int64_t)geometry->tile * 2 * (planes * geometry->chunk + 16);
  geometry->stages = !hopper ? 2 : (int)sf_max(3, sf_min(8, RING_BYTES / geometry->stage_bytes));
}

static km_geometry choose_geometry(const sf_machine *machine, const km_class *class) {
  bool one_limb = class->dtype == SF_FLOAT16 && !class->weighted && !class->banded;
  int octets = (class->dims + 7) / 8;
  km_geometry geometry = {
      .method = choose_method(machine, class),
      .limbs = one_limb && class->metric != SF_KMEANS_COSINE ? 1 : 2,
      .split = octets >= 32   ? 8
               : octets >= 16 ? 4
               : octets >= 8  ? 2
                              : 1,
      .onchip_threads = octets >= 32  ? 512
                        : octets >= 8 ? 256
                                      : 128,
      .block_points = KM_PLAIN_TILE,
  };
  if (geometry.method == KM_VECTOR) {
    /* Three vectors of points by `tile` centroids fill 32 registers, or 16. */
    geometry.tile = machine->vector_bytes == 64 ? 8 : 4;
    geometry.block_points = 3 * machine->vector_bytes / (class->in_double ? 8 : 4);
  } else if (geometry.method != KM_PLAIN) {
    shape_stages(class, &geometry);
  }
  return geometry;
}

/* A list that only grows needs no lock. Threads that race may each add the same class. */
static _Atomic(km_kernels *) known;

sf_status sf_km_find_kernels(const sf_machine *machine, const km_class *class,
                             km_kernels **out_kernels, sf_error *err) {
  km_kernels *kernels = atomic_load(&known);
  while (kernels &&
         (kernels->machine != machine || memcmp(&kernels->class, class, sizeof *class) != 0))
    kernels = kernels->next;
  if (!kernels) {
    kernels = sf_heap_alloc(sizeof *kernels);
    if (!kernels) return sf_out_of_memory(err);
    kernels->machine = machine;
    kernels->class = *class;
    kernels->geometry = choose_geometry(machine, class);
    while (!atomic_compare_exchange_weak(&known, &kernels->next, kernels)) {
    }
  }
  *out_kernels = kernels;
  return SF_OK;
}

static sf_status build(km_kernels *kernels, km_kernel kernel, sf_arena *arena, sf_error *err) {
  const char *source = NULL;
  SF_RESCUED(source, sf_km_source(arena, kernels, infos[kernel].module), NULL);
  if (!source) return sf_out_of_memory(err);
  sf_module *module = NULL;
  sf_function *function = NULL;
  SF_TRY(sf_cache_modules(kernels->machine, 1, &source, &module, err));
  SF_TRY(sf_module_function(module, infos[kernel].name, &function, err));
  atomic_store(&kernels->functions[kernel], function);
  return SF_OK;
}

int64_t sf_km_onchip_bytes(const km_params *params, sf_dtype dtype) {
  int64_t octets = sf_ceildiv(params->dims, 8), clusters = sf_ceildiv(params->clusters, 8) * 8;
  return params->points * ((octets | 1) * 8 * sf_dtype_bytes(dtype) + 8) +
         clusters * (octets * 32 + 4) + 132;
}

static void shape_gpu_launch(const km_kernels *kernels, km_kernel kernel, const km_params *params,
                             sf_launch *launch) {
  const km_geometry *geometry = &kernels->geometry;
  int shape = infos[kernel].shape, threads = KM_THREADS;
  launch->blocks = sf_ceildiv(params->items, shape == ITEM   ? threads
                                             : shape == TEAM ? threads / 32
                                                             : 1);
  size_t bins = params->clusters <= KM_BINS ? (size_t)params->clusters : 0;
  if (kernel == KM_survey) launch->shared_bytes = 16 * sizeof(double) * KM_THREADS;
  if (kernel == KM_count_moves) launch->shared_bytes = 4 * (bins + KM_THREADS / 32);
  if (kernel == KM_sort_moves) launch->shared_bytes = 12 * bins;
  if (kernel == KM_recheck) {
    threads = KM_RECHECK_THREADS;
    launch->shared_bytes = 8 * (size_t)threads / 32;
  }
  if (kernel == KM_assign && geometry->method == KM_PLAIN)
    launch->shared_bytes = sizeof(double) * 2 * KM_PLAIN_SLICE * KM_PLAIN_TILE;
  if (kernel == KM_iterate) {
    threads = geometry->onchip_threads;
    launch->shared_bytes = (size_t)sf_km_onchip_bytes(params, kernels->class.dtype);
  }
  if (kernel == KM_assign && geometry->method >= KM_MMA) {
    threads = 128 * (geometry->warpgroups + (geometry->method == KM_WGMMA));
    launch->shared_bytes = (size_t)(geometry->stages * (geometry->stage_bytes + 24));
    launch->shared_bytes += (size_t)geometry->slots * 64 * geometry->warpgroups * geometry->chunk *
                            sf_dtype_bytes(kernels->class.dtype);
  }
  launch->threads[0] = threads;
}

static void shape_cpu_launch(const km_kernels *kernels, km_kernel kernel, km_params *params,
                             sf_launch *launch) {
  int cost = infos[kernel].cost;
  params->items_per_block = cost == SERIAL ? sf_max(params->items, 1)
                            : cost == MUCH
                                ? 1
                                : sf_ceildiv(CPU_BLOCK_VALUES, cost == ROW ? params->dims : 1);
  launch->blocks = sf_ceildiv(params->items, params->items_per_block);
  int64_t values = params->problems * params->points * params->dims;
  int64_t worth = kernel == KM_assign ? values / 16 * params->clusters : values;
  launch->threads[0] = cost == MUCH && worth < CPU_BLOCK_VALUES ? 1 : sf_cpu_threads();
  if (kernel == KM_assign)
    launch->shared_bytes = (size_t)(3 * params->pitch * kernels->machine->vector_bytes);
}

sf_status sf_km_launch(km_kernels *kernels, km_kernel kernel, void *stream, const km_params *params,
                       int64_t items, sf_error *err) {
  if (items == 0) return SF_OK;
  if (!atomic_load(&kernels->functions[kernel])) {
    sf_arena arena = {0};
    sf_status status = build(kernels, kernel, &arena, err);
    sf_arena_free(&arena);
    SF_TRY(status);
  }
  km_params own = *params;
  own.items = items;
  sf_launch launch = {
      .threads = {1, 1, 1}, .stream = stream, .params = &own, .params_bytes = sizeof own};
  if (kernels->machine->is_cuda)
    shape_gpu_launch(kernels, kernel, &own, &launch);
  else
    shape_cpu_launch(kernels, kernel, &own, &launch);
  return sf_launch_function(atomic_load(&kernels->functions[kernel]), &launch, err);
}
