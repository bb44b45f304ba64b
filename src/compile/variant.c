/* The second half of the pipeline, run once for each class: schedule, lower, render, build. */
#include "runtime/variant.h"

#include "codegen/cache.h"
#include "codegen/render.h"
#include "compile/inspect.h"
#include "schedule/auto/auto.h"

#include <stdatomic.h>
#include <stdlib.h>

const sf_variant *sf_find_variant(const sf_family *family, const sf_class *class) {
  size_t bytes = sf_class_bytes(family->kernel);
  const sf_variant *variant = family->variants;
  while (variant && memcmp(&variant->class, class, bytes) != 0) variant = variant->next;
  return variant;
}

static sf_entry describe_entry(sf_variant *variant, const sf_ir *ir, const char *name) {
  sf_sym_code *code = variant->code;
  sf_entry entry = {.name = sf_arena_string(&variant->arena, name),
                    .blocks = sf_sym_code_slot(code, ir->blocks),
                    .argument_count = ir->arguments.count,
                    .arguments =
                        SF_COPY(&variant->arena, ir->arguments.items, ir->arguments.count)};
  for (int i = 0; i < SF_COUNT(entry.threads); i++)
    entry.threads[i] = sf_sym_code_slot(code, ir->threads[i]);
  entry.cluster = sf_sym_code_slot(code, ir->cluster);
  entry.shared_bytes = sf_sym_code_slot(code, ir->shared_bytes);
  for (int i = 0; i < entry.argument_count; i++) {
    sf_sym *size = &entry.arguments[i].size;
    if (size->id) size->id = (uint32_t)sf_sym_code_slot(code, *size);
  }
  return entry;
}

static sf_status describe_launches(sf_draft *draft, const char *const *names, sf_error *err) {
  sf_variant *variant = draft->variant;
  const sf_schedule *s = &draft->schedule;
  variant->code = sf_sym_code_create(&variant->arena, draft->env);
  variant->scratch_bytes = sf_sym_code_slot(variant->code, draft->lowered.scratch_bytes);
  variant->limits = SF_NEW(&variant->arena, int, s->limits.count);
  for (; variant->limit_count < s->limits.count; variant->limit_count++) {
    sf_limit limit = s->limits.items[variant->limit_count];
    variant->limits[variant->limit_count] =
        sf_sym_code_slot(variant->code, sf_sym_le(s->env, limit.size, limit.most));
  }
  variant->entry_count = draft->lowered.launches.count;
  variant->entries = SF_NEW(&variant->arena, sf_entry, variant->entry_count);
  bool fits = true;
  for (int i = 0; i < variant->entry_count; i++) {
    variant->entries[i] = describe_entry(variant, draft->lowered.launches.items[i], names[i]);
    fits &= variant->entries[i].argument_count <= SF_MAX_ARGUMENTS;
  }
  if (!fits || sf_sym_code_size(variant->code) > SF_MAX_VARIANT_SLOTS)
    return sf_fail(err, SF_ERR_LIMIT,
                   "kernel %s needs too many sizes. Give its operands fewer axes.", names[0]);
  return sf_env_status(draft->env, err);
}

static sf_status write_source(sf_draft *draft, const sf_machine *machine, sf_error *err) {
  const sf_class *class = &draft->variant->class;
  sf_schedule_start(&draft->schedule, &draft->arena, draft->env, draft->family->kernel, machine,
                    class);
  sf_run_scheduler(&draft->schedule);
  SF_TRY(sf_order_stages(&draft->schedule, &draft->order, err));
  SF_TRY(sf_inspect_schedule(&draft->schedule, &draft->order, err));
  SF_TRY(sf_lower(&draft->schedule, &draft->order, &draft->lowered, err));
  SF_TRY(sf_inspect_loops(&draft->schedule, &draft->lowered, err));

  const char **names = SF_NEW(&draft->arena, const char *, draft->lowered.launches.count);
  for (int i = 0; i < draft->lowered.launches.count; i++)
    names[i] =
        sf_format(&draft->arena, "%s_%s_%d", sf_scheduler_name(class), draft->family->name, i);
  draft->source = sf_render_source(&draft->arena, &draft->lowered, names, &draft->prelude_length);
  if (draft->schedule.notes)
    draft->source = sf_format(&draft->arena, "%.*s%s%s", (int)draft->prelude_length, draft->source,
                              draft->schedule.notes, draft->source + draft->prelude_length);
  return describe_launches(draft, names, err);
}

sf_status sf_draft_variant(sf_draft *draft, sf_family *family, const sf_machine *machine,
                           const sf_class *class, sf_error *err) {
  draft->family = family;
  draft->env = sf_env_create();
  draft->variant = sf_heap_alloc(sizeof *draft->variant);
  if (!draft->env || !draft->variant) return sf_out_of_memory(err);
  memcpy(&draft->variant->class, class, sf_class_bytes(family->kernel));
  sf_status status;
  SF_RESCUED(status, write_source(draft, machine, err), sf_out_of_memory(err));
  return status;
}

/* Two threads may both add a class, which only wastes a little memory. */
static sf_status publish(sf_draft *draft, sf_module *module, sf_error *err) {
  sf_variant *variant = draft->variant;
  for (int i = 0; i < variant->entry_count; i++)
    SF_TRY(
        sf_module_function(module, variant->entries[i].name, &variant->entries[i].function, err));
  variant->next = draft->family->variants;
  while (!atomic_compare_exchange_weak(&draft->family->variants, &variant->next, variant)) continue;
  draft->variant = NULL;
  return SF_OK;
}

sf_status sf_build_drafts(const sf_machine *machine, sf_draft *const *drafts, int count,
                          sf_error *err) {
  const char **sources = sf_heap_alloc(sizeof(char *) * (size_t)(count + 1));
  sf_module **modules = sf_heap_alloc(sizeof(sf_module *) * (size_t)(count + 1));
  sf_status status = sources && modules ? SF_OK : sf_out_of_memory(err);
  for (int i = 0; i < count && status == SF_OK; i++) sources[i] = drafts[i]->source;
  if (status == SF_OK) status = sf_cache_modules(machine, count, sources, modules, err);
  for (int i = 0; i < count && status == SF_OK; i++) status = publish(drafts[i], modules[i], err);
  free(sources);
  free(modules);
  return status;
}

static void free_variant(sf_variant *variant) {
  if (variant) sf_arena_free(&variant->arena);
  free(variant);
}

void sf_discard_draft(sf_draft *draft) {
  free_variant(draft->variant);
  if (draft->env) sf_env_release(draft->env);
  sf_arena_free(&draft->arena);
}

void sf_free_variants(sf_family *family) {
  for (sf_variant *variant = family->variants, *next = NULL; variant; variant = next) {
    next = variant->next;
    free_variant(variant);
  }
}
