/* Running a fused group: its numbers choose a variant, which is built if no call has needed it. */
#include "base/log.h"
#include "kernel/classes/classes.h"
#include "runtime/program.h"

#include <stdlib.h>

void sf_set_blocking(const sf_running *run, bool is_blocking) {
  if (run->host->blocking) run->host->blocking(run->host->context, is_blocking);
}

static sf_scalar scalar_of(const sf_running *run, const sf_run_step *step, int number) {
  if (step->scalars[number] >= 0) return (sf_scalar){.integer = run->slots[step->scalars[number]]};
  const sf_node *input =
      sf_node_of(run->program->graph, step->planned->group->scalars.items[number].input);
  return sf_scalar_argument(&run->arguments[input->memory.position], input->dtype);
}

bool sf_classify_step(const sf_running *run, const sf_run_step *step, sf_geometry *g,
                      sf_class *out_class) {
  const sf_kernel *kernel = g->kernel = step->family->kernel;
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
    stores = !(sf_role_axes(kernel, kernel->stores.items[i].span) & empty_axes);
  if (!stores) return false;
  for (int form = 0; form < forms; form++) {
    sf_form_slots own = step->forms[form];
    g->origins[form] = (int64_t)((uintptr_t)run->blocks[own.buffer].data +
                                 (uint64_t)slots[own.origin] * (uint64_t)own.bytes);
  }
  for (int i = 0; i < kernel->scalar_count; i++) g->scalars[i] = scalar_of(run, step, i);
  sf_classify(g, out_class);
  return true;
}

static bool is_drafted(sf_draft *const *drafts, int count, const sf_family *family,
                       const sf_class *class) {
  for (int i = 0; i < count; i++)
    if (drafts[i]->family == family &&
        !memcmp(&drafts[i]->variant->class, class, sf_class_bytes(family->kernel)))
      return true;
  return false;
}

/* Looks ahead as far as the sizes are known, so that a graph's kernels build side by side. */
static sf_status draft_missing(const sf_running *run, int first, sf_draft **drafts, int *count,
                               sf_error *err) {
  const sf_program *program = run->program;
  for (int i = first; i < program->steps.count && !program->steps.items[i].stage; i++) {
    const sf_run_step *step = &program->steps.items[i];
    sf_geometry geometry;
    sf_class class;
    if (!step->family || !sf_classify_step(run, step, &geometry, &class) ||
        sf_find_variant(step->family, &class) || is_drafted(drafts, *count, step->family, &class))
      continue;
    sf_log(SF_LOG_BUILD, "%s needs a new %s variant, for %" PRId64 " by %" PRId64 " elements",
           step->family->name, sf_scheduler_name(&class), geometry.outer_size, geometry.inner_size);
    sf_draft *draft = drafts[*count] = sf_heap_alloc(sizeof *draft);
    if (!draft) return sf_out_of_memory(err);
    ++*count;
    SF_TRY(sf_draft_variant(draft, step->family, program->machine, &class, err));
  }
  return SF_OK;
}

static sf_status build_missing(const sf_running *run, int first, sf_error *err) {
  sf_draft **drafts = sf_heap_alloc(sizeof(sf_draft *) * (size_t)run->program->steps.count);
  if (!drafts) return sf_out_of_memory(err);
  int count = 0;
  sf_set_blocking(run, true);
  sf_status status = draft_missing(run, first, drafts, &count, err);
  if (status == SF_OK) status = sf_build_drafts(run->program->machine, drafts, count, err);
  for (int i = 0; i < count; i++) {
    sf_discard_draft(drafts[i]);
    free(drafts[i]);
  }
  free(drafts);
  sf_set_blocking(run, false);
  return status;
}

static const char *reason_of(const sf_graph *graph, int64_t code) {
  for (const sf_node *node = graph->nodes.items; node < graph->nodes.items + graph->nodes.count;
       node++)
    if (node->op == SF_OP_CHECKED && sf_reason_code(node->check.reason) == code)
      return node->check.reason;
  return "a value is outside its operator's domain";
}

sf_status sf_take_fault(const sf_running *run, sf_error *err) {
  volatile int64_t *record = run->faults;
  if (!record[0]) return SF_OK;
  const char *aftermath = run->program->machine->device.kind == SF_DEVICE_CUDA
                              ? " This call or an earlier one met that, and it has stopped the GPU "
                                "for this process."
                              : "";
  if (record[2] < 0)
    return sf_fail(err, SF_ERR_DOMAIN, "%s%s", reason_of(run->program->graph, record[1]),
                   aftermath);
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

sf_status sf_run_kernels(const sf_running *run, int number, sf_error *err) {
  const sf_run_step *step = &run->program->steps.items[number];
  sf_geometry geometry;
  sf_class class;
  if (!sf_classify_step(run, step, &geometry, &class)) return SF_OK;
  const sf_variant *variant = sf_find_variant(step->family, &class);
  if (!variant && (variant = step->family->general)) sf_arrange_generally(&geometry);
  for (; !variant; variant = sf_find_variant(step->family, &class))
    SF_TRY(build_missing(run, number, err));
  SF_TRY(launch(run, variant, &geometry, err));
  bool is_done = geometry.machine->device.kind == SF_DEVICE_CPU;
  return step->family->may_fault && is_done ? sf_take_fault(run, err) : SF_OK;
}
