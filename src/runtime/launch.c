/* Launching a variant: the host does all the arithmetic on sizes that it can. */
#include "runtime/variant.h"

#include "kernel/classes/assumptions.h"
#include "kernel/classes/classes.h"
#include "runtime/replay.h"

sf_status sf_size_variant(const sf_variant *variant, const sf_geometry *geometry,
                          sf_variant_sizes *out_sizes, sf_error *err) {
  int64_t *slots = out_sizes->slots;
  if (geometry->kernel->assumptions) SF_TRY(sf_check_assumptions(geometry, &variant->class, err));
  sf_bind_dimensions(geometry, slots);
  if (!sf_sym_code_run(variant->code, slots, 0, sf_sym_code_size(variant->code)))
    return sf_fail(err, SF_ERR_LIMIT,
                   "the grid of kernel %s overflows 64 bits. Pass smaller sizes.",
                   variant->entries->name);
  for (int i = 0; i < variant->limit_count; i++)
    if (!slots[variant->limits[i]])
      return sf_fail(err, SF_ERR_SCHEDULE, "the sizes are too large for the schedule of kernel %s",
                     variant->entries->name);
  return SF_OK;
}

/* For n / d as (high_product(n, magic) + n) >> shift: Granlund and Montgomery, 1994. */
static int64_t for_dividing(int64_t divisor, int as) {
  uint64_t d = (uint64_t)sf_max(divisor, 1);
  int shift = d == 1 ? 0 : 64 - __builtin_clzll(d - 1);
  uint64_t excess = (UINT64_C(1) << shift) - d;
  if (as == SF_AS_SHIFT) return shift;
  if (as == SF_AS_MAGIC32) return (int32_t)(uint32_t)((excess << 32) / d + 1);
  return (int64_t)(uint64_t)(((unsigned __int128)excess << 64) / d + 1);
}

static int64_t value_of(const sf_argument *argument, const sf_geometry *geometry,
                        const int64_t *slots, const sf_launch_context *context) {
  switch (argument->kind) {
  case SF_ARG_SIZE: return slots[argument->size.id];
  case SF_ARG_SCALAR: return geometry->scalars[argument->ref].integer;
  case SF_ARG_STRIDE: return geometry->dimensions[argument->dimension].strides[argument->ref];
  case SF_ARG_ORIGIN: return (int64_t)sf_origin_in_elements(geometry, argument->ref);
  case SF_ARG_ADDRESS: return geometry->origins[argument->ref];
  case SF_ARG_SCRATCH: return (intptr_t)context->scratch + slots[argument->size.id];
  default: return (intptr_t)context->faults;
  }
}

static void fill_parameters(const sf_entry *entry, const sf_geometry *geometry,
                            const int64_t *slots, const sf_launch_context *context,
                            int64_t *out_params) {
  for (int i = 0; i < entry->argument_count; i++) {
    const sf_argument *argument = &entry->arguments[i];
    out_params[i] = value_of(argument, geometry, slots, context);
    if (argument->as != SF_AS_IS) out_params[i] = for_dividing(out_params[i], argument->as);
  }
}

static sf_status launch_main_loop(const sf_variant *variant, const sf_geometry *geometry,
                                  const int64_t *slots, const sf_launch_context *context,
                                  sf_error *err) {
  enum { SPARE_WORDS = 16 };
  const sf_main_loop *loop = sf_main_loop_of(&variant->class.tiling);
  sf_loop_call call;
  memset(&call, 0, offsetof(sf_loop_call, params));
  SF_TRY(
      loop->prepare(context->problem, &variant->class.tiling, context->loop_scratch, &call, err));
  _Alignas(64) int64_t params[SF_MAX_LOOP_PARAMS / 8 + 3 * SF_MAX_ARGUMENTS + SPARE_WORDS];
  size_t bytes = call.params_bytes + sizeof *params * (size_t)variant->entries->argument_count;
  memcpy(params, call.params, call.params_bytes);
  fill_parameters(variant->entries, geometry, slots, context, params + call.params_bytes / 8);
  for (int i = 0; variant->prologue && i < sf_planes_of(variant->class.tiling.combination); i++) {
    const sf_entry *entry = variant->prologue->entries;
    sf_variant_sizes sizes;
    SF_TRY(sf_size_variant(variant->prologue, &context->prologues[i], &sizes, err));
    fill_parameters(entry, &context->prologues[i], sizes.slots, context, params + bytes / 8);
    bytes += sizeof *params * (size_t)entry->argument_count;
  }
  size_t padding = call.alignment ? -bytes % call.alignment : 0;
  memset((char *)params + bytes, 0, padding);
  for (int i = 0; i < loop->entry_count; i++) {
    sf_launch *launch = &call.launches[i];
    launch->follows = loop->follows;
    launch->stream = context->stream;
    launch->params = params;
    launch->params_bytes = bytes + padding;
    if (launch->blocks)
      SF_TRY(sf_submit(context->piece, variant->entries[i].function, launch, err));
  }
  return SF_OK;
}

sf_status sf_launch_variant(const sf_variant *variant, const sf_geometry *geometry,
                            const sf_variant_sizes *sizes, const sf_launch_context *context,
                            sf_error *err) {
  const int64_t *slots = sizes->slots;
  int64_t params[SF_MAX_ARGUMENTS];
  int first = context->problem ? sf_main_loop_of(&variant->class.tiling)->entry_count : 0;
  if (first) SF_TRY(launch_main_loop(variant, geometry, slots, context, err));
  for (const sf_entry *entry = variant->entries + first;
       entry < variant->entries + variant->entry_count; entry++) {
    fill_parameters(entry, geometry, slots, context, params);
    sf_launch launch = {.blocks = slots[entry->blocks],
                        .cluster = (int)slots[entry->cluster],
                        .shared_bytes = (size_t)slots[entry->shared_bytes],
                        .may_start_early = entry > variant->entries,
                        .follows = true,
                        .stream = context->stream,
                        .params = params,
                        .params_bytes = sizeof *params * (size_t)entry->argument_count};
    for (int i = 0; i < SF_COUNT(launch.threads); i++)
      launch.threads[i] = (int)sf_min(slots[entry->threads[i]], INT32_MAX);
    if (!geometry->machine->is_cuda && sf_is_worth_threads(geometry))
      launch.threads[0] = geometry->workers;
    SF_TRY(sf_submit(context->piece, entry->function, &launch, err));
  }
  return SF_OK;
}
