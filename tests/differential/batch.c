#include "batch.h"

#include "base/map.h"
#include "base/text.h"
#include "compile/variant.h"
#include "device/backend.h"

/* What is known of one draft's source. Its functions have no handles until it is built. */
typedef struct {
  sf_module module;
  int number;
} variant;

/* The sources that share a machine and a prelude, as one. */
typedef struct {
  const sf_machine *machine;
  size_t prelude_length;
  sf_text source;
  SF_LIST(variant *) variants;
} unit;

static bool collects;

static struct {
  sf_arena arena;
  sf_map numbers; /* by the digest of the source */
  SF_LIST(variant *) variants;
} known;

static struct {
  sf_arena arena;
  SF_LIST(unit) units;
} batch;

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
sf_status __real_sf_build_drafts(const sf_machine *machine, sf_draft *const *drafts, int count,
                                 sf_module **out_modules, sf_error *err);
sf_status __real_sf_cache_modules(const sf_machine *machine, int count, const char *const *sources,
                                  sf_module **out_modules, sf_error *err);
/* NOLINTEND(bugprone-reserved-identifier) */

void collect_kernels(bool is_wanted) { collects = is_wanted; }

typedef struct {
  uint64_t halves[2];
} digest;

/* SHA-256 of every prelude would take longer than most kernels run. */
static digest digest_of(const char *source) {
  size_t length = strlen(source);
  return (digest){{sf_hash(source, length, 1), sf_hash(source, length, 2)}};
}

static unit *unit_for(const sf_machine *machine, const sf_draft *draft) {
  size_t length = draft->prelude_length;
  for (unit *u = batch.units.items; u && u < batch.units.items + batch.units.count; u++)
    if (u->machine == machine && u->prelude_length == length &&
        !memcmp(u->source.chars, draft->source, length))
      return u;
  unit added = {machine, length, .source = {.arena = &batch.arena}};
  sf_text_add(&added.source, "%.*s", (int)length, draft->source);
  int position = SF_PUSH(&batch.arena, batch.units, added);
  return &batch.units.items[position];
}

/* Variants of one kernel have the same names, so within a unit each gets its number in front. */
static const char *numbered(const variant *owner, const char *name) {
  return sf_format(&batch.arena, "v%d_%s", owner->number, name);
}

static void collect(const sf_machine *machine, const sf_draft *draft) {
  digest key = digest_of(draft->source);
  if (sf_map_get(&known.numbers, &key, sizeof key) ||
      draft->variant.class.scheduler == SF_SCHEDULER_TILES)
    return;
  variant *added = SF_NEW(&known.arena, variant, 1);
  added->module.target = sf_target_of(machine);
  added->number = SF_PUSH(&known.arena, known.variants, added);
  sf_map_put(&known.numbers, &known.arena, &key, sizeof key, added->number);
  unit *u = unit_for(machine, draft);
  SF_PUSH(&batch.arena, u->variants, added);
  for (int i = 0; i < draft->variant.entry_count; i++) {
    const char *name = draft->variant.entries[i].name, *own = numbered(added, name);
    sf_function *function = sf_arena_alloc(&known.arena, sizeof *function + strlen(name) + 1);
    *function = (sf_function){added->module.target, .next = added->module.functions};
    memcpy(function->name, name, strlen(name) + 1);
    added->module.functions = function;
    sf_text_add(&u->source, "#undef %s\n#define %s %s\n", name, name, own);
    sf_text_add(&u->source, "#undef %s_params\n#define %s_params %s_params\n", name, name, own);
  }
  sf_text_add(&u->source, "%s", draft->source + draft->prelude_length);
}

static void take_functions(variant *built, sf_module *whole) {
  for (sf_function *own = built->module.functions, *found; own; own = own->next) {
    if (sf_module_function(whole, numbered(built, own->name), &found, NULL) != SF_OK) return;
    own->handle = found->handle;
  }
  built->module.handle = whole->handle;
}

/* If a unit fails, its kernels are left to be built alone, which finds the program at fault. */
int build_batch(void) {
  int count = 0;
  for (int i = 0; i < batch.units.count; i++) {
    const unit *u = &batch.units.items[i];
    const char *source = u->source.chars;
    sf_module *whole;
    if (__real_sf_cache_modules(u->machine, 1, &source, &whole, NULL) != SF_OK) continue;
    for (int k = 0; k < u->variants.count; k++) take_functions(u->variants.items[k], whole);
    count += u->variants.count;
  }
  sf_arena_free(&batch.arena);
  memset(&batch, 0, sizeof batch);
  return count;
}

static sf_module *built_module(const char *source) {
  digest key = digest_of(source);
  const int64_t *number = sf_map_get(&known.numbers, &key, sizeof key);
  sf_module *module = number ? &known.variants.items[*number]->module : NULL;
  return module && module->handle ? module : NULL;
}

/* NOLINTBEGIN(bugprone-reserved-identifier) */
sf_status __wrap_sf_build_drafts(const sf_machine *machine, sf_draft *const *drafts, int count,
                                 sf_module **out_modules, sf_error *err) {
  if (!collects) return __real_sf_build_drafts(machine, drafts, count, out_modules, err);
  for (int i = 0; i < count; i++) collect(machine, drafts[i]);
  return sf_fail(err, SF_ERR_TOOLCHAIN, "the kernels are left for a batch");
}

sf_status __wrap_sf_cache_modules(const sf_machine *machine, int count, const char *const *sources,
                                  sf_module **out_modules, sf_error *err) {
  if (!known.variants.count)
    return __real_sf_cache_modules(machine, count, sources, out_modules, err);
  for (int i = 0; i < count; i++)
    if (!(out_modules[i] = built_module(sources[i])))
      SF_TRY(__real_sf_cache_modules(machine, 1, &sources[i], &out_modules[i], err));
  return SF_OK;
}
/* NOLINTEND(bugprone-reserved-identifier) */
