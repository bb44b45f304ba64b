#include "compile/pack.h"

#include "kernel/classes/assumptions.h"

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define EACH(item, list)                                                                           \
  for (__typeof__(*(list).items) *item = (list).items; item && item < (list).items + (list).count; \
       item++)
/* NOLINTEND(bugprone-macro-parentheses) */

static void pack_code(sf_packed packed) {
  const sf_sym_code *code = packed.original;
  SF_PACK_LIST(packed, code->steps);
  SF_DROP(packed, code->writer);
}

void sf_pack_variant(sf_packed packed) {
  const sf_variant *variant = packed.original;
  pack_code(SF_PACK(packed, variant->code, 1));
  SF_PACK(packed, variant->limits, variant->limit_count);
  sf_packed entries = SF_PACK(packed, variant->entries, variant->entry_count);
  for (const sf_entry *entry = variant->entries; entry < variant->entries + variant->entry_count;
       entry++) {
    SF_PACK_STRING(entries, entry->name);
    SF_PACK(entries, entry->arguments, entry->argument_count);
    SF_DROP(entries, entry->function);
  }
  if (variant->prologue) sf_pack_variant(SF_PACK(packed, variant->prologue, 1));
  SF_DROP(packed, variant->module);
}

static void pack_assumptions(sf_packed packed) {
  const sf_assumptions *assumptions = packed.original;
  if (!assumptions) return;
  pack_code(SF_PACK(packed, assumptions->code, 1));
  SF_PACK_LIST(packed, assumptions->requirements);
  SF_PACK_LIST(packed, assumptions->vectors);
}

/* Only what choosing a class reads. */
static void pack_kernel(sf_packed packed) {
  const sf_kernel *kernel = packed.original;
  SF_PACK_LIST(packed, kernel->terms);
  SF_PACK_LIST(packed, kernel->forms);
  SF_PACK_LIST(packed, kernel->stores);
  SF_DROP(packed, kernel->reducers);
  SF_DROP(packed, kernel->formulas);
  SF_DROP(packed, kernel->interned);
  SF_DROP(packed, kernel->schedule);
  pack_assumptions(SF_PACK(packed, kernel->assumptions, 1));
}

static void pack_family(sf_packed owner, const sf_family *family) {
  pack_kernel(SF_PACK(owner, family->kernel, 1));
  if (family->prologue) pack_kernel(SF_PACK(owner, family->prologue, 1));
  SF_PACK(owner, family->score, 1);
  SF_PACK_STRING(owner, family->name);
  const void *link = (const void *)&family->variants;
  for (const sf_variant *variant = family->variants; variant; variant = variant->next) {
    owner = sf_pack_as(owner, link, variant, sizeof *variant);
    sf_pack_variant(owner);
    SF_PACK(owner, variant->binary.data, variant->binary.size);
    link = &variant->next;
  }
}

static void pack_fields(sf_packed packed, int count) {
  const sf_field *fields = packed.original;
  for (int i = 0; i < count; i++) SF_PACK_STRING(packed, fields[i].text);
}

static void pack_binder(sf_packed packed) {
  const sf_binder *binder = packed.original;
  pack_code(SF_PACK(packed, binder->code, 1));
  sf_packed list = SF_PACK_LIST(packed, binder->arguments);
  EACH(argument, binder->arguments) SF_PACK_STRING(list, argument->name);
  list = SF_PACK_LIST(packed, binder->symbols);
  EACH(name, binder->symbols) SF_PACK_STRING(list, *name);
  list = SF_PACK_LIST(packed, binder->tests);
  EACH(test, binder->tests) {
    SF_PACK_STRING(list, test->text);
    SF_PACK_STRING(list, test->reason);
    SF_PACK_LIST(list, test->symbols);
  }
  list = SF_PACK_LIST(packed, binder->stages);
  EACH(stage, binder->stages) {
    SF_PACK_STRING(list, stage->call);
    pack_fields(SF_PACK_LIST(list, stage->sets), stage->sets.count);
    pack_fields(SF_PACK_LIST(list, stage->stride_sets), stage->stride_sets.count);
    pack_fields(SF_PACK_LIST(list, stage->matches), stage->matches.count);
    SF_PACK_LIST(list, stage->tests);
  }
  list = SF_PACK_LIST(packed, binder->number_tests);
  EACH(test, binder->number_tests) {
    SF_PACK_STRING(list, test->reason);
    SF_PACK_LIST(list, test->steps);
  }
}

static void pack_tensor(sf_packed owner, const sf_tensor_slots *tensor) {
  SF_PACK(owner, tensor->sizes, tensor->rank);
  SF_PACK(owner, tensor->strides, tensor->rank);
}

static void pack_tensors(sf_packed packed, int count) {
  const sf_tensor_slots *tensors = packed.original;
  for (int i = 0; i < count; i++) pack_tensor(packed, &tensors[i]);
}

static void pack_step(sf_packed owner, const sf_image *image, const sf_image_step *step) {
  SF_PACK_LIST(owner, step->allocated);
  SF_PACK_LIST(owner, step->released);
  SF_PACK_LIST(owner, step->used);
  if (step->kind == SF_RUN_KERNELS) {
    const sf_kernel *kernel = sf_family_of(image, step)->kernel;
    SF_PACK(owner, step->extents, kernel->axis_count);
    SF_PACK(owner, step->strides, kernel->axis_count * kernel->forms.count);
    SF_PACK(owner, step->forms, kernel->forms.count);
    SF_PACK(owner, step->scalars, kernel->scalar_count);
    return;
  }
  SF_PACK_STRING(owner, step->name);
  SF_PACK(owner, step->sizes, step->size_count);
  pack_tensors(SF_PACK(owner, step->operands, step->operand_count), step->operand_count);
  pack_tensors(SF_PACK(owner, step->described, step->result_count), step->result_count);
  pack_tensors(SF_PACK(owner, step->results, step->result_count), step->result_count);
}

void sf_pack_image(sf_packed packed) {
  const sf_image *image = packed.original;
  if (!image) return;
  pack_binder(SF_PACK(packed, image->binder, 1));
  sf_packed list = SF_PACK_LIST(packed, image->buffers);
  EACH(buffer, image->buffers) pack_tensor(list, &buffer->whole);
  list = SF_PACK_LIST(packed, image->steps);
  EACH(step, image->steps) pack_step(list, image, step);
  list = SF_PACK_LIST(packed, image->epilogues);
  EACH(step, image->epilogues) pack_step(list, image, step);
  list = SF_PACK_LIST(packed, image->families);
  EACH(family, image->families) pack_family(list, family);
  list = SF_PACK_LIST(packed, image->outputs);
  EACH(output, image->outputs) pack_tensor(list, &output->tensor);
  list = SF_PACK_LIST(packed, image->reasons);
  EACH(reason, image->reasons) SF_PACK_STRING(list, *reason);
  sf_pack_image(SF_PACK(packed, image->careful, 1));
}
