/* A class as the primitives that state its assumptions, and back. */
#include "schedule/apply.h"

#include "kernel/classes/neighbours.h"

#include <stdlib.h>

enum { NARROW_BITS = 32, WIDE_BITS = 64, MOST_CUDA_LANES = 8, NARROWEST_LANE_BYTES = 4 };

static sf_primitive stated_dimensions(const sf_class *class) {
  if (!class->first_middle)
    return (sf_primitive){SF_PRIMITIVE_ASSUME_DIMENSIONS,
                          .arguments = {class->first_inner, class->count - class->first_inner,
                                        class->inner_level == SF_REDUCED}};
  sf_primitive levels = {SF_PRIMITIVE_ASSUME_LEVELS,
                         .arguments = {[3] = __builtin_ctz(class->inner_level)}};
  SF_EACH_BIT (bit, SF_ALL_LEVELS)
    levels.arguments[bit] = __builtin_popcount(sf_level_dimensions(class, 1U << bit));
  return levels;
}

static void record_neighbours(sf_schedule *s, int f) {
  const sf_form_class *form = &s->class->forms[f];
  if (form->leader)
    SF_PUSH(s->arena, s->primitives,
            (sf_primitive){SF_PRIMITIVE_ASSUME_NEIGHBOUR,
                           .arguments = {f, form->leader - 1, form->distance < 0,
                                         abs(form->distance), form->window}});
  if (form->donor)
    SF_PUSH(s->arena, s->primitives,
            (sf_primitive){SF_PRIMITIVE_ASSUME_REPEAT,
                           .arguments = {f, form->donor - 1, s->class->repeats_along}});
}

void sf_record_class(sf_schedule *s) {
  const sf_class *class = s->class;
  const sf_primitive stated[] = {
      {SF_PRIMITIVE_ASSUME_MACHINE,
       .arguments = {s->machine->is_cuda, class->is_wide ? WIDE_BITS : NARROW_BITS}},
      stated_dimensions(class),
      {SF_PRIMITIVE_ASSUME_VECTORS,
       .arguments = {class->lanes, (int)class->divisible, class->is_long}}};
  for (int i = 0; i < SF_COUNT(stated); i++) SF_PUSH(s->arena, s->primitives, stated[i]);
  for (int f = 0; f < s->kernel->forms.count; f++) {
    const sf_form_class *form = &class->forms[f];
    SF_PUSH(s->arena, s->primitives,
            (sf_primitive){SF_PRIMITIVE_ASSUME_ACCESS,
                           .arguments = {f, (int)form->moves, (int)form->chained, (int)form->unit,
                                         (int)form->aligned}});
  }
  if (class->is_bounded)
    SF_PUSH(s->arena, s->primitives, (sf_primitive){.kind = SF_PRIMITIVE_ASSUME_BOUNDED});
  for (int f = 0; f < s->kernel->forms.count; f++) record_neighbours(s, f);
}

typedef struct {
  const sf_kernel *kernel;
  const sf_machine *machine;
  sf_class *class;
} statement;

/* Each of the following returns NULL, or else what is wrong. */

static uint32_t possible_moves(const statement *st, int form) {
  uint32_t moves = 0;
  for (sf_levels level = SF_KEPT; level <= SF_NESTED; level <<= 1)
    if (st->kernel->forms.items[form].axes & sf_level_axes(st->kernel, level))
      moves |= sf_level_dimensions(st->class, level);
  return moves;
}

static const char *set_dimensions(const statement *st, int first_middle, int first_inner, int count,
                                  sf_levels inner_level) {
  sf_class *class = st->class;
  if (class->count) return "the dimensions are stated twice";
  class->count = (uint8_t)count;
  class->first_middle = (uint8_t)first_middle;
  class->first_inner = (uint8_t)first_inner;
  class->inner_level = (uint8_t)inner_level;
  for (int f = 0; f < st->kernel->forms.count; f++) class->forms[f].moves = possible_moves(st, f);
  return NULL;
}

static const char *assume_dimensions(const statement *st, int outer, int inner,
                                     bool reduces_inner) {
  if (st->kernel->nested) return "the kernel has a nested level, so assume_levels must stand here";
  if (!inner || outer > SF_MAX_AXES || inner > SF_MAX_AXES + 1 - outer)
    return "there are no inner dimensions, or too many in all";
  if (!st->kernel->reduces && (outer || reduces_inner))
    return "a kernel without a reduction has only inner, kept dimensions";
  if (st->kernel->reduces && !outer) return "a kernel with a reduction has an outer dimension";
  return set_dimensions(st, 0, outer, outer + inner, reduces_inner ? SF_REDUCED : SF_KEPT);
}

/* `counts` has one for each level, and `inner` is a position among those. */
static const char *assume_levels(const statement *st, const int counts[3], int inner) {
  if (!st->kernel->nested) return "the kernel has no nested level";
  if (inner > 2) return "the inner level is 0, 1 or 2";
  int64_t total = (int64_t)counts[0] + counts[1] + counts[2];
  if (!counts[0] || !counts[1] || !counts[2] || total > SF_MAX_AXES + 1)
    return "a level has no dimension, or there are too many in all";
  return set_dimensions(st, counts[inner ? 0 : 1], (int)total - counts[inner], (int)total,
                        1U << inner);
}

static const char *assume_vectors(const statement *st, int lanes, uint32_t divisible,
                                  bool is_long) {
  int most =
      st->machine->is_cuda ? MOST_CUDA_LANES : st->machine->vector_bytes / NARROWEST_LANE_BYTES;
  if (!lanes || lanes & (lanes - 1) || lanes > most)
    return "the lanes are not a power of two that this machine's vectors hold";
  if (divisible >> st->class->count) return "there is no such dimension";
  st->class->lanes = (uint8_t)lanes;
  st->class->divisible = divisible;
  st->class->is_long = is_long;
  return NULL;
}

static const char *assume_access(const statement *st, int form, sf_form_class stated) {
  if (form >= st->kernel->forms.count) return "the kernel has no such form";
  if ((stated.moves | stated.unit) & ~possible_moves(st, form))
    return "the form cannot move along such a dimension";
  if (stated.chained >> (st->class->count - !st->class->first_inner))
    return "a dimension is chained to the next, and the last only to an outer one";
  st->class->forms[form] = stated;
  return NULL;
}

static const char *assume_anchor(const statement *st, int form) {
  sf_class *class = st->class;
  if (form >= st->kernel->forms.count) return "the kernel has no such form";
  if (class->is_peeled && class->anchor != form) return "all loops are peeled for one anchor";
  class->is_peeled = true;
  class->anchor = (uint8_t)form;
  return NULL;
}

static const char *assume_neighbour(const statement *st, int form, int leader, int distance,
                                    int window) {
  if (sf_max(form, leader) >= st->kernel->forms.count) return "the kernel has no such form";
  if (abs(distance) > SF_MAX_FORMS || window > SF_LOOSE_WINDOW)
    return "the distance is at most 64, and the window at most 3";
  st->class->forms[form].leader = (uint8_t)(leader + 1);
  st->class->forms[form].distance = (int8_t)distance;
  st->class->forms[form].window = (uint8_t)window;
  return NULL;
}

static const char *assume_repeat(const statement *st, int form, int donor, int dimension) {
  sf_class *class = st->class;
  if (sf_max(form, donor) >= st->kernel->forms.count) return "the kernel has no such form";
  if (dimension >= class->count - 1) return "the dimension must come before the last";
  for (int f = 0; f < st->kernel->forms.count; f++)
    if (class->forms[f].donor && class->repeats_along != dimension)
      return "all forms repeat along one dimension";
  for (int f = donor; f >= 0; f = class->forms[f].donor - 1)
    if (f == form) return "a form cannot repeat itself";
  class->forms[form].donor = (uint8_t)(donor + 1);
  class->repeats_along = (uint8_t)dimension;
  return NULL;
}

static const char *assume_of_gpu(const statement *st, const sf_primitive *p) {
  const int *given = p->arguments;
  if (!st->machine->is_cuda || st->kernel->reduces || st->kernel->is_scatter)
    return "only a GPU's pointwise kernel can assume that";
  if (p->kind == SF_PRIMITIVE_ASSUME_REPEAT) return assume_repeat(st, given[0], given[1], given[2]);
  if (p->kind == SF_PRIMITIVE_ASSUME_NEIGHBOUR)
    return assume_neighbour(st, given[0], given[1], given[2] ? -given[3] : given[3], given[4]);
  st->class->is_bounded = true;
  return NULL;
}

static const char *assume(const statement *st, const sf_primitive *p) {
  const int *given = p->arguments;
  if (p->kind == SF_PRIMITIVE_ASSUME_DIMENSIONS)
    return assume_dimensions(st, given[0], given[1], given[2]);
  if (p->kind == SF_PRIMITIVE_ASSUME_LEVELS) return assume_levels(st, given, given[3]);
  if (p->kind == SF_PRIMITIVE_ASSUME_MACHINE) {
    st->class->is_wide = given[1] == WIDE_BITS;
    return given[1] == WIDE_BITS || given[1] == NARROW_BITS ? NULL : "indices have 32 or 64 bits";
  }
  if (p->kind != SF_PRIMITIVE_ASSUME_VECTORS && p->kind != SF_PRIMITIVE_ASSUME_ACCESS &&
      p->kind != SF_PRIMITIVE_PEEL &&
      (p->kind < SF_PRIMITIVE_ASSUME_BOUNDED || p->kind > SF_PRIMITIVE_ASSUME_REPEAT))
    return NULL;
  if (!st->class->count) return "assume_dimensions must come first";
  if (p->kind >= SF_PRIMITIVE_ASSUME_BOUNDED) return assume_of_gpu(st, p);
  if (p->kind == SF_PRIMITIVE_PEEL) return assume_anchor(st, given[1]);
  if (p->kind == SF_PRIMITIVE_ASSUME_VECTORS)
    return assume_vectors(st, given[0], (uint32_t)given[1], given[2]);
  return assume_access(st, given[0],
                       (sf_form_class){.moves = (uint32_t)given[1],
                                       .chained = (uint32_t)given[2],
                                       .unit = (uint32_t)given[3],
                                       .aligned = (uint32_t)given[4]});
}

sf_status sf_stated_class(const sf_primitive_list *list, int number, const sf_kernel *kernel,
                          const sf_machine *machine, sf_class *out_class, sf_error *err) {
  *out_class = (sf_class){.scheduler = SF_SCHEDULER_USER, .is_wide = true, .lanes = 1};
  for (int i = 0; i < list->primitives.count; i++) {
    const sf_primitive *p = &list->primitives.items[i];
    const char *fault =
        p->kernel == number ? assume(&(statement){kernel, machine, out_class}, p) : NULL;
    if (fault)
      return sf_fail(err, SF_ERR_SCHEDULE, "%s cannot be applied: %s.", sf_signatures[p->kind].name,
                     fault);
  }
  if (out_class->count) return SF_OK;
  return sf_fail(err, SF_ERR_SCHEDULE, "the dimensions are not stated. Call assume_dimensions.");
}
