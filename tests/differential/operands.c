/* operands.c: the sizes and values that the generator's steps take. */
#include "generator.h"

#include <math.h>

shape shape_of_value(const generator *g, sf_value x) {
  shape of = {.rank = x.id ? sf_value_rank(g->graph, x) : 0};
  for (int axis = 0; axis < of.rank; axis++) of.sizes[axis] = sf_value_sizes(g->graph, x)[axis];
  return of;
}

shape with_axis(shape of, int position, sf_sym size) {
  for (int axis = of.rank++; axis > position; axis--) of.sizes[axis] = of.sizes[axis - 1];
  of.sizes[position] = size;
  return of;
}

shape without_axis(shape of, int position) {
  for (of.rank--; position < of.rank; position++) of.sizes[position] = of.sizes[position + 1];
  return of;
}

int any_axis(generator *g, shape of) {
  return !of.rank ? 0 : percent(g->d, 30) ? of.rank - 1 : below(g->d, of.rank);
}

sf_value reshape_to(generator *g, sf_value x, shape wanted) {
  return sf_reshape(g->graph, x, wanted.rank, wanted.sizes);
}

sf_value is_positive(generator *g, sf_value x) {
  return sf_binary(g->graph, SF_OP_LT, sf_integer(g->graph, dtype_of(g, x), 0), x);
}

sf_dtype any_dtype(generator *g) {
  if (percent(g->d, 40)) {
    sf_dtype dtype = (sf_dtype)below(g->d, SF_DTYPE_COUNT);
    return dtype == SF_FLOAT8_E4M3FN ? SF_FLOAT8_E5M2 : dtype; /* a span's ends need infinity */
  }
  return ONE_OF(g->d, SF_FLOAT32, SF_FLOAT32, SF_FLOAT32, SF_BFLOAT16, SF_FLOAT16, SF_INT32);
}

sf_sym any_size(generator *g) {
  return percent(g->d, 85) ? PICK(g->d, g->extents) : number(g, between(g->d, 1, 5));
}

sf_sym any_shift(generator *g) {
  return percent(g->d, 20) ? g->shift : number(g, ONE_OF(g->d, -8, -2, -1, 0, 1, 1, 2, 3, 4, 8));
}

const sf_sym *any_strides(generator *g, shape of) {
  sf_sym *strides = SF_NEW(g->arena, sf_sym, of.rank), stride = number(g, 1);
  int order[SF_MAX_RANK] = {0};
  shuffled_axes(g->d, of.rank, order);
  bool is_row_major = percent(g->d, 70), skips_zero = percent(g->d, 30);
  for (int i = of.rank - 1; i >= 0; i--) {
    int axis = is_row_major ? i : order[i];
    strides[axis] = stride;
    stride =
        sf_sym_mul(g->env, stride,
                   skips_zero ? sf_sym_max(g->env, of.sizes[axis], number(g, 1)) : of.sizes[axis]);
  }
  return strides;
}

sf_value keep(generator *g, sf_value x) {
  if (x.id && sf_value_rank(g->graph, x) <= MOST_AXES) SF_PUSH(g->arena, g->values, x);
  return x;
}

static const char *next_name(const generator *g) {
  return sf_format(g->arena, "x%d", g->graph->parameters.count);
}

typedef struct {
  const generator *g;
  bool is_late;
} lateness;

static void note_lateness(void *context, int position) {
  lateness *found = context;
  for (int i = 0; i < found->g->late_symbols.count; i++)
    found->is_late |=
        sf_sym_symbol_position(found->g->env, found->g->late_symbols.items[i]) == position;
}

/* An axis whose size depends on data gets the size 1. */
sf_value new_input(generator *g, sf_dtype dtype, shape of) {
  for (int axis = 0; axis < of.rank; axis++) {
    lateness found = {g, false};
    if (!of.sizes[axis].id) return sf_no_value();
    sf_sym_each_symbol(g->env, of.sizes[axis], note_lateness, &found);
    if (found.is_late) of.sizes[axis] = number(g, 1);
  }
  const sf_sym *strides = percent(g->d, g->declares_strides ? 90 : 10) ? any_strides(g, of) : NULL;
  return keep(g, sf_input(g->graph, next_name(g), dtype, of.rank, of.sizes, strides));
}

sf_value any_scalar(generator *g, sf_dtype dtype) {
  static const double usual[] = {0, 1, -1, 2, 2, 3, -3, 0.5, 0.25, 0.1, 1.5, 7, 1e-5, 100};
  static const double unusual[] = {-0.0, INFINITY, -INFINITY, NAN, 1e30, 65504};
  if (percent(g->d, 15)) return sf_scalar_input(g->graph, next_name(g), dtype);
  if (percent(g->d, 10)) return sf_cast(g->graph, sf_size_value(g->graph, any_size(g)), dtype);
  if (!sf_is_float(dtype))
    return sf_integer(g->graph, dtype, ONE_OF(g->d, 0, 1, -1, 2, 3, -3, 5, 7, 8, 31, 64, 127));
  return sf_real(g->graph, dtype, percent(g->d, 90) ? PICK(g->d, usual) : PICK(g->d, unusual));
}

/* x with its axes put where the shape has their sizes, or null if it lacks one. */
static sf_value aligned(generator *g, sf_value x, shape of) {
  shape own = shape_of_value(g, x), wanted = of;
  int order[SF_MAX_RANK], placed = 0;
  uint32_t taken = 0;
  int start = percent(g->d, 75) ? 0 : below(g->d, MOST_AXES);
  for (int axis = 0; axis < of.rank; axis++) {
    wanted.sizes[axis] = number(g, 1);
    for (int i = 0; i < own.rank; i++) {
      int from = (start + i) % own.rank;
      if (taken >> from & 1 || !sf_sym_same(own.sizes[from], of.sizes[axis])) continue;
      taken |= 1U << from;
      order[placed++] = from;
      wanted.sizes[axis] = of.sizes[axis];
      break;
    }
  }
  bool moves = false;
  for (int from = 0; from < own.rank; from++) {
    if (!(taken >> from & 1) && !sf_sym_is(g->env, own.sizes[from], 1)) return sf_no_value();
    if (!(taken >> from & 1)) order[placed++] = from;
  }
  for (int i = 0; i < placed; i++) moves |= order[i] != i;
  return reshape_to(g, moves ? sf_permute(g->graph, x, order) : x, wanted);
}

sf_value positions(generator *g, shape of) {
  int along = below(g->d, of.rank);
  for (int axis = 0; axis < of.rank; axis++)
    if (axis != along) of.sizes[axis] = number(g, 1);
  return reshape_to(g, sf_iota(g->graph, of.sizes[along]), of);
}

sf_value partner(generator *g, sf_dtype dtype, shape of) {
  for (int attempts = ONE_OF(g->d, 0, 2, 6); attempts; attempts--) {
    sf_value earlier = g->values.items[below(g->d, g->values.count)];
    if (earlier.id == g->subject.id && percent(g->d, 90)) continue;
    earlier = aligned(g, earlier, of);
    if (earlier.id) return sf_cast(g->graph, earlier, dtype);
  }
  if (percent(g->d, 20)) return any_scalar(g, dtype);
  if (of.rank && percent(g->d, 12)) return sf_cast(g->graph, positions(g, of), dtype);
  bool broadcasts = percent(g->d, 50);
  for (int axis = 0; broadcasts && axis < of.rank; axis++)
    if (percent(g->d, axis + 1 < of.rank ? 65 : 30)) of.sizes[axis] = number(g, 1);
  return sf_cast(g->graph, new_input(g, percent(g->d, 80) ? dtype : any_dtype(g), of), dtype);
}

sf_value full_partner(generator *g, sf_dtype dtype, shape of) {
  return sf_expand(g->graph, partner(g, dtype, of), of.rank, of.sizes);
}

static void note_use(void *uses, int position) { ((bool *)uses)[position] = true; }

typedef struct {
  const sf_env *env;
  bool *uses;
} survey;

static void note_uses(void *context, sf_sym size) {
  survey *found = context;
  sf_sym_each_symbol(found->env, size, note_use, found->uses);
}

void bind_remaining_symbols(generator *g) {
  survey found = {g->env, SF_NEW(g->arena, bool, sf_env_symbol_count(g->env))};
  const int *sources = sf_symbol_sources(g->arena, g->graph);
  for (int i = 1; i < g->graph->nodes.count; i++)
    sf_node_each_size(&g->graph->nodes.items[i], note_uses, &found);
  for (int i = 0; i < sf_env_condition_count(g->env); i++)
    note_uses(&found, sf_env_condition(g->env, i).condition);
  for (int i = 0; i < sf_env_symbol_count(g->env); i++) {
    sf_symbol_info symbol = sf_env_symbol(g->env, i);
    if (found.uses[i] && sources[i] == SF_NEVER_BOUND)
      sf_size_input(g->graph, symbol.name, symbol.symbol);
  }
}
