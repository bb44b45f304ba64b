/* A binary on disk is followed by a digest of the compiler that built it. That must match the
 * compiler here, unless there is none. */
#include "codegen/cache.h"

#include "base/interrupt.h"
#include "base/process.h"
#include "codegen/cache_disk.h"
#include "codegen/toolchain.h"

#include <stdlib.h>
#include <time.h>

enum { BUCKETS = 4096, MOST_BUILDERS = 32, POLL_NANOSECONDS = 20000000 };

typedef struct entry {
  sf_module module; /* its handle is NULL until it is loaded */
  sf_digest compiler;
  int loader; /* the generation of the process in which a thread is loading it; else 0 */
  struct entry *next;
} entry;

/* Under sf_lock. Entries are never removed. */
static entry *buckets[BUCKETS];

/* One call's work, which its threads take a module at a time. */
typedef struct {
  const sf_machine *machine;
  const char *const *sources; /* NULL if nothing may be built */
  sf_module **modules;
  int count;
  sf_error *err;
  bool has_compiler;
  sf_digest compiler;
  sf_disk disk;
  sf_interrupt interrupt;
  int next; /* this and the status are under sf_lock */
  sf_status status;
} batch;

sf_hasher sf_start_cache_key(const sf_machine *machine) {
  sf_hasher hasher = sf_hasher_start();
  sf_target_of(machine)->backend->identify(sf_target_of(machine), &hasher);
  sf_toolchain_of(machine)->describe(&hasher);
  return hasher;
}

static sf_status identify_compiler(batch *work) {
  sf_hasher hasher = sf_hasher_start();
  sf_error cause;
  sf_status status = sf_toolchain_of(work->machine)->identify(work->machine, &hasher, &cause);
  work->has_compiler = status == SF_OK;
  if (work->has_compiler) work->compiler = sf_hasher_finish(&hasher);
  return work->has_compiler || status == SF_ERR_TOOLCHAIN
             ? SF_OK
             : sf_fail(work->err, status, "%s", cause.message);
}

/* Call with the lock held. NULL if memory ran out. */
static entry *find_or_add(const batch *work, const sf_digest *key) {
  const sf_target *target = sf_target_of(work->machine);
  entry **bucket = &buckets[(key->bytes[0] << 8 | key->bytes[1]) % BUCKETS];
  for (entry *known = *bucket; known; known = known->next)
    if (known->module.target == target && sf_same_digest(&known->module.key, key) &&
        sf_same_digest(&known->compiler, &work->compiler))
      return known;
  entry *added = sf_heap_alloc(sizeof *added);
  if (!added) return NULL;
  *added = (entry){{.target = target, .key = *key}, work->compiler, .next = *bucket};
  return *bucket = added;
}

static bool load_from_disk(const batch *work, sf_module *module) {
  sf_blob found;
  if (!sf_disk_get(&work->disk, SF_DISK_BINARY, &module->key, &found)) return false;
  sf_blob binary = {found.data, found.size - sizeof work->compiler};
  bool is_loaded =
      found.size > sizeof work->compiler &&
      (!work->has_compiler ||
       !memcmp(found.data + binary.size, &work->compiler, sizeof work->compiler)) &&
      module->target->backend->load(module->target, binary, &module->handle, NULL) == SF_OK;
  if (!is_loaded) return free(found.data), false;
  module->binary = binary;
  sf_counted.cache_hits++;
  return true;
}

static sf_status build(const batch *work, const char *source, sf_module *module, sf_error *err) {
  sf_blob built;
  SF_TRY(sf_toolchain_of(work->machine)->build(work->machine, source, &built, err));
  sf_counted.builds++;
  sf_blob stamped = {sf_heap_alloc(built.size + sizeof work->compiler),
                     built.size + sizeof work->compiler};
  sf_status status =
      stamped.data ? module->target->backend->load(module->target, built, &module->handle, err)
                   : sf_out_of_memory(err);
  if (status == SF_OK) {
    memcpy(mempcpy(stamped.data, built.data, built.size), &work->compiler, sizeof work->compiler);
    sf_disk_put(&work->disk, SF_DISK_BINARY, &module->key, stamped);
  }
  free(stamped.data);
  if (status != SF_OK) return free(built.data), status;
  module->binary = built;
  return SF_OK;
}

static sf_status load_or_build(const batch *work, int i, sf_module *module, sf_error *err) {
  if (load_from_disk(work, module)) return SF_OK;
  if (!work->sources) return sf_fail(err, SF_ERR_IO, "the kernel is not in the cache");
  return sf_is_interrupted() ? sf_interrupted(err) : build(work, work->sources[i], module, err);
}

static void *take_modules(void *data) {
  batch *work = data;
  sf_error err;
  sf_heed(&work->interrupt);
  sf_lock();
  while (work->status == SF_OK && work->next < work->count) {
    int i = work->next++;
    entry *wanted = (entry *)work->modules[i];
    while (wanted->loader == sf_generation()) sf_await();
    if (wanted->module.handle) continue;
    wanted->loader = sf_generation();
    sf_module loaded = wanted->module;
    sf_unlock();
    sf_status status = load_or_build(work, i, &loaded, &err);
    sf_lock();
    wanted->loader = 0;
    sf_announce();
    if (status == SF_OK)
      wanted->module.binary = loaded.binary, wanted->module.handle = loaded.handle;
    if (status != SF_OK && work->status == SF_OK) {
      work->status = status;
      if (work->err) *work->err = err;
    }
  }
  sf_unlock();
  return NULL;
}

static void join_attentively(pthread_t helper) {
  struct timespec until;
  do {
    sf_is_interrupted();
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += (until.tv_nsec + POLL_NANOSECONDS) / 1000000000;
    until.tv_nsec = (until.tv_nsec + POLL_NANOSECONDS) % 1000000000;
  } while (pthread_timedjoin_np(helper, NULL, &until));
}

static sf_status load_missing(batch *work, int missing) {
  sf_error unusable;
  sf_status opened = sf_disk_open(&work->disk, &unusable);
  if (opened != SF_OK && opened != SF_ERR_IO)
    return sf_fail(work->err, opened, "%s", unusable.message);
  work->interrupt.caller = pthread_self();
  pthread_t helpers[MOST_BUILDERS];
  int wanted = (int)sf_min(sf_min(missing, sf_core_count()), MOST_BUILDERS) - 1, started = 0;
  while (started < wanted && !pthread_create(&helpers[started], NULL, take_modules, work))
    started++;
  take_modules(work);
  while (started) join_attentively(helpers[--started]);
  sf_heed(NULL);
  sf_disk_close(&work->disk);
  return work->interrupt.is_raised ? sf_interrupted(work->err) : work->status;
}

/* Counts the module among the missing if it is not loaded yet. */
static sf_status enter(batch *work, int i, const sf_digest *key, int *missing) {
  sf_lock();
  entry *found = find_or_add(work, key);
  *missing += found && !found->module.handle;
  sf_unlock();
  if (!found) return sf_out_of_memory(work->err);
  work->modules[i] = &found->module;
  return SF_OK;
}

sf_status sf_cache_modules(const sf_machine *machine, int count, const char *const *sources,
                           sf_module **out_modules, sf_error *err) {
  if (!count) return SF_OK;
  batch work = {machine, sources, out_modules, count, .err = err};
  SF_TRY(identify_compiler(&work));
  sf_hasher start = sf_start_cache_key(machine);
  int missing = 0;
  for (int i = 0; i < count; i++) {
    sf_hasher hasher = start;
    sf_hasher_add_string(&hasher, sources[i]);
    sf_digest key = sf_hasher_finish(&hasher);
    SF_TRY(enter(&work, i, &key, &missing));
  }
  return missing ? load_missing(&work, missing) : SF_OK;
}

sf_module *sf_cached_module(const sf_machine *machine, const sf_digest *key) {
  sf_module *module = NULL;
  batch work = {machine, .modules = &module, .count = 1};
  int missing = 0;
  bool is_found = identify_compiler(&work) == SF_OK && enter(&work, 0, key, &missing) == SF_OK &&
                  (!missing || load_missing(&work, missing) == SF_OK);
  return is_found ? module : NULL;
}
