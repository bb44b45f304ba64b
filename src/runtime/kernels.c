/* Running a fused group: its numbers choose a variant. */
#include "kernel/classes/classes.h"
#include "runtime/program.h"

void sf_set_blocking(const sf_running *run, bool is_blocking) {
  if (run->host->blocking) run->host->blocking(run->host->context, is_blocking);
}

static sf_scalar scalar_of(const sf_running *run, sf_scalar_slot source) {
  if (source.slot >= 0) return (sf_scalar){.integer = run->slots[source.slot]};
  return sf_scalar_argument(&run->arguments[source.argument], source.dtype);
}

bool sf_classify_step(const sf_running *run, const sf_image_step *step, sf_geometry *g,
                      sf_class *out_class) {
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
  for (int form = 0; form < forms; form++) {
    sf_form_slots own = step->forms[form];
    g->origins[form] = (int64_t)((uintptr_t)run->blocks[own.buffer].data +
                                 (uint64_t)slots[own.origin] * (uint64_t)own.bytes);
  }
  for (int i = 0; i < kernel->scalar_count; i++) g->scalars[i] = scalar_of(run, step->scalars[i]);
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

static sf_status launch(const sf_running *run, const sf_variant *variant,
                        const sf_geometry *geometry, sf_error *err) {
  enum { LONG_WORK = 1 << 16 };
  const sf_host *host = run->host;
  sf_variant_sizes sizes;
  SF_TRY(sf_size_variant(variant, geometry, &sizes, err));
  sf_launch_context context = {.stream = host->stream, .faults = run->faults};
  int64_t scratch_bytes = sizes.slots[variant->scratch_bytes];
  void *scratch_owner = NULL;
  if (scratch_bytes) {
    sf_tensor scratch = {.dtype = SF_UINT8,
                         .device = geometry->machine->device,
                         .rank = 1,
                         .sizes = {scratch_bytes + SF_SCRATCH_ALIGNMENT},
                         .strides = {1}};
    SF_TRY(host->allocate(host->context, &scratch, err));
    context.scratch = (char *)scratch.data + -(uintptr_t)scratch.data % SF_SCRATCH_ALIGNMENT;
    scratch_owner = scratch.owner;
  }
  bool blocks = geometry->machine->device.kind == SF_DEVICE_CPU &&
                geometry->outer_size * geometry->inner_size >= LONG_WORK;
  if (blocks) sf_set_blocking(run, true);
  sf_status status = sf_launch_variant(variant, geometry, &sizes, &context, err);
  if (blocks) sf_set_blocking(run, false);
  if (scratch_bytes) host->release(host->context, scratch_owner);
  return status;
}

/* For a class that has no variant yet, or one that is not loaded. */
static sf_status obtain_variant(const sf_running *run, int number, sf_geometry *geometry,
                                sf_class *class, sf_variant **variant, sf_error *err) {
  const sf_program *program = run->program;
  const sf_family *family = sf_family_of(run->image, &run->image->steps.items[number]);
  if (!*variant && family->is_complete) {
    sf_general_class(family->kernel, program->machine, class);
    sf_arrange_generally(geometry);
    *variant = sf_find_variant(family, class);
  }
  if (*variant && (*variant)->module) return SF_OK;
  sf_status status = SF_OK;
  sf_module *module = NULL;
  sf_set_blocking(run, true);
  for (; !*variant && status == SF_OK; *variant = sf_find_variant(family, class))
    status = program->add_variants(run, number, err);
  if (status == SF_OK && !(*variant)->module)
    status = sf_load_module(program->machine, &(*variant)->key, (*variant)->binary, &module, err);
  if (module) status = sf_link_variant(*variant, module, err);
  sf_set_blocking(run, false);
  return status;
}

sf_status sf_run_kernels(const sf_running *run, int number, sf_error *err) {
  const sf_image_step *step = &run->image->steps.items[number];
  const sf_family *family = sf_family_of(run->image, step);
  sf_geometry geometry;
  sf_class class;
  if (!sf_classify_step(run, step, &geometry, &class)) return SF_OK;
  sf_variant *variant = sf_find_variant(family, &class);
  if (!variant || !variant->module)
    SF_TRY(obtain_variant(run, number, &geometry, &class, &variant, err));
  SF_TRY(launch(run, variant, &geometry, err));
  bool is_done = geometry.machine->device.kind == SF_DEVICE_CPU;
  return family->may_fault && is_done ? sf_take_fault(run, err) : SF_OK;
}
