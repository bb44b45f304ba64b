/* Giving families their variants. The cache keeps each under its kernel and class, so that a warm
 * start neither schedules nor renders. */
#include "compile/variant.h"

#include "base/log.h"
#include "codegen/cache.h"
#include "codegen/cache_disk.h"
#include "compile/compilation.h"
#include "compile/pack.h"
#include "kernel/classes/classes.h"
#include "runtime/attention/attention.h"
#include "runtime/generated.h"
#include "runtime/sorting/sorting.h"

#include <stdatomic.h>
#include <stdlib.h>

typedef struct {
  const sf_machine *machine;
  sf_arena arena;
  sf_disk disk;
  SF_LIST(sf_draft *) drafts;
} supply;

static sf_digest key_of(supply *s, const sf_family *family, const sf_class *class) {
  const sf_machine *machine = s->machine;
  const int64_t figures[] = {machine->processors, machine->vector_bytes, machine->max_cluster,
                             machine->shared_per_block};
  size_t bytes = 0;
  const void *kernel = sf_kernel_key(family->kernel, &s->arena, &bytes);
  sf_hasher hasher = sf_start_cache_key(machine);
  sf_hasher_add_string(&hasher, sf_build_id);
  sf_hasher_add(&hasher, figures, sizeof figures);
  sf_hasher_add(&hasher, kernel, bytes);
  if (family->prologue) {
    kernel = sf_kernel_key(family->prologue, &s->arena, &bytes);
    sf_hasher_add(&hasher, kernel, bytes);
  }
  if (family->score) sf_hasher_add(&hasher, family->score, sizeof *family->score);
  sf_hasher_add(&hasher, class, sf_class_bytes(family->kernel));
  return sf_hasher_finish(&hasher);
}

/* Takes the variant, which is one block of the heap. Two threads may both add a class, which only
 * wastes a little memory. */
static sf_status publish(sf_family *family, sf_variant *variant, sf_module *module, sf_error *err) {
  sf_status status = sf_link_variant(variant, module, err);
  if (status != SF_OK) return free(variant), status;
  variant->binary = module->binary;
  variant->next = family->variants;
  while (!atomic_compare_exchange_weak(&family->variants, &variant->next, variant)) continue;
  return SF_OK;
}

static bool recall(supply *s, const sf_wanted_variant *wanted) {
  sf_digest key = key_of(s, wanted->family, &wanted->class);
  sf_blob stored;
  if (sf_is_logged(SF_LOG_IR) || !sf_disk_get(&s->disk, SF_DISK_VARIANT, &key, &stored))
    return false;
  sf_variant *variant = sf_unpack(stored);
  sf_module *module = variant ? sf_cached_module(s->machine, &variant->key) : NULL;
  if (!module) return free(stored.data), false;
  return publish(wanted->family, variant, module, NULL) == SF_OK;
}

static sf_status keep(supply *s, sf_draft *draft, sf_module *module, sf_error *err) {
  sf_archive archive = {.arena = &draft->arena};
  draft->variant.key = module->key;
  sf_pack_variant(sf_pack_root(&archive, &draft->variant, sizeof draft->variant));
  sf_blob packed = sf_finish_archive(&archive);
  sf_digest key = key_of(s, draft->family, &draft->variant.class);
  sf_disk_put(&s->disk, SF_DISK_VARIANT, &key, packed);
  char *own = sf_heap_alloc(packed.size);
  if (!own) return sf_out_of_memory(err);
  sf_unpack((sf_blob){memcpy(own, packed.data, packed.size), packed.size});
  return publish(draft->family, (sf_variant *)own, module, err);
}

static sf_status provide(supply *s, const sf_wanted_variant *wanted, int count, sf_error *err) {
  for (int i = 0; i < count; i++) {
    if (recall(s, &wanted[i])) continue;
    sf_draft *draft = SF_NEW(&s->arena, sf_draft, 1);
    SF_PUSH(&s->arena, s->drafts, draft);
    SF_TRY(sf_draft_variant(draft, wanted[i].family, s->machine, &wanted[i].class, err));
  }
  sf_module **modules = SF_NEW(&s->arena, sf_module *, s->drafts.count);
  SF_TRY(sf_build_drafts(s->machine, s->drafts.items, s->drafts.count, modules, err));
  for (int i = 0; i < s->drafts.count; i++) SF_TRY(keep(s, s->drafts.items[i], modules[i], err));
  return SF_OK;
}

static sf_status rescued_provide(supply *s, const sf_wanted_variant *wanted, int count,
                                 sf_error *err) {
  sf_status status;
  SF_RESCUED(status, provide(s, wanted, count, err), sf_out_of_memory(err));
  return status;
}

sf_status sf_provide_variants(const sf_machine *machine, const sf_wanted_variant *wanted, int count,
                              sf_error *err) {
  supply s = {.machine = machine};
  sf_disk_open(&s.disk, NULL); /* building reports a wrong setting */
  sf_status status = rescued_provide(&s, wanted, count, err);
  for (int i = 0; i < s.drafts.count; i++) sf_discard_draft(s.drafts.items[i]);
  sf_disk_close(&s.disk);
  sf_arena_free(&s.arena);
  return status;
}

static bool is_among(const sf_wanted_variant *all, int count, const sf_wanted_variant *one) {
  for (int i = 0; i < count; i++)
    if (all[i].family == one->family &&
        !memcmp(&all[i].class, &one->class, sf_class_bytes(one->family->kernel)))
      return true;
  return false;
}

static bool foresee_attention(const sf_running *run, const sf_image_step *step,
                              sf_wanted_variant *out_wanted, int64_t out_sizes[2]) {
  sf_attention_choice choice;
  if (!sf_choose_attention(run, step, &choice) || !sf_has_work(&choice)) return false;
  out_wanted->family = sf_family_of(run->image, step);
  memcpy(&out_wanted->class, &choice.class, sf_class_bytes(out_wanted->family->kernel));
  out_sizes[0] = choice.call.queries;
  out_sizes[1] = choice.call.keys;
  return true;
}

static bool foresee_sort(const sf_running *run, const sf_image_step *step,
                         sf_wanted_variant *out_wanted, int64_t out_sizes[2]) {
  out_wanted->family = sf_family_of(run->image, step);
  sf_sort_class(step, &out_wanted->class);
  for (int axis = 0; axis < 2; axis++) out_sizes[axis] = run->slots[step->operands->sizes[axis]];
  return sf_generates_sort(run, step);
}

bool sf_foresee_variant(const sf_running *run, int *number, sf_wanted_variant *out_wanted,
                        int64_t out_sizes[2]) {
  const sf_image_step *step = &run->image->steps.items[*number];
  if (step->has_score) return ++*number, foresee_attention(run, step, out_wanted, out_sizes);
  if (sf_is_sort(step)) return ++*number, foresee_sort(run, step, out_wanted, out_sizes);
  sf_matmul_choice choice;
  choice.epilogue = NULL;
  choice.steps = 1;
  if (sf_may_generate(step)) sf_choose_matmul(run, *number, &choice);
  if (!choice.epilogue && step->kind == SF_RUN_KERNELS &&
      sf_classify_step(run, step, &choice.geometry, &choice.class))
    choice.epilogue = step;
  *number += choice.steps;
  if (!choice.epilogue) return false;
  out_wanted->family = sf_family_of(run->image, choice.epilogue);
  memcpy(&out_wanted->class, &choice.class, sf_class_bytes(choice.geometry.kernel));
  out_sizes[0] = choice.geometry.outer_size;
  out_sizes[1] = choice.geometry.inner_size;
  return true;
}

/* Looks ahead as far as the sizes are known, so that a graph's kernels build side by side. */
sf_status sf_add_variants(const sf_running *run, int first, const sf_family *family,
                          const sf_class *class, sf_error *err) {
  const sf_image *image = run->image;
  sf_wanted_variant *wanted =
      sf_heap_alloc(sizeof *wanted * (size_t)(image->steps.count - first + 1));
  if (!wanted) return sf_out_of_memory(err);
  int count = 0;
  for (int i = first; i < image->steps.count && !image->steps.items[i].stage;) {
    sf_wanted_variant *next = &wanted[count];
    int64_t sizes[2];
    if (!sf_foresee_variant(run, &i, next, sizes) || sf_find_variant(next->family, &next->class) ||
        is_among(wanted, count, next))
      continue;
    sf_log(SF_LOG_BUILD, "%s needs a new %s variant, for %" PRId64 " by %" PRId64 " elements",
           next->family->name,
           next->family->score || next->family->is_sort ? "tiled" : sf_scheduler_name(&next->class),
           sizes[0], sizes[1]);
    count++;
  }
  /* Another thread may have completed the family meanwhile, which changes what a matmul chooses. */
  wanted[count].family = &image->families.items[family - image->families.items];
  memcpy(&wanted[count].class, class, sf_class_bytes(family->kernel));
  count += !is_among(wanted, count, &wanted[count]) && !sf_find_variant(family, class);
  _Atomic bool *has_batches = &((sf_compilation *)image)->has_batches;
  sf_status status = sf_slot_of_few_rows(run) >= 0 && !atomic_exchange(has_batches, true)
                         ? sf_provide_for_batches(run, wanted, count, err)
                         : sf_provide_variants(run->program->machine, wanted, count, err);
  free(wanted);
  return status;
}

void sf_free_variants(sf_family *family) {
  for (sf_variant *variant = family->variants, *next = NULL; variant; variant = next) {
    next = variant->next;
    free(variant);
  }
}
