/* Rewriting a kernel so that it reads the results of matmuls from their tiles. Whether it meets
 * each element in the tile that holds it turns on a call's numbers: see kernel/classes/tiles.c. */
#include "fuse/epilogues.h"

#include "kernel/classes/tiles.h"
#include "runtime/tiles/prelude/tile_params.h"

#include <math.h>

typedef struct {
  sf_arena *arena;
  sf_env *env;
  const sf_group *from;
  sf_group *to;
  int anchors[2];   /* for each source: a form that starts at its first element */
  int *copies;      /* for each term */
  int sum, summand; /* the term that the main loop adds up, and the load that stands for it */
} rewriter;

static const sf_term *old_term(const rewriter *r, int id) {
  return sf_term_of(&r->from->kernel, id);
}

static int source_of(const sf_tile_sources *sources, const sf_group *group, int form) {
  for (int i = 0; i < sources->count; i++)
    if (group->forms.items[form].buffer == sources->buffers[i]) return i;
  return -1;
}

static int add(const rewriter *r, sf_term term) {
  return sf_kernel_add(&r->to->kernel, r->arena, term);
}

static int apply(const rewriter *r, sf_op op, sf_dtype dtype, int a, int b, int c) {
  return add(r, (sf_term){.kind = SF_TERM_APPLY, .op = op, .dtype = dtype, .operands = {a, b, c}});
}

static int cast(const rewriter *r, int term, sf_dtype dtype) {
  if (sf_term_of(&r->to->kernel, term)->dtype == dtype) return term;
  return apply(r, SF_OP_CAST, dtype, term, 0, 0);
}

static int constant(const rewriter *r, sf_dtype dtype, sf_scalar value) {
  return add(r, (sf_term){.kind = SF_TERM_CONSTANT, .dtype = dtype, .constant = value});
}

static int load(const rewriter *r, int form) {
  sf_dtype dtype = r->to->kernel.forms.items[form].dtype;
  return add(r, (sf_term){.kind = SF_TERM_LOAD, .dtype = dtype, .ref = form});
}

/* Whether an indirect load picks one element from the row that the kernel reduces, as a loss picks
 * its target's score. */
static bool picks_from_row(const rewriter *r, const sf_term *pick, int anchor) {
  const sf_group *group = r->from;
  const sf_kernel *kernel = &group->kernel;
  const sf_term *offset = old_term(r, pick->operands[0]), *test = old_term(r, pick->operands[1]);
  const sf_term *pitch = old_term(r, offset->operands[1]), *limit = old_term(r, test->operands[1]);
  if (__builtin_popcount(kernel->reduced) != 1 || pick->axes & kernel->reduced ||
      offset->kind != SF_TERM_APPLY || offset->op != SF_OP_MUL || pitch->kind != SF_TERM_SCALAR ||
      test->kind != SF_TERM_IN_RANGE || limit->kind != SF_TERM_SCALAR)
    return false;
  int along = __builtin_ctz(kernel->reduced);
  const sf_form_sizes *own = &group->forms.items[pick->ref], *whole = &group->forms.items[anchor];
  bool is_so = sf_sym_is(r->env, own->origin, 0) &&
               sf_sym_same(group->scalars.items[pitch->ref].size, whole->strides[along]) &&
               sf_sym_same(group->scalars.items[limit->ref].size, group->extents[along]);
  for (int axis = 0; axis < kernel->axis_count; axis++)
    is_so &= axis == along || sf_sym_same(own->strides[axis], whole->strides[axis]);
  return is_so;
}

/* The pick's form comes to count along the row, and the element is the largest of one. */
static int pick_by_reducing(const rewriter *r, const sf_term *pick) {
  sf_form *form = &r->to->kernel.forms.items[pick->ref];
  int anchor = r->anchors[form->product];
  sf_dtype wide = pick->dtype == SF_FLOAT64 ? SF_FLOAT64 : SF_FLOAT32;
  int wanted = apply(r, SF_OP_SELECT, SF_INT64, pick->operands[1], pick->operands[0],
                     constant(r, SF_INT64, (sf_scalar){.integer = -1}));
  int place = add(r, (sf_term){.kind = SF_TERM_FORM, .dtype = SF_INT64, .ref = pick->ref});
  int element =
      apply(r, SF_OP_SELECT, wide, apply(r, SF_OP_EQ, SF_BOOL, place, wanted, 0),
            cast(r, load(r, anchor), wide), constant(r, wide, (sf_scalar){.real = -INFINITY}));
  sf_term largest = {.kind = SF_TERM_REDUCE,
                     .op = SF_OP_MAXIMUM,
                     .dtype = wide,
                     .operands = {element},
                     .ref = SF_REDUCED};
  return cast(r, add(r, largest), pick->dtype);
}

static int copy_term(const rewriter *r, int id) {
  if (!id || r->copies[id]) return r->copies[id];
  if (id == r->sum) return r->copies[id] = copy_term(r, r->summand);
  sf_term term = *old_term(r, id);
  term.approximate = term.reducer = term.fits_first_pass = 0;
  for (int i = 0; i < SF_COUNT(term.operands); i++)
    term.operands[i] = copy_term(r, term.operands[i]);
  bool is_pick =
      term.kind == SF_TERM_LOAD && r->to->kernel.forms.items[term.ref].use == SF_FORM_INDEX;
  return r->copies[id] = is_pick ? pick_by_reducing(r, &term) : add(r, term);
}

static bool find_anchors(rewriter *r, const sf_tile_sources *sources) {
  const sf_kernel *kernel = &r->from->kernel;
  r->anchors[0] = r->anchors[1] = -1;
  for (int id = kernel->forms.count - 1; id >= 0; id--) {
    const sf_form *form = &kernel->forms.items[id];
    int source = source_of(sources, r->from, id);
    if (source < 0 || form->is_indirect) continue;
    if (form->use != SF_FORM_LOAD || (kernel->reduces && !(form->axes & kernel->reduced)))
      return false;
    if (sf_sym_is(r->env, r->from->forms.items[id].origin, 0)) r->anchors[source] = id;
  }
  return r->anchors[0] >= 0 && r->anchors[sources->count - 1] >= 0;
}

static bool rewrite_forms(const rewriter *r, const sf_tile_sources *sources) {
  const sf_kernel *kernel = &r->from->kernel;
  for (int id = 1; id < kernel->terms.count; id++) {
    const sf_term *term = old_term(r, id);
    int source = term->kind == SF_TERM_LOAD ? source_of(sources, r->from, term->ref) : -1;
    if (source >= 0 && term->operands[0] && !picks_from_row(r, term, r->anchors[source]))
      return false;
  }
  for (int id = 0; id < kernel->forms.count; id++) {
    sf_form *form = &r->to->kernel.forms.items[id];
    sf_form_sizes *sizes = &r->to->forms.items[id];
    int source = source_of(sources, r->from, id);
    if (source < 0) continue;
    if (form->use != SF_FORM_LOAD) return false;
    sizes->buffer = 0;
    form->use = SF_FORM_TILE;
    form->product = (int8_t)source;
    if (!form->is_indirect) continue;
    *form = (sf_form){.use = SF_FORM_INDEX,
                      .dtype = SF_INT64,
                      .axes = kernel->reduced,
                      .product = (int8_t)source};
    for (int axis = 0; axis < kernel->axis_count; axis++)
      sizes->strides[axis] = kernel->reduced >> axis & 1
                                 ? r->from->forms.items[r->anchors[source]].strides[axis]
                                 : sf_sym_int(r->env, 0);
  }
  return true;
}

static int count_uses(const sf_kernel *kernel, int term) {
  int uses = 0;
  for (int id = 1; id < kernel->terms.count; id++)
    for (int i = 0; i < SF_COUNT(kernel->terms.items->operands); i++)
      uses += sf_term_of(kernel, id)->operands[i] == term;
  for (int i = 0; i < kernel->stores.count; i++) uses += kernel->stores.items[i].value == term;
  return uses;
}

/* The source that a term is the only load of, if it is used once; otherwise -1. */
static int sole_load_of(const rewriter *r, const sf_tile_sources *sources, int term) {
  const sf_kernel *kernel = &r->from->kernel;
  if (!sf_is_plain_load(old_term(r, term)) || count_uses(kernel, term) != 1) return -1;
  int source = source_of(sources, r->from, old_term(r, term)->ref);
  for (int id = 1; id < kernel->terms.count; id++)
    if (id != term && old_term(r, id)->kind == SF_TERM_LOAD &&
        source_of(sources, r->from, old_term(r, id)->ref) == source)
      return -1;
  return source >= 0 && !sources->is_kept[source] ? source : -1;
}

/* Reads a term as factor * another, which it returns. */
static int unscaled(const rewriter *r, int id, double *out_factor) {
  const sf_term *term = old_term(r, id);
  bool is_product =
      term->kind == SF_TERM_APPLY && term->op == SF_OP_MUL && count_uses(&r->from->kernel, id) == 1;
  for (int side = 0; is_product && side < 2; side++) {
    const sf_term *factor = old_term(r, term->operands[side]);
    if (factor->kind != SF_TERM_CONSTANT || !isnormal((float)factor->constant.real)) continue;
    *out_factor *= factor->constant.real;
    return term->operands[!side];
  }
  return id;
}

/* Looks for one result plus a multiple of the other, and puts the sources in that order. */
static bool find_sum(rewriter *r, sf_tile_sources *sources, double *out_factor) {
  for (int id = 1; id < r->from->kernel.terms.count; id++) {
    const sf_term *term = old_term(r, id);
    if (term->kind != SF_TERM_APPLY || (term->op != SF_OP_ADD && term->op != SF_OP_SUB)) continue;
    for (int side = 0; side < (term->op == SF_OP_ADD ? 2 : 1); side++) {
      *out_factor = term->op == SF_OP_SUB ? -1 : 1;
      int first = sole_load_of(r, sources, term->operands[side]);
      int second = sole_load_of(r, sources, unscaled(r, term->operands[!side], out_factor));
      if (first < 0 || second < 0 || sources->has_bias[second]) continue;
      *sources =
          (sf_tile_sources){2, {sources->buffers[first], sources->buffers[second]}, {0}, {0}};
      r->sum = id;
      r->summand = term->operands[side];
      return true;
    }
  }
  return false;
}

static void add_store(const rewriter *r, int anchor, int buffer) {
  sf_kernel *kernel = &r->to->kernel;
  sf_form_sizes sizes = r->to->forms.items[anchor];
  sizes.buffer = buffer;
  SF_PUSH(r->arena, r->to->forms, sizes);
  const sf_form tile = kernel->forms.items[anchor];
  sf_form stored = {.use = SF_FORM_STORE, .dtype = tile.dtype, .axes = tile.axes};
  sf_store store = {.value = load(r, anchor), .combine = SF_OP_COPY, .span = SF_TOP_LEVELS};
  store.form = SF_PUSH(r->arena, kernel->forms, stored);
  SF_PUSH(r->arena, kernel->stores, store);
}

static sf_group *finished(const rewriter *r) {
  sf_mark_approximations(&r->to->kernel, r->arena);
  sf_write_reducers(&r->to->kernel, r->arena);
  return r->to;
}

static bool suits_tiles(const sf_kernel *kernel) {
  for (int i = 0; i < kernel->stores.count; i++)
    if ((kernel->reduces && kernel->stores.items[i].span == SF_REDUCED) ||
        kernel->stores.items[i].combine != SF_OP_COPY)
      return false;
  return !kernel->nested && !kernel->is_scan && !(kernel->reduces & SF_KEPT) &&
         kernel->axis_count <= SF_MAX_TILE_AXES && kernel->forms.count <= SF_MAX_FORMS - 2 &&
         !sf_has_later_pass(kernel, true);
}

sf_group *sf_group_on_tiles(sf_arena *arena, sf_env *env, const sf_group *group,
                            sf_tile_sources *sources, sf_fusion *out_fusion) {
  const sf_kernel *old = &group->kernel;
  if (!suits_tiles(old)) return NULL;
  rewriter r = {.arena = arena, .env = env, .from = group, .to = SF_COPY(arena, group, 1)};
  *out_fusion = (sf_fusion){.combination = sources->count == 1 ? SF_SINGLE : SF_PAIRED};
  if (sources->count == 2 && find_sum(&r, sources, &out_fusion->factor))
    out_fusion->combination = SF_SUMMED;
  sf_kernel *kernel = &r.to->kernel;
  *kernel = (sf_kernel){.axis_count = old->axis_count,
                        .scalar_count = old->scalar_count,
                        .reduced = old->reduced,
                        .reduces = old->reduces,
                        .is_scatter = old->is_scatter};
  r.to->forms = (__typeof__(group->forms)){0};
  for (int id = 0; id < old->forms.count; id++) {
    SF_PUSH(arena, kernel->forms, old->forms.items[id]);
    SF_PUSH(arena, r.to->forms, group->forms.items[id]);
  }
  if (!find_anchors(&r, sources) || !rewrite_forms(&r, sources)) return NULL;

  r.copies = SF_NEW(arena, int, old->terms.count);
  for (int i = 0; i < old->stores.count; i++) {
    sf_store store = old->stores.items[i];
    store.value = copy_term(&r, store.value);
    store.offset = copy_term(&r, store.offset);
    store.mask = copy_term(&r, store.mask);
    SF_PUSH(arena, kernel->stores, store);
  }
  for (int i = 0; i < sources->count; i++) {
    if (sources->is_kept[i]) add_store(&r, r.anchors[i], sources->buffers[i]);
    out_fusion->kept |= (unsigned)sources->is_kept[i] << i;
  }
  return sf_has_later_pass(&finished(&r)->kernel, true) ? NULL : r.to;
}

sf_group *sf_storing_group(sf_arena *arena, const sf_graph *graph, const sf_plan *plan,
                           int buffer) {
  const sf_node *node = sf_node_of(graph, plan->buffers.items[buffer].node);
  rewriter r = {.arena = arena, .to = SF_NEW(arena, sf_group, 1)};
  sf_form_sizes stored = {.origin = sf_sym_int(graph->env, 0)}, dense = stored;
  sf_sym stride = sf_sym_int(graph->env, 1);
  for (int axis = node->rank - 1; axis >= 0; axis--) {
    r.to->extents[axis] = node->sizes[axis];
    dense.strides[axis] = stride;
    stride = sf_sym_mul(graph->env, stride, node->sizes[axis]);
  }
  r.to->kernel.axis_count = node->rank;
  sf_form tile = {.use = SF_FORM_TILE, .dtype = node->dtype, .axes = (1U << node->rank) - 1};
  SF_PUSH(arena, r.to->kernel.forms, tile);
  SF_PUSH(arena, r.to->forms, dense);
  add_store(&r, 0, buffer);
  memcpy(r.to->forms.items[1].strides, plan->buffers.items[buffer].strides,
         sizeof(sf_sym) * (size_t)node->rank);
  return finished(&r);
}
