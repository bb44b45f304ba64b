#include "device/backend.h"

#include "base/process.h"

#include <stdlib.h>

sf_counters sf_counted;

sf_stats sf_get_stats(void) {
  return (sf_stats){sf_counted.builds, sf_counted.cache_hits, sf_counted.launches,
                    sf_counted.replays};
}

void sf_reset_stats(void) {
  sf_counted.builds = 0;
  sf_counted.cache_hits = 0;
  sf_counted.launches = 0;
  sf_counted.replays = 0;
}

static sf_status open_target(sf_device device, const sf_target **out_target, sf_error *err) {
  const char *choice = sf_setting("SHAPEFUSE_TARGET");
  if (choice && strcmp(choice, "cuda-emulated") != 0 && strcmp(choice, "auto") != 0)
    return sf_fail(err, SF_ERR_INVALID,
                   "SHAPEFUSE_TARGET is '%s'. Set it to 'cuda-emulated' or 'auto', or unset it.",
                   choice);
  if (device.kind == SF_DEVICE_CUDA) return sf_open_cuda(device.index, out_target, err);
  if (device.kind != SF_DEVICE_CPU)
    return sf_fail(err, SF_ERR_DEVICE,
                   "device kind %d is unknown. Use SF_DEVICE_CPU or SF_DEVICE_CUDA.", device.kind);
  *out_target = choice && !strcmp(choice, "cuda-emulated") ? sf_emulator() : sf_cpu();
  return SF_OK;
}

sf_status sf_machine_open(sf_device device, const sf_machine **out_machine, sf_error *err) {
  const sf_target *target;
  SF_TRY(open_target(device, &target, err));
  *out_machine = &target->machine;
  return SF_OK;
}

typedef struct loaded_module {
  sf_module module;
  struct loaded_module *next;
} loaded_module;

/* Two threads may both load one, which keeps the loader outside the lock. */
sf_status sf_load_module(const sf_machine *machine, const sf_digest *key, sf_blob binary,
                         sf_module **out_module, sf_error *err) {
  static _Atomic(loaded_module *) all;
  const sf_target *target = sf_target_of(machine);
  loaded_module *own = all;
  while (own && (own->module.target != target || !sf_same_digest(&own->module.key, key)))
    own = own->next;
  if (own) return *out_module = &own->module, SF_OK;
  own = sf_heap_alloc(sizeof *own);
  if (!own) return sf_out_of_memory(err);
  *own = (loaded_module){{.target = target, .key = *key}, all};
  sf_status status = target->backend->load(target, binary, &own->module.handle, err);
  if (status != SF_OK) return free(own), status;
  while (!atomic_compare_exchange_weak(&all, &own->next, own)) continue;
  *out_module = &own->module;
  return SF_OK;
}

/* Call with the lock held. */
static sf_function *known_function(const sf_module *module, const char *name) {
  sf_function *function = module->functions;
  while (function && strcmp(function->name, name) != 0) function = function->next;
  return function;
}

static sf_status add_function(sf_module *module, const char *name, sf_function **out_function,
                              sf_error *err) {
  sf_function *function = sf_heap_alloc(sizeof *function + strlen(name) + 1);
  if (!function) return sf_out_of_memory(err);
  function->target = module->target;
  memcpy(function->name, name, strlen(name) + 1);
  sf_status status = module->target->backend->find(module, function, err);
  if (status != SF_OK) return free(function), status;
  sf_lock();
  function->next = module->functions;
  *out_function = module->functions = function;
  sf_unlock();
  return SF_OK;
}

sf_status sf_module_function(sf_module *module, const char *name, sf_function **out_function,
                             sf_error *err) {
  sf_lock();
  *out_function = known_function(module, name);
  sf_unlock();
  /* Two threads may both add it. That wastes a node, and keeps the loader outside the lock. */
  return *out_function ? SF_OK : add_function(module, name, out_function, err);
}

sf_status sf_launch_function(sf_function *function, const sf_launch *launch, sf_error *err) {
  const sf_target *target = function->target;
  int64_t most = launch->blocks;
  if (most > INT32_MAX && target->machine.is_cuda)
    most = INT32_MAX - INT32_MAX % sf_max(launch->cluster, 1);
  for (int64_t first = 0, blocks; first < launch->blocks; first += blocks) {
    blocks = sf_min(most, launch->blocks - first);
    sf_status status = target->backend->launch(
        function, launch, launch->is_independent ? SF_RUNS_BESIDE : first, blocks, err);
    if (status != SF_OK) return sf_add_context(err, "kernel %s", function->name), status;
    atomic_fetch_add_explicit(&sf_counted.launches, 1, memory_order_relaxed);
  }
  return SF_OK;
}

sf_status sf_encode_tensor_map(const sf_machine *machine, const sf_boxed_array *array,
                               sf_tensor_map *out_map, sf_error *err) {
  const sf_target *target = sf_target_of(machine);
  return target->backend->encode_tensor_map(target, array, out_map, err);
}
