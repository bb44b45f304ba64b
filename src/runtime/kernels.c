/* Running a fused group: its numbers choose a variant. */
#include "kernel/classes/classes.h"
#include "runtime/generated.h"
#include "runtime/replay.h"

void sf_set_blocking(const sf_running *run, bool is_blocking) {
  if (run->host->blocking) run->host->blocking(run->host->context, is_blocking);
}

static sf_scalar scalar_of(const sf_running *run, sf_scalar_slot source) {
  if (source.slot >= 0) return (sf_scalar){.integer = run->slots[source.slot]};
  return sf_scalar_argument(&run->arguments[source.argument], source.dtype);
}

static int64_t origin_of(const sf_running *run, sf_form_slots form) {
  return (int64_t)((uintptr_t)run->blocks[form.buffer].data +
                   (uint64_t)run->slots[form.origin] * (uint64_t)form.bytes);
}

bool sf_bind_step(const sf_running *run, const sf_image_step *step, sf_geometry *g) {
  const sf_kernel *kernel = g->kernel = sf_family_of(run->image, step)->kernel;
  const int64_t *slots = run->slots;
  int forms = kernel->forms.count;
  uint32_t empty_axes = 0;
  g->machine = run->program->machine;
  g->workers = run->workers;
  for (int axis = 0; axis < kernel->axis_count; axis++) {
    g->extents[axis] = slots[step->extents[axis]];
    empty_axes |= (uint32_t)!g->extents[axis] << axis;
    for (int form = 0; form < forms; form++)
      g->strides[axis][form] = slots[step->strides[axis * forms + form]];
  }
  bool stores = !empty_axes;
  for (int i = 0; i < kernel->stores.count && !stores; i++)
    stores = !(sf_level_axes(kernel, kernel->stores.items[i].span) & empty_axes);
  if (!stores) return false;
  for (int form = 0; form < forms; form++) g->origins[form] = origin_of(run, step->forms[form]);
  for (int i = 0; i < kernel->scalar_count; i++) g->scalars[i] = scalar_of(run, step->scalars[i]);
  return true;
}

bool sf_classify_step(const sf_running *run, const sf_image_step *step, sf_geometry *g,
                      sf_class *out_class) {
  if (!sf_bind_step(run, step, g)) return false;
  const sf_image_step *end = run->image->steps.items + run->image->steps.count;
  g->precedes_matmul = step + 1 < end && sf_may_generate(step + 1);
  sf_classify(g, out_class);
  return true;
}

static const char *reason_of(const sf_image *image, int64_t code) {
  for (int i = 0; i < image->reasons.count; i++)
    if (sf_reason_code(image->reasons.items[i]) == code) return image->reasons.items[i];
  return "a value is outside its operator's domain.";
}

sf_status sf_take_fault(const sf_running *run, sf_error *err) {
  volatile int64_t *record = run->faults;
  if (!record[0]) return SF_OK;
  const char *aftermath = run->program->machine->device.kind == SF_DEVICE_CUDA
                              ? " This call or an earlier one met that, and it has stopped the GPU "
                                "for this process."
                              : "";
  if (record[2] < 0)
    return sf_fail(err, SF_ERR_DOMAIN, "%s%s", reason_of(run->image, record[1]), aftermath);
  return sf_fail(err, SF_ERR_INDEX,
                 "index %" PRId64 " is out of range for an axis whose size is %" PRId64 ", in a "
                 "gather or scatter. Clamp or mask the indices first.%s",
                 record[1], record[2], aftermath);
}

/* `matmul` is NULL unless the variant has a main loop, whose scratch comes first. */
static sf_status launch(const sf_running *run, const sf_variant *variant,
                        const sf_geometry *geometry, const sf_matmul_choice *matmul,
                        sf_error *err) {
  enum { LONG_WORK = 1 << 16 };
  const sf_host *host = run->host;
  const sf_tiling *tiling = &variant->class.tiling;
  sf_variant_sizes sizes;
  SF_TRY(sf_size_variant(variant, geometry, &sizes, err));
  const sf_tile_problem *problem = matmul ? &matmul->problem : NULL;
  sf_launch_context context = {.stream = host->stream,
                               .faults = run->faults,
                               .piece = run->piece,
                               .problem = problem,
                               .prologues = matmul ? matmul->prologues : NULL};
  int64_t own_bytes = problem ? sf_loop_scratch_bytes(problem, tiling) : 0;
  int64_t scratch_bytes = own_bytes + sizes.slots[variant->scratch_bytes];
  sf_memory_block scratch = {0};
  if (scratch_bytes) {
    SF_TRY(sf_take_scratch(run, scratch_bytes, &scratch, err));
    context.loop_scratch = scratch.data;
    context.scratch = scratch.data + own_bytes;
  }
  bool blocks = geometry->machine->device.kind == SF_DEVICE_CPU && !sf_is_open(run->piece) &&
                (problem || geometry->outer_size * geometry->inner_size >= LONG_WORK);
  if (blocks) sf_set_blocking(run, true);
  sf_status status = sf_launch_variant(variant, geometry, &sizes, &context, err);
  if (blocks) sf_set_blocking(run, false);
  if (scratch.is_held) host->release(host->context, scratch.owner);
  return status;
}

sf_status sf_obtain_variant(const sf_running *run, int number, const sf_family *family,
                            const sf_class *class, sf_variant **variant, sf_error *err) {
  const sf_program *program = run->program;
  sf_status status = SF_OK;
  sf_module *module = NULL;
  sf_set_blocking(run, true);
  if (!*variant) status = program->add_variants(run, number, family, class, err);
  *variant = sf_find_variant(family, class);
  if (status == SF_OK && !(*variant)->module)
    status = sf_load_module(program->machine, &(*variant)->key, (*variant)->binary, &module, err);
  if (module) status = sf_link_variant(*variant, module, err);
  sf_set_blocking(run, false);
  return status;
}

static sf_status run_variant(const sf_running *run, int number, const sf_family *family,
                             sf_variant *variant, const sf_class *class,
                             const sf_geometry *geometry, const sf_matmul_choice *matmul,
                             sf_error *err) {
  if (!variant || !variant->module)
    SF_TRY(sf_obtain_variant(run, number, family, class, &variant, err));
  SF_TRY(launch(run, variant, geometry, matmul, err));
  bool is_done = geometry->machine->device.kind == SF_DEVICE_CPU;
  return family->may_fault && is_done ? sf_take_fault(run, err) : SF_OK;
}

sf_status sf_run_kernels(const sf_running *run, int number, sf_error *err) {
  const sf_image_step *step = &run->image->steps.items[number];
  const sf_family *family = sf_family_of(run->image, step);
  sf_geometry geometry;
  sf_class class;
  if (!sf_classify_step(run, step, &geometry, &class)) return SF_OK;
  sf_variant *variant = sf_find_variant(family, &class);
  if (!variant && family->is_complete) {
    sf_general_class(family->kernel, run->program->machine, &class);
    sf_arrange_generally(&geometry);
    variant = sf_find_variant(family, &class);
  }
  return run_variant(run, number, family, variant, &class, &geometry, NULL, err);
}

sf_status sf_run_generated(const sf_running *run, int number, sf_matmul_choice *choice,
                           sf_error *err) {
  const sf_family *family = sf_family_of(run->image, choice->epilogue);
  for (int form = 0; form < family->kernel->forms.count; form++)
    if (choice->epilogue->forms[form].buffer)
      choice->geometry.origins[form] = origin_of(run, choice->epilogue->forms[form]);
  return run_variant(run, number, family, sf_find_variant(family, &choice->class), &choice->class,
                     &choice->geometry, choice, err);
}
