#include "kernel/classes/tiles.h"

enum {
  MOST_CUDA_LANES = 8,
  FEW_TILES = 32,
  MANY_TILES = 512,
  MOST_CPU_SLOTS = 64,
  COSTLY_INSTRUCTIONS = 8
};

static bool is_tile(const sf_geometry *g, int form) {
  return g->kernel->forms.items[form].use == SF_FORM_TILE;
}

static const sf_dimension no_axis = {1, sf_no_strides, 0};

/* The kernel's axes that have no dimension yet. One that spans two sides leaves its outer part in
 * a row of the geometry's tables that the kernel does not use. */
typedef struct {
  int anchor, spare;
  uint32_t left, units;
  uint32_t sources[SF_MAX_AXES];
} axis_pool;

static int axis_with_stride(const sf_geometry *g, uint32_t axes, int anchor, int64_t stride) {
  SF_EACH_BIT (axis, axes)
    if (g->strides[axis][anchor] == stride) return axis;
  return -1;
}

static void leave_outer_part(sf_geometry *g, axis_pool *pool, int axis, int64_t inner) {
  int outer = pool->spare++;
  g->extents[outer] = g->extents[axis] / inner;
  for (int f = 0; f < g->kernel->forms.count; f++)
    g->strides[outer][f] = (int64_t)((uint64_t)g->strides[axis][f] * (uint64_t)inner);
  pool->sources[outer] = pool->sources[axis];
  pool->left |= 1U << outer;
}

static bool continues(const sf_geometry *g, const sf_dimension *outer, const sf_dimension *inner) {
  for (int f = 0; f < g->kernel->forms.count; f++)
    if (!sf_is_chained(outer, inner, f)) return false;
  return true;
}

/* Appends a side's dimensions, from the innermost out. False if an axis ends within a line. */
static bool take_side(sf_geometry *g, axis_pool *pool, sf_tile_domain *domain, int side) {
  int first = g->count;
  int64_t size = domain->sizes[side], covered = 1;
  while (covered < size) {
    int axis = axis_with_stride(g, pool->left, pool->anchor, domain->strides[side] * covered);
    if (axis < 0) break;
    sf_dimension added = {g->extents[axis], g->strides[axis], pool->sources[axis]};
    if (added.extent > size / covered) {
      added.extent = size / covered;
      if (size % covered || g->extents[axis] % added.extent) return false;
      leave_outer_part(g, pool, axis, added.extent);
    }
    pool->left &= ~(1U << axis);
    covered *= added.extent;
    sf_dimension *last = g->count > first ? &g->dimensions[g->count - 1] : NULL;
    if (last && continues(g, &added, last))
      *last =
          (sf_dimension){last->extent * added.extent, last->strides, last->sources | added.sources};
    else
      g->dimensions[g->count++] = added;
  }
  domain->covered[side] = covered;
  if (g->count > first || side == SF_BATCH) return true;
  /* One row keeps its axis, and so the class of more. */
  int axis = axis_with_stride(g, pool->units, pool->anchor, domain->strides[side]);
  g->dimensions[g->count++] = axis < 0 ? no_axis : (sf_dimension){1, g->strides[axis], 1U << axis};
  if (axis >= 0) pool->units &= ~(1U << axis);
  return true;
}

static bool arrange(sf_geometry *g, int anchor, sf_tile_domain *domain, sf_class *class) {
  axis_pool pool = {.anchor = anchor, .spare = g->kernel->axis_count};
  for (int axis = 0; axis < g->kernel->axis_count; axis++) {
    if (!g->extents[axis]) return false;
    *(g->extents[axis] == 1 ? &pool.units : &pool.left) |= 1U << axis;
    pool.sources[axis] = 1U << axis;
  }
  int ends[SF_SIDES];
  g->count = g->first_middle = 0;
  for (int side = SF_COLUMNS; side >= SF_BATCH; ends[side--] = g->count)
    if (!take_side(g, &pool, domain, side)) return false;
  for (int d = 0; d < g->count / 2; d++) {
    sf_dimension inner = g->dimensions[d];
    g->dimensions[d] = g->dimensions[g->count - 1 - d];
    g->dimensions[g->count - 1 - d] = inner;
  }
  class->first_row = (uint8_t)(g->count - ends[SF_ROWS]);
  class->first_column = (uint8_t)(g->count - ends[SF_COLUMNS]);
  return !pool.left;
}

/* A reduction runs over all the columns, or over all the rows of a single matrix. */
static bool find_levels(sf_geometry *g, const sf_tile_domain *domain, const sf_class *class) {
  uint32_t columns = 0, others = 0, reduced = g->kernel->reduced;
  for (int d = 0; d < g->count; d++)
    if (g->dimensions[d].extent > 1)
      *(d < class->first_column ? &others : &columns) |= g->dimensions[d].sources;
  bool is_along_rows = g->kernel->reduces && !(columns & ~reduced) && !(others & reduced);
  /* Axes of one element may have equal strides, so a side may have taken one of the other level. */
  for (int d = 0; g->kernel->reduces && d < g->count; d++)
    if (g->dimensions[d].extent == 1 &&
        g->dimensions[d].sources &
            ((d >= class->first_column) == is_along_rows ? ~reduced : reduced))
      g->dimensions[d] = no_axis;
  g->first_inner = g->kernel->reduces ? class->first_column : 0;
  g->inner_level = is_along_rows ? SF_REDUCED : SF_KEPT;
  g->outer_size = domain->covered[SF_BATCH] * domain->covered[SF_ROWS];
  g->inner_size = domain->covered[SF_COLUMNS];
  return !g->kernel->reduces || is_along_rows ||
         (!(columns & reduced) && !(others & ~reduced) && !class->first_row);
}

/* Narrows the places along the innermost dimension to those where a mask can hold. */
static void narrow(const sf_geometry *g, int mask, bool holds, int64_t *first, int64_t *end) {
  const sf_term *term = sf_term_of(g->kernel, mask);
  if (term->kind == SF_TERM_APPLY && term->op == SF_OP_NOT)
    narrow(g, term->operands[0], !holds, first, end);
  if (term->kind == SF_TERM_APPLY && term->op == (holds ? SF_OP_AND : SF_OP_OR))
    for (int i = 0; i < 2; i++) narrow(g, term->operands[i], holds, first, end);
  if (term->kind != SF_TERM_NEGATIVE) return;
  for (int d = 0; d < g->count; d++)
    if (g->dimensions[d].extent > 1 && g->dimensions[d].strides[term->ref] != (d == g->count - 1))
      return;
  if (g->dimensions[g->count - 1].extent == 1) return;
  if (holds)
    *end = sf_min(*end, -g->origins[term->ref]);
  else
    *first = sf_max(*first, -g->origins[term->ref]);
}

static bool stays_in_group(const sf_geometry *g, int form) {
  int64_t group = g->dimensions[g->count - 1].extent, shift = g->origins[form];
  for (int id = 1; id < g->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(g->kernel, id);
    if (term->kind != SF_TERM_LOAD || term->ref != form) continue;
    int64_t first = 0, end = group;
    narrow(g, term->operands[1], true, &first, &end);
    if (first < end && (first + shift < 0 || end + shift > group)) return false;
  }
  return true;
}

static bool reads_own_tile(const sf_geometry *g, int form, int anchor, sf_tile_domain *domain) {
  for (int d = 0; d < g->count; d++)
    if (g->dimensions[d].extent > 1 &&
        g->dimensions[d].strides[form] != g->dimensions[d].strides[anchor])
      return false;
  int64_t shift = g->origins[form], columns = domain->covered[SF_COLUMNS];
  if (!shift || shift == domain->second_column) return true;
  if (domain->may_pair && !domain->second_column && shift >= columns &&
      shift <= domain->sizes[SF_COLUMNS] - columns) {
    domain->second_column = shift;
    return true;
  }
  domain->column_group = g->dimensions[g->count - 1].extent;
  return stays_in_group(g, form);
}

static void start_class(const sf_geometry *g, sf_class *class) {
  class->scheduler = SF_SCHEDULER_TILES;
  class->count = (uint8_t)g->count;
  class->first_inner = (uint8_t)g->first_inner;
  class->inner_level = (uint8_t)g->inner_level;
  class->lanes = 1;
}

bool sf_arrange_on_tiles(sf_geometry *g, sf_tile_domain *domain, sf_class *out_class) {
  memset(out_class, 0, offsetof(sf_class, forms));
  if (g->kernel->is_scatter && !g->machine->is_cuda) return false; /* its order is fixed */
  int anchor = 0;
  while (!is_tile(g, anchor) || g->origins[anchor]) anchor++;
  domain->second_column = 0;
  domain->column_group = 1;
  if (!arrange(g, anchor, domain, out_class) || !find_levels(g, domain, out_class)) return false;
  for (int f = 0; f < g->kernel->forms.count; f++)
    if (is_tile(g, f) && !reads_own_tile(g, f, anchor, domain)) return false;
  start_class(g, out_class);
  return true;
}

static bool takes_lanes(const sf_geometry *g, const sf_class *class, int lanes) {
  const sf_tiling *tiling = &class->tiling;
  int last = g->count - 1;
  if (tiling->columns % lanes || (last > class->first_column && g->dimensions[last].extent % lanes))
    return false;
  if (!g->machine->is_cuda) return true;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    bool is_stored =
        g->kernel->forms.items[f].use == SF_FORM_STORE && class->forms[f].moves >> last;
    if (is_tile(g, f) ? g->origins[f] % lanes
                      : is_stored && !(class->forms[f].unit && sf_is_aligned(g, f, last, lanes)))
      return false;
  }
  return tiling->pitch % lanes == 0 && tiling->rows * tiling->columns / lanes >= tiling->finishers;
}

static void choose_lanes(const sf_geometry *g, sf_class *class) {
  int last = g->count - 1, lanes = g->kernel->is_scatter ? 1 : MOST_CUDA_LANES;
  if (g->machine->is_cuda) {
    lanes =
        (int)sf_min(lanes, g->machine->vector_bytes / sf_dtype_bytes(class->tiling.result_dtype));
  } else {
    sf_choose_vectors(g, last, false, class);
    lanes = class->lanes;
    if (lanes > 1 && class->tiling.prologue_lanes) lanes = class->tiling.prologue_lanes;
  }
  while (lanes > 1 && !takes_lanes(g, class, lanes)) lanes /= 2;
  class->lanes = (uint8_t)lanes;
  /* A CPU's source has vectors of one length. */
  if (!g->machine->is_cuda && class->tiling.prologue_lanes)
    class->tiling.prologue_lanes = (uint8_t)(lanes > 1 ? lanes : SF_SCALAR_LANES);
  if (lanes <= 1) return;
  if (g->machine->is_cuda || last > class->first_column)
    class->divisible = (uint32_t)(g->dimensions[last].extent % lanes == 0) << last;
  for (int f = 0; g->machine->is_cuda && f < g->kernel->forms.count; f++)
    class->forms[f].aligned = class->forms[f].unit && sf_is_aligned(g, f, last, lanes);
}

/* No loop joins two sides, and a tile's own strides are constants of the code. */
static void classify_forms(const sf_geometry *g, sf_class *class) {
  sf_classify_strides(g, class);
  for (int f = 0; f < g->kernel->forms.count; f++) {
    class->forms[f].chained &= ~((1U << class->first_row | 1U << class->first_column) >> 1);
    if (is_tile(g, f)) class->forms[f] = (sf_form_class){.moves = (1U << g->count) - 1};
  }
}

bool sf_classify_tiles(sf_geometry *g, const sf_tile_domain *domain, sf_class *class) {
  const sf_tiling *tiling = &class->tiling;
  if (tiling->columns % domain->column_group) return false;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    if (!is_tile(g, f)) continue;
    bool is_moved = g->origins[f] && g->origins[f] == domain->second_column;
    if (is_moved) g->origins[f] = 0;
    if (is_moved || g->kernel->forms.items[f].product)
      g->origins[f] += (int64_t)tiling->rows * tiling->pitch;
  }
  if (tiling->thinning)
    g->inner_size = g->dimensions[g->count - 1].extent =
        sf_ceildiv(g->inner_size, tiling->thinning * tiling->columns) * tiling->columns;
  bool is_along_rows = g->inner_level == SF_REDUCED;
  int64_t tiles = is_along_rows ? sf_ceildiv(g->inner_size, tiling->columns)
                                : sf_ceildiv(g->outer_size, tiling->rows);
  class->is_wide = sf_needs_wide_indices(g);
  if (g->kernel->reduces && g->machine->is_cuda && (tiles > FEW_TILES || !is_along_rows))
    class->mode = is_along_rows && tiles > MANY_TILES ? SF_VERY_MANY_TILES : SF_MANY_TILES;
  else if (g->kernel->reduces && g->machine->is_cuda && tiles == 1)
    class->mode = SF_ONE_TILE;
  classify_forms(g, class);
  choose_lanes(g, class);
  return g->machine->is_cuda || !g->kernel->reduces || is_along_rows ||
         tiling->columns / class->lanes <= MOST_CPU_SLOTS;
}

void sf_arrange_tiles_generally(sf_geometry *g, sf_class *out_class) {
  sf_arrange_generally(g);
  memset(out_class, 0, offsetof(sf_class, forms));
  start_class(g, out_class);
  out_class->first_row = (uint8_t)(g->count - 2);
  out_class->first_column = (uint8_t)(g->count - 1);
  out_class->is_wide = true;
  for (int f = 0; f < g->kernel->forms.count; f++)
    out_class->forms[f] = (sf_form_class){.moves = (1U << g->count) - 1};
}

sf_op sf_sole_extreme(const sf_geometry *g, const sf_class *class) {
  const sf_kernel *kernel = g->kernel;
  sf_op found = SF_OP_COPY;
  if (g->inner_level != SF_REDUCED || g->count - class->first_column != 1) return SF_OP_COPY;
  for (int i = 0; i < kernel->stores.count; i++)
    if (kernel->stores.items[i].span != SF_KEPT) return SF_OP_COPY;
  for (int id = 1; id < kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(kernel, id);
    if (sf_is_reduction(term)) {
      if (term->kind != SF_TERM_REDUCE || (found != SF_OP_COPY && term->op != found) ||
          (term->op != SF_OP_MAXIMUM && term->op != SF_OP_MINIMUM))
        return SF_OP_COPY;
      found = term->op;
    }
    bool is_element = sf_is_plain_load(term) && is_tile(g, term->ref) && !g->origins[term->ref];
    bool widens =
        term->kind == SF_TERM_APPLY && term->op == SF_OP_CAST && term->dtype == SF_FLOAT32;
    if (term->axes & kernel->reduced && !is_element && !widens) return SF_OP_COPY;
  }
  return found;
}

static bool negates(const sf_kernel *kernel, int a, int b) {
  const sf_term *term = sf_term_of(kernel, a);
  return term->kind == SF_TERM_APPLY && term->op == SF_OP_NOT && term->operands[0] == b;
}

static bool is_like_load(const sf_kernel *kernel, const sf_term *term, const sf_term *load) {
  return term->kind == SF_TERM_LOAD && !term->operands[0] && term->dtype == load->dtype &&
         term->axes == load->axes &&
         kernel->forms.items[term->ref].use == kernel->forms.items[load->ref].use;
}

int sf_twin_load(const sf_kernel *kernel, int load) {
  const sf_term *own = sf_term_of(kernel, load);
  int mask = own->operands[1], earlier = 0;
  if (!mask || !is_like_load(kernel, own, own)) return 0;
  for (int id = 1; id < load; id++)
    earlier += is_like_load(kernel, sf_term_of(kernel, id), own) &&
               sf_term_of(kernel, id)->operands[1] == mask;
  for (int id = 1; id < kernel->terms.count; id++) {
    int other = sf_term_of(kernel, id)->operands[1];
    if (is_like_load(kernel, sf_term_of(kernel, id), own) &&
        (negates(kernel, mask, other) || negates(kernel, other, mask)) && !earlier--)
      return id;
  }
  return 0;
}

static int cost_of(const sf_kernel *kernel, int id) {
  const sf_term *term = sf_term_of(kernel, id);
  if (term->kind == SF_TERM_APPLY && sf_op_describe(term->op)->flags & SF_COSTLY)
    return COSTLY_INSTRUCTIONS * (term->approximate ? 1 : 2);
  if (term->kind != SF_TERM_LOAD) return 1;
  if (sf_twin_load(kernel, id) > id) return 0;
  /* A finisher has few warps beside it to hide the wait for a matrix in memory. */
  bool is_matrix = __builtin_popcount(term->axes) > 1;
  return is_matrix && kernel->forms.items[term->ref].use == SF_FORM_LOAD ? COSTLY_INSTRUCTIONS : 1;
}

int sf_finish_cost(const sf_kernel *kernel) {
  int cost = 0;
  for (int id = 1; id < kernel->terms.count; id++) {
    uint32_t axes = sf_term_of(kernel, id)->axes;
    if (axes && (!kernel->reduces || axes & kernel->reduced)) cost += cost_of(kernel, id);
  }
  return cost;
}
