/* What the lowering takes for granted of a stage's loops. */
#include "schedule/legality.h"

static bool covers(const sf_schedule *s, const sf_stage *stage) {
  if (stage->partial >= 0) {
    const sf_stage *partial = sf_stage_of(s, stage->partial);
    sf_nest left = {0};
    for (int i = 0; i < partial->nest.count; i++)
      if (!sf_reduces_over(s, partial, partial->nest.axes[i]))
        left.axes[left.count++] = partial->nest.axes[i];
    return sf_cover_alike(s->axes.items, stage->nest, left);
  }
  if (stage->kind != SF_STAGE_CACHE)
    return sf_cover_alike(s->axes.items, stage->nest, sf_root_nest(stage->roots));
  uint32_t roots = sf_whole_roots(s->axes.items, stage->nest);
  if (s->term_roots[stage->term] & ~roots) return false;
  /* Registers are indexed by loops that the reader has too, so they need no whole dimensions. Nor
   * do the loops that a shared cache is filled anew in. */
  if (stage->memory == SF_LOCAL) return sf_cover_alike(s->axes.items, stage->nest, stage->nest);
  sf_nest own = {0};
  for (int i = 0; i < stage->nest.count; i++)
    if (stage->memory == SF_GLOBAL || i >= stage->at ||
        sf_axis_of(s, stage->nest.axes[i])->roots & roots)
      own.axes[own.count++] = stage->nest.axes[i];
  return sf_cover_alike(s->axes.items, own, sf_root_nest(roots));
}

/* The peeled axis that a loop comes from, or -1. */
static int peeled_under(const sf_schedule *s, int id) {
  const sf_axis *axis = sf_axis_of(s, id);
  if (axis->origin == SF_AXIS_ROOT || axis->origin == SF_AXIS_ALIGNED)
    return axis->origin == SF_AXIS_ALIGNED ? id : -1;
  int found = axis->origin == SF_AXIS_MERGED ? peeled_under(s, axis->other) : -1;
  return found < 0 ? peeled_under(s, axis->parent) : found;
}

bool sf_is_peeled(const sf_schedule *s, const sf_nest *nest) {
  for (int i = 0; i < nest->count; i++)
    if (peeled_under(s, nest->axes[i]) >= 0) return true;
  return false;
}

static bool holds_whole_vectors(const sf_schedule *s, sf_sym extent) {
  sf_sym rest = sf_sym_mod(s->env, extent, sf_sym_int(s->env, s->class->lanes));
  return sf_sym_equal(s->env, rest, sf_sym_int(s->env, 0));
}

/* A phase is the remainder of the first dimension by a multiple of the lanes. */
static bool is_phase(const sf_schedule *s, const sf_axis *peeled) {
  const sf_axis *phase = sf_axis_of(s, peeled->other);
  return phase->origin == SF_AXIS_INNER && !phase->parent &&
         holds_whole_vectors(s, phase->extent) && !(peeled->roots & 1);
}

/* Whether a block's threads take one phase each along z, and a vector each along x. They can then
 * line up their columns when they meet. */
static bool threads_take_phases(const sf_schedule *s, const sf_stage *stage,
                                const sf_axis *vector) {
  const sf_axis *peeled = sf_axis_of(s, vector->parent);
  if (peeled->other < 0 || sf_axis_of(s, peeled->other)->parallel != SF_THREAD_Z) return false;
  for (int i = 0; i < stage->nest.count; i++) {
    const sf_axis *axis = sf_axis_of(s, stage->nest.axes[i]);
    if (axis != vector && axis->parallel != SF_THREAD_X &&
        peeled_under(s, stage->nest.axes[i]) >= 0)
      return false;
  }
  return true;
}

/* The pieces of a split row are peeled each by itself. */
static int row_of(const sf_schedule *s, const sf_axis *peeled) {
  const sf_axis *parent = sf_axis_of(s, peeled->parent);
  return sf_is_piece(parent) ? parent->parent : peeled->parent;
}

/* A reduction keeps its registers by the phase, so there it is a loop of its own. */
static bool has_phase(const sf_schedule *s, const sf_stage *stage, int phase) {
  for (int i = 0; i < stage->nest.count && !s->kernel->reduces; i++)
    if (sf_comes_from(s->axes.items, stage->nest.axes[i], phase)) return true;
  return sf_nest_has(&stage->nest, phase);
}

static const char *check_peeling(const sf_schedule *s, const sf_stage *stage,
                                 const sf_axis *vector) {
  const sf_axis *peeled =
      vector && vector->origin == SF_AXIS_INNER ? sf_axis_of(s, vector->parent) : NULL;
  if (!peeled || peeled->origin != SF_AXIS_ALIGNED || !s->machine->is_cuda)
    return "must end in a GPU's vector, split straight from a peeled loop, since the kernel peels";
  for (int i = 0; i < stage->nest.count; i++) {
    int found = peeled_under(s, stage->nest.axes[i]);
    if (found >= 0 && found != vector->parent) return "has two peeled loops";
  }
  const sf_form_class *anchor = &s->class->forms[s->class->anchor];
  int last = s->class->count - 1;
  bool wraps = sf_is_wrapped(s, peeled->parent) && sf_wraps(s->class, s->class->anchor);
  bool is_linear = sf_is_row_major(s, row_of(s, peeled)) && peeled->roots >> last &&
                   sf_is_linear(anchor, __builtin_ctz(peeled->roots), last);
  if (anchor->unit != 1U << last || !(wraps || is_linear))
    return "peels a loop other than the innermost dimensions, along which the anchor is contiguous";
  bool by_thread = threads_take_phases(s, stage, vector);
  bool stores_results = by_thread && stage->kind == SF_STAGE_STORE && !(stage->roots & 1);
  if (peeled->other >= 0 &&
      (!is_phase(s, peeled) || !(stores_results || has_phase(s, stage, peeled->other))))
    return "needs its phase among its loops, split by the lanes from the first dimension";
  /* A register must stay with its column. */
  bool mixes_rows = anchor->moves & stage->reduced_roots && !(peeled->roots & stage->reduced_roots);
  if (mixes_rows && (peeled->other < 0 || anchor->moves & stage->reduced_roots & ~1U ||
                     (sf_reduces_over(s, stage, peeled->other) && !by_thread)))
    return "reduces across rows that are peeled differently. Leave their phase to an rfactor";
  return NULL;
}

/* Whether every vector starts at a multiple of the lanes, in each index that it steps along. */
static bool is_regular(const sf_schedule *s, const sf_axis *axis, bool *out_spans_all) {
  for (; axis->origin != SF_AXIS_ROOT && axis->origin != SF_AXIS_OUTER;
       axis = sf_axis_of(s, axis->origin == SF_AXIS_MERGED ? axis->other : axis->parent)) {
    if ((axis->origin == SF_AXIS_RUN || sf_is_piece(axis)) && !holds_whole_vectors(s, axis->extent))
      return false;
    *out_spans_all |= axis->origin == SF_AXIS_MERGED && axis->roots + 1 == 1U << s->class->count &&
                      sf_is_row_major(s, (int)(axis - s->axes.items));
  }
  return true;
}

static const char *check_alignment(const sf_schedule *s, const sf_axis *vector) {
  bool spans_all = false, is_even = is_regular(s, vector, &spans_all);
  for (int f = 0; f < s->kernel->forms.count; f++) {
    if (!s->class->forms[f].aligned) continue;
    if (!is_even)
      return "has vectors that start between multiples of the lanes, and a form is assumed aligned";
    if (sf_is_flat(s->class, f) && !spans_all)
      return "has vectors within rows, but a form is aligned only along the flat index";
  }
  return NULL;
}

/* The order of a row's peeled vectors depends on which loops are unrolled. */
static bool keeps_peeled_order(const sf_schedule *s, const sf_stage *stage) {
  sf_nest axes = sf_storage_axes(s, stage), kept = sf_loops_over(s, &axes, ~stage->reduced_roots);
  return sf_is_peeled(s, &kept);
}

static void limit_extents(sf_schedule *s, const sf_nest *nest) {
  sf_sym points = sf_sym_int(s->env, 1);
  for (int i = 0; i < nest->count; i++) points = sf_sym_mul(s->env, points, sf_extent(s, nest, i));
  sf_limit_size(s, points, sf_counter_type(s) == SF_INT64 ? INT64_C(1) << 60 : INT32_MAX,
                "the loops would count to {}, which overflows the indices.");
}

const char *sf_check_nest(sf_schedule *s, const sf_stage *stage) {
  const sf_axis *vector = NULL;
  unsigned types = 0;
  for (int i = 0; i < stage->nest.count; i++) {
    const sf_axis *axis = sf_axis_of(s, stage->nest.axes[i]);
    if (axis->parallel >= SF_THREAD_X && types >> axis->parallel & 1)
      return "has two loops of one parallel type";
    if (axis->parallel == SF_UNROLL && sf_sym_range(s->env, axis->extent).max > SF_LONGEST_UNROLL)
      return "unrolls more than 64 iterations";
    if (axis->is_trimmed && (axis->parallel != SF_SERIAL || s->kernel->is_scan))
      return "has a trimmed loop that is parallel, or a scan's";
    if (axis->is_batched && (axis->parallel != SF_UNROLL || !s->machine->is_cuda ||
                             !sf_is_last_counted(s, &stage->nest, i)))
      return "has a batched loop that is not a GPU's unrolled one, inside all others that count";
    if (axis->is_reversed && axis->parallel != SF_BLOCK)
      return "has a reversed loop that does not run over blocks";
    if (axis->parallel == SF_VECTOR) vector = axis;
    types |= 1U << axis->parallel;
  }
  for (int i = 0; i < stage->unreduced.count; i++)
    if (!sf_nest_has(&stage->nest, stage->unreduced.axes[i]))
      return "has lost a loop that its rfactor leaves";
  if (!covers(s, stage)) return "has loops that do not visit each of its elements once";
  limit_extents(s, &stage->nest);
  if (stage->memory == SF_GLOBAL && keeps_peeled_order(s, stage))
    return "would leave its results in the order of a peeled loop. Keep that loop's pieces "
           "unmerged";
  /* Partial results that are no elements any more are only counted by such loops. */
  if (stage->partial >= 0 && sf_is_peeled(s, &stage->nest)) {
    bool has_elements = sf_whole_roots(s->axes.items, stage->nest) >> (s->class->count - 1);
    if (!has_elements && !vector) return NULL;
    if (sf_stage_of(s, stage->partial)->memory == SF_GLOBAL)
      return "takes peeled vectors from global memory. Leave it fewer loops";
  }
  if (sf_is_peeled(s, &stage->nest) || (vector && s->class->is_peeled))
    return check_peeling(s, stage, vector);
  return vector ? check_alignment(s, vector) : NULL;
}
