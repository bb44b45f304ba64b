/* The second half of the pipeline, run once for each class: schedule, lower, render, build. */
#include "compile/variant.h"

#include "codegen/attention/text.h"
#include "codegen/cache.h"
#include "codegen/render.h"
#include "codegen/sorting/text.h"
#include "compile/inspect.h"
#include "kernel/classes/tiles.h"
#include "schedule/auto/auto.h"

#include <stdlib.h>

const sf_ir *sf_launch_of_entry(const sf_draft *draft, int entry) {
  sf_ir *const *launches = draft->lowered.launches.items;
  return launches[sf_max(entry + 1 - sf_entries_of(*launches), 0)];
}

static sf_entry describe_entry(sf_draft *draft, const sf_ir *ir, const char *name) {
  sf_sym_code *code = draft->variant.code;
  sf_entry entry = {.name = name,
                    .blocks = sf_sym_code_slot(code, ir->blocks),
                    .argument_count = ir->arguments.count,
                    .arguments = SF_COPY(&draft->arena, ir->arguments.items, ir->arguments.count)};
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
  sf_variant *variant = &draft->variant;
  const sf_schedule *s = &draft->schedule;
  variant->code = sf_sym_code_create(&draft->arena, draft->env);
  variant->scratch_bytes = sf_sym_code_slot(variant->code, draft->lowered.scratch_bytes);
  variant->limits = SF_NEW(&draft->arena, int, s->limits.count);
  for (; variant->limit_count < s->limits.count; variant->limit_count++) {
    sf_limit limit = s->limits.items[variant->limit_count];
    variant->limits[variant->limit_count] = sf_sym_code_slot(variant->code, limit.holds);
  }
  variant->entries = SF_NEW(&draft->arena, sf_entry, variant->entry_count);
  bool fits = true;
  for (int i = 0; i < variant->entry_count; i++) {
    variant->entries[i] = describe_entry(draft, sf_launch_of_entry(draft, i), names[i]);
    fits &= variant->entries[i].argument_count <= SF_MAX_ARGUMENTS;
  }
  if (!fits || sf_sym_code_size(variant->code) > SF_MAX_VARIANT_SLOTS)
    return sf_fail(err, SF_ERR_LIMIT,
                   "kernel %s needs too many sizes. Give its operands fewer axes.", names[0]);
  return sf_env_status(draft->env, err);
}

static sf_status schedule_and_lower(sf_draft *draft, const sf_kernel *kernel,
                                    const sf_machine *machine, sf_error *err) {
  draft->env = sf_env_create();
  if (!draft->env) return sf_out_of_memory(err);
  sf_schedule_start(&draft->schedule, &draft->arena, draft->env, kernel, machine,
                    &draft->variant.class);
  sf_run_scheduler(&draft->schedule);
  SF_TRY(sf_order_stages(&draft->schedule, &draft->order, err));
  SF_TRY(sf_inspect_schedule(&draft->schedule, &draft->order, err));
  SF_TRY(sf_lower(&draft->schedule, &draft->order, &draft->lowered, err));
  return sf_inspect_loops(&draft->schedule, &draft->lowered, err);
}

static sf_status draft_prologue(sf_draft *draft, const sf_machine *machine, sf_error *err) {
  sf_draft *own = draft->prologue = SF_NEW(&draft->arena, sf_draft, 1);
  const sf_kernel *kernel = draft->family->prologue;
  sf_prologue_class(kernel, machine, draft->variant.class.tiling.prologue_lanes,
                    &own->variant.class);
  SF_TRY(schedule_and_lower(own, kernel, machine, err));
  own->lowered.launches.items[0]->staged_form = sf_staged_form(kernel);
  own->variant.entry_count = 1;
  draft->variant.prologue = &own->variant;
  return describe_launches(own, &draft->family->name, err);
}

/* Where a host half works out the launches, the entries have only names. */
static sf_status name_entries(sf_draft *draft, int count, const char *const *names, sf_error *err) {
  sf_variant *variant = &draft->variant;
  draft->env = sf_env_create();
  if (!draft->env) return sf_out_of_memory(err);
  variant->code = sf_sym_code_create(&draft->arena, draft->env);
  variant->entry_count = count;
  variant->entries = SF_NEW(&draft->arena, sf_entry, count);
  for (int i = 0; i < count; i++) variant->entries[i].name = names[i];
  return SF_OK;
}

static sf_status write_attention(sf_draft *draft, const sf_machine *machine, sf_error *err) {
  bool plans = machine->is_cuda && draft->family->score->gradient_count;
  const char *const names[] = {[SF_ATTEND] = plans ? "attention_plans" : draft->family->name,
                               [SF_SUMMARISE] = "attention_summaries",
                               [SF_MERGE] = plans ? draft->family->name : "attention_merge"};
  const sf_class *class = &draft->variant.class;
  draft->source = sf_attention_source(&draft->arena, machine, draft->family->score, class, names,
                                      &draft->prelude_length);
  return name_entries(draft, (int)sf_min(sf_attention_entries(&class->tiling), SF_COUNT(names)),
                      names, err);
}

static sf_status write_sort(sf_draft *draft, const sf_machine *machine, sf_error *err) {
  const char *const names[] = {[SF_SORT_PIECES] = "sort_pieces", [SF_MERGE_PIECES] = "sort_merge"};
  draft->source =
      sf_sort_source(&draft->arena, machine, &draft->variant.class, names, &draft->prelude_length);
  return name_entries(draft, SF_COUNT(names), names, err);
}

static sf_status write_source(sf_draft *draft, const sf_machine *machine, sf_error *err) {
  if (draft->family->score) return write_attention(draft, machine, err);
  if (draft->family->is_sort) return write_sort(draft, machine, err);
  SF_TRY(schedule_and_lower(draft, draft->family->kernel, machine, err));
  if (draft->variant.class.tiling.prologue_parts) SF_TRY(draft_prologue(draft, machine, err));
  const sf_ir *prologue = draft->prologue ? draft->prologue->lowered.launches.items[0] : NULL;
  const sf_ir *first = draft->lowered.launches.items[0];
  if (first->tiling && !sf_sym_is(draft->env, first->shared_bytes, 0))
    return sf_fail(err, SF_ERR_INTERNAL, "the epilogue %s needs memory of its own",
                   draft->family->name);
  draft->variant.entry_count = sf_entries_of(first) + draft->lowered.launches.count - 1;
  const char **names = SF_NEW(&draft->arena, const char *, draft->variant.entry_count);
  for (int i = 0; i < draft->variant.entry_count; i++)
    names[i] = sf_format(&draft->arena, "%s_%s_%d", draft->schedule.name, draft->family->name, i);
  draft->source =
      sf_render_source(&draft->arena, &draft->lowered, prologue, names, &draft->prelude_length);
  if (*draft->schedule.comments)
    draft->source = sf_format(&draft->arena, "%.*s%s%s", (int)draft->prelude_length, draft->source,
                              draft->schedule.comments, draft->source + draft->prelude_length);
  return describe_launches(draft, names, err);
}

sf_status sf_draft_variant(sf_draft *draft, sf_family *family, const sf_machine *machine,
                           const sf_class *class, sf_error *err) {
  draft->family = family;
  memcpy(&draft->variant.class, class, sf_class_bytes(family->kernel));
  sf_status status;
  SF_RESCUED(status, write_source(draft, machine, err), sf_out_of_memory(err));
  return status;
}

sf_status sf_build_drafts(const sf_machine *machine, sf_draft *const *drafts, int count,
                          sf_module **out_modules, sf_error *err) {
  const char **sources = sf_heap_alloc(sizeof(char *) * (size_t)(count + 1));
  if (!sources) return sf_out_of_memory(err);
  for (int i = 0; i < count; i++) sources[i] = drafts[i]->source;
  sf_status status = sf_cache_modules(machine, count, sources, out_modules, err);
  free(sources);
  return status;
}

void sf_discard_draft(sf_draft *draft) {
  if (draft->prologue) sf_discard_draft(draft->prologue);
  if (draft->env) sf_env_release(draft->env);
  sf_arena_free(&draft->arena);
}
