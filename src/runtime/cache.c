#include "runtime/cache.h"

#include "base/process.h"
#include "runtime/cache_disk.h"
#include "target/backend.h"

#include <pthread.h>
#include <stdlib.h>

enum { BUCKETS = 4096, MOST_BUILDERS = 32 };

typedef struct entry {
  sf_module module; /* its handle is NULL until it is loaded */
  sf_digest key;
  int loader; /* the generation of the process in which a thread is loading it; else 0 */
  struct entry *next;
} entry;

/* Under sf_lock. Entries are never removed. */
static entry *buckets[BUCKETS];

/* One call's work, which its threads take a source at a time. */
typedef struct {
  const sf_target *target;
  const char *const *sources;
  sf_module **modules;
  int count;
  sf_disk disk;
  int next; /* this and the rest are under sf_lock */
  sf_status status;
  sf_error *err;
} batch;

/* Call with the lock held. NULL if memory ran out. */
static entry *find_or_add(const sf_target *target, const sf_digest *key) {
  entry **bucket = &buckets[(key->bytes[0] << 8 | key->bytes[1]) % BUCKETS];
  for (entry *known = *bucket; known; known = known->next)
    if (known->module.target == target && !memcmp(&known->key, key, sizeof *key)) return known;
  entry *added = sf_heap_alloc(sizeof *added);
  if (!added) return NULL;
  *added = (entry){.module.target = target, .key = *key, .next = *bucket};
  return *bucket = added;
}

static sf_status load_or_build(const batch *work, const char *source, const sf_digest *key,
                               void **out_handle, sf_error *err) {
  const sf_backend *backend = work->target->backend;
  sf_blob image;
  if (sf_disk_get(&work->disk, key, &image)) {
    sf_status status = backend->load(work->target, image, out_handle, err);
    free(image.data);
    if (status == SF_OK) {
      sf_counted.cache_hits++;
      return SF_OK;
    }
  }
  SF_TRY(backend->build(work->target, source, &image, err));
  sf_counted.builds++;
  sf_status status = backend->load(work->target, image, out_handle, err);
  if (status == SF_OK) sf_disk_put(&work->disk, key, image);
  free(image.data);
  return status;
}

static void *take_sources(void *data) {
  batch *work = data;
  sf_error err;
  sf_lock();
  while (work->status == SF_OK && work->next < work->count) {
    int i = work->next++;
    entry *wanted = (entry *)work->modules[i];
    while (wanted->loader == sf_generation()) sf_await();
    if (wanted->module.handle) continue;
    wanted->loader = sf_generation();
    sf_unlock();
    void *handle = NULL;
    sf_status status = load_or_build(work, work->sources[i], &wanted->key, &handle, &err);
    sf_lock();
    wanted->loader = 0;
    sf_announce();
    if (status == SF_OK) wanted->module.handle = handle;
    if (status != SF_OK && work->status == SF_OK) {
      work->status = status;
      if (work->err) *work->err = err;
    }
  }
  sf_unlock();
  return NULL;
}

static sf_status load_missing(batch *work, int missing) {
  sf_error unusable;
  sf_status opened = sf_disk_open(&work->disk, &unusable);
  if (opened != SF_OK && opened != SF_ERR_IO)
    return sf_fail(work->err, opened, "%s", unusable.message);
  pthread_t helpers[MOST_BUILDERS];
  int wanted = (int)sf_min(sf_min(missing, sf_core_count()), MOST_BUILDERS) - 1, started = 0;
  while (started < wanted && !pthread_create(&helpers[started], NULL, take_sources, work))
    started++;
  take_sources(work);
  while (started) pthread_join(helpers[--started], NULL);
  sf_disk_close(&work->disk);
  return work->status;
}

sf_status sf_cache_modules(const sf_machine *machine, int count, const char *const *sources,
                           sf_module **out_modules, sf_error *err) {
  if (!count) return SF_OK;
  const sf_target *target = sf_target_of(machine);
  sf_hasher toolchain = sf_hasher_start();
  SF_TRY(target->backend->identify(target, &toolchain, err));
  int missing = 0;
  for (int i = 0; i < count; i++) {
    sf_hasher hasher = toolchain;
    sf_hasher_add_string(&hasher, sources[i]);
    sf_digest key = sf_hasher_finish(&hasher);
    sf_lock();
    entry *found = find_or_add(target, &key);
    missing += found && !found->module.handle;
    sf_unlock();
    if (!found) return sf_out_of_memory(err);
    out_modules[i] = &found->module;
  }
  batch work = {target, sources, out_modules, count, .err = err};
  return missing ? load_missing(&work, missing) : SF_OK;
}
