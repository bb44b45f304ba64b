/* Testing a call against what a schedule by hand assumes. */
#include "kernel/classes/assumptions.h"

#include "kernel/classes/classes.h"
#include "kernel/classes/neighbours.h"

#include <stdio.h>

static sf_status report(const sf_requirement *broken, const int64_t *slots, sf_error *err) {
  char text[2 * sizeof broken->message];
  const char *rest = broken->message;
  int length = 0, used = 0;
  for (const char *mark = NULL; slots && (mark = strstr(rest, "{}")); rest = mark + 2)
    length += snprintf(text + length, sizeof text - (size_t)length, "%.*s%" PRId64,
                       (int)(mark - rest), rest, slots[broken->values[used++]]);
  return sf_fail(err, SF_ERR_SCHEDULE, "%.*s%s", length, text, rest);
}

static sf_status check_requirements(const sf_geometry *g, sf_error *err) {
  const sf_assumptions *assumed = g->kernel->assumptions;
  int64_t slots[SF_MAX_REQUIREMENT_SLOTS];
  sf_bind_dimensions(g, slots);
  for (int i = 0, done = 0; i < assumed->requirements.count; i++) {
    const sf_requirement *each = &assumed->requirements.items[i];
    if (!sf_sym_code_run(assumed->code, slots, done, each->end)) return report(each, NULL, err);
    if (!slots[each->holds]) return report(each, slots, err);
    done = each->end;
  }
  return SF_OK;
}

/* In a transpose, an operand's contiguous dimension stands wherever the class has it. */
static void move_cross_dimension(sf_geometry *g, const sf_class *stated) {
  if (g->kernel->reduces || g->kernel->is_scatter) return;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    int wanted = sf_next_bit(stated->forms[f].unit, 0);
    if (wanted >= g->count || (wanted == g->count - 1 && g->dimensions[wanted].strides[f] == 1))
      continue;
    for (int d = wanted; d >= 0; d--)
      if (g->dimensions[d].strides[f] == 1) {
        sf_move_dimension(g, d, wanted);
        return;
      }
  }
}

static bool keeps_alignment(const sf_geometry *g, const sf_class *stated, int f) {
  const sf_form_class *form = &stated->forms[f];
  if (sf_is_flat(stated, f) && !stated->is_peeled)
    return sf_origin_in_elements(g, f) % stated->lanes == 0 && !g->kernel->forms.items[f].pitches;
  return sf_is_in_phase(g, f, stated->is_peeled ? stated->anchor : -1, sf_next_bit(form->unit, 0),
                        stated->lanes);
}

static bool keeps_neighbours(const sf_geometry *g, const sf_class *stated, int f) {
  const sf_form_class *form = &stated->forms[f];
  if (form->donor && !sf_repeats(g, f, form->donor - 1, stated->repeats_along)) return false;
  if (!form->leader) return true;
  return sf_is_moved(g, f, form->leader - 1, form->distance) &&
         (!form->window || sf_has_window(g, form->leader - 1, form->window, stated->lanes));
}

static sf_status check_form(const sf_geometry *g, const sf_class *stated, int f, sf_error *err) {
  const sf_form_class *form = &stated->forms[f];
  for (int d = 0, last = g->count - 1; d <= last; d++) {
    int64_t stride = g->dimensions[d].strides[f];
    const char *wanted = NULL;
    if (stride && !(form->moves >> d & 1)) wanted = "0";
    if (stride != 1 && form->unit >> d & 1) wanted = "1";
    if (d < last && form->chained >> d & 1 &&
        !sf_is_chained(&g->dimensions[d], &g->dimensions[d + 1], f))
      wanted = "the next one's stride times its extent";
    if (d == g->first_inner - 1 && sf_wraps(stated, f) &&
        !sf_is_chained(&g->dimensions[d], &g->dimensions[last], f))
      wanted = "the last one's stride times its extent";
    if (wanted)
      return sf_fail(err, SF_ERR_SCHEDULE,
                     "the stride of form %d along dimension %d is %" PRId64 ", and not %s.", f, d,
                     stride, wanted);
  }
  if (!keeps_neighbours(g, stated, f))
    return sf_fail(err, SF_ERR_SCHEDULE, "form %d is not where its leader or donor puts it.", f);
  if (!form->aligned || keeps_alignment(g, stated, f)) return SF_OK;
  return sf_fail(err, SF_ERR_SCHEDULE, "form %d is not aligned for vectors of %d.", f,
                 stated->lanes);
}

sf_status sf_fit_stated_class(sf_geometry *g, sf_error *err) {
  const sf_class *stated = &g->kernel->assumptions->head.class;
  sf_class found;
  sf_collapse(g, &found);
  if (found.is_empty) return sf_fail(err, SF_ERR_SCHEDULE, "there are no elements.");
  if (found.count != stated->count || found.first_inner != stated->first_inner ||
      found.first_middle != stated->first_middle || found.inner_level != stated->inner_level)
    return sf_fail(err, SF_ERR_SCHEDULE,
                   "the axes join into %d outer and %d inner dimensions, and the inner are %s.",
                   found.first_inner, found.count - found.first_inner,
                   sf_level_name(found.inner_level));
  if (!stated->is_wide && (g->machine->is_cuda ? found.is_wide : !sf_has_narrow_coordinates(g)))
    return sf_fail(err, SF_ERR_SCHEDULE, "the indices need 64 bits.");
  if (stated->is_bounded && !sf_has_narrow_coordinates(g))
    return sf_fail(err, SF_ERR_SCHEDULE, "the coordinates are not bounded.");
  move_cross_dimension(g, stated);
  SF_EACH_BIT (d, stated->divisible)
    if (g->dimensions[d].extent % stated->lanes)
      return sf_fail(err, SF_ERR_SCHEDULE, "n%d is %" PRId64 ", which %d lanes do not divide.", d,
                     g->dimensions[d].extent, stated->lanes);
  if (stated->is_long && g->dimensions[g->count - 1].extent < stated->lanes)
    return sf_fail(err, SF_ERR_SCHEDULE, "n%d is shorter than a vector.", g->count - 1);
  for (int f = 0; f < g->kernel->forms.count; f++) SF_TRY(check_form(g, stated, f, err));
  return check_requirements(g, err);
}

bool sf_breaks_assumptions(const sf_geometry *g, const sf_class *class, sf_error *out_reason) {
  const sf_assumptions *assumed = g->kernel->assumptions;
  if (!assumed || !assumed->head.is_stated || class->scheduler == SF_SCHEDULER_USER) return false;
  sf_geometry copy = *g;
  return sf_fit_stated_class(&copy, out_reason) != SF_OK;
}

sf_status sf_check_assumptions(const sf_geometry *g, const sf_class *class, sf_error *err) {
  const sf_assumptions *assumed = g->kernel->assumptions;
  if (assumed->head.refuses_others && sf_breaks_assumptions(g, class, err))
    return sf_add_context(err, "the call is not one that the kernel's schedule assumes"),
           SF_ERR_SCHEDULE;
  if (assumed->head.is_stated || class->scheduler != SF_SCHEDULER_USER) return SF_OK;
  SF_TRY(check_requirements(g, err));
  for (int i = 0; i < assumed->vectors.count; i++)
    SF_TRY(sf_check_vector(g, &assumed->vectors.items[i], err));
  return SF_OK;
}
