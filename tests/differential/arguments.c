/* arguments.c: the layouts and the data of a trial's inputs. */
#include "base/scalar.h"
#include "trial.h"

#include <math.h>
#include <stdlib.h>

typedef enum {
  DENSE,
  OFFSET,
  PERMUTED,
  PITCHED,
  STEPPED,
  REVERSED,
  SHARED, /* lies in the memory of an earlier input, if it can */
  EXPANDED,
  OVERLAPPING
} layout;
static const char *const layout_names[] = {"dense",   "offset",   "permuted",
                                           "pitched", "stepped",  "reversed",
                                           "shared",  "expanded", "overlapping"};

/* Sums of WHOLE data are exact in any order, and it is full of ties. */
typedef enum { WHOLE, NORMAL, POSITIVE, SHIFTED, SPECIAL, MASKED, SIGNS } data_kind;
static const char *const data_names[] = {"whole",   "normal", "positive", "shifted",
                                         "special", "masked", "signs"};

const char *draw_input_setting(sf_arena *arena, dice *d, bool is_plain, bool is_whole) {
  int kind = ONE_OF(d, WHOLE, WHOLE, WHOLE, WHOLE, NORMAL, NORMAL, NORMAL, NORMAL, POSITIVE,
                    SHIFTED, SPECIAL, SPECIAL, MASKED, SIGNS);
  const char *shape = is_plain || percent(d, 30) ? layout_names[DENSE] : PICK(d, layout_names);
  return sf_format(arena, "%s,%s", shape, data_names[is_whole ? WHOLE : kind]);
}

/* The position of the name that a setting has, or else 0. */
static int named_in(const char *setting, int count, const char *const *names) {
  for (int i = 0; setting && i < count; i++)
    if (memmem(setting, strcspn(setting, " \n"), names[i], strlen(names[i]))) return i;
  return 0;
}

static sf_scalar draw_integer(dice *d, sf_dtype dtype, data_kind kind, bool is_rare) {
  if (dtype == SF_BOOL)
    return (sf_scalar){kind == SPECIAL ? is_rare : kind == MASKED ? !is_rare : below(d, 2)};
  int64_t value = kind == WHOLE      ? between(d, -3, 3)
                  : kind == POSITIVE ? below(d, 40)
                  : kind == SIGNS    ? ONE_OF(d, -1, 1)
                  : kind == SHIFTED  ? (int64_t)roll(d)
                                     : between(d, -100, 100);
  if (kind == SPECIAL && is_rare)
    return sf_identity(ONE_OF(d, SF_OP_MAXIMUM, SF_OP_MINIMUM), dtype);
  return sf_scalar_cast((sf_scalar){value}, SF_INT64, dtype);
}

static sf_scalar draw_element(dice *d, sf_dtype dtype, data_kind kind, bool is_rare) {
  static const double specials[] = {NAN,  NAN,   INFINITY, -INFINITY, -0.0,  0,   1e-40,
                                    1e-7, 65504, -3e38,    1e30,      -88.5, 0.5, 2.5};
  if (!sf_is_float(dtype)) return draw_integer(d, dtype, kind, is_rare);
  double value = -3;
  for (int i = 0; i < 3; i++) value += 2 * fraction(d);
  if (kind == WHOLE) value = between(d, -3, 3);
  if (kind == SIGNS) value = ONE_OF(d, -1, 1);
  if (kind == POSITIVE) value = 0.75 + fraction(d) / 2;
  if (kind == SHIFTED) value += 200;
  if (kind == SPECIAL && is_rare) value = PICK(d, specials);
  if (kind == MASKED && !is_rare) value = -INFINITY;
  return sf_scalar_cast((sf_scalar){.real = value}, SF_FLOAT64, dtype);
}

static void fill(const block *memory, dice *d, data_kind kind) {
  int bytes = sf_dtype_bytes(memory->dtype);
  int rarity = ONE_OF(d, 2, 8, 100, (int)(memory->size / bytes / 2 + 1));
  for (int64_t at = 0; at < memory->size; at += bytes)
    sf_scalar_store(memory->bytes + at, memory->dtype,
                    draw_element(d, memory->dtype, kind, !below(d, rarity)));
}

static void choose_strides(sf_tensor *tensor, dice *d, layout kind) {
  int order[SF_MAX_RANK] = {0}, odd_one = below(d, (int)sf_max(tensor->rank, 1));
  shuffled_axes(d, tensor->rank, order);
  int64_t stride = 1;
  for (int i = tensor->rank - 1; i >= 0; i--) {
    int axis = kind == PERMUTED || (kind == SHARED && odd_one) ? order[i] : i;
    if (kind == STEPPED && axis == odd_one) stride *= between(d, 2, 3);
    bool repeats = kind == EXPANDED && (axis == odd_one || percent(d, 20));
    tensor->strides[axis] = repeats ? 0 : kind == REVERSED && axis == odd_one ? -stride : stride;
    int64_t size = repeats ? 1 : sf_max(tensor->sizes[axis], 1);
    if (kind == PITCHED && i == tensor->rank - 1) size += ONE_OF(d, 1, 3, 8, 16);
    if (kind == OVERLAPPING) size = percent(d, 50) ? 1 : (size + 1) / 2;
    stride *= size;
  }
}

/* An earlier input's block that has room. Two inputs that are written never share one. */
static block *block_to_share(const sf_datum *arguments, int count, const block *wanted) {
  for (int i = 0; i < count; i++) {
    block *memory = arguments[i].tensor.owner;
    if (memory && memory->dtype == wanted->dtype && memory->size >= wanted->size &&
        !(memory->is_updated && wanted->is_updated))
      return memory;
  }
  return NULL;
}

static bool make_tensor(trial *t, sf_datum *arguments, int position, dice *d, layout kind,
                        data_kind data) {
  const sf_parameter *parameter = &t->graph->parameters.items[position];
  const sf_node *node = sf_node_of(t->graph, parameter->value);
  sf_tensor tensor = shape_of(t, node);
  choose_strides(&tensor, d, parameter->write_back && kind >= EXPANDED ? DENSE : kind);
  int64_t first = kind == OFFSET ? between(d, 1, 7) : 0, reach = 1;
  for (int axis = 0; axis < node->rank; axis++) {
    if (is_known(t, node->memory.strides[axis]))
      tensor.strides[axis] = size_value(t, node->memory.strides[axis]);
    int64_t step = sf_max(tensor.sizes[axis] - 1, 0) * tensor.strides[axis];
    first -= sf_min(step, 0);
    reach += sf_max(step, 0);
  }
  if (!count_elements(&tensor)) first = reach = 0;
  if (first + reach > 4 * MOST_ELEMENTS) return false;
  int bytes = sf_dtype_bytes(node->dtype);
  block wanted = {NULL, (first + reach) * bytes, node->dtype, parameter->write_back};
  block *memory = kind == SHARED ? block_to_share(arguments, position, &wanted) : NULL;
  if (memory) {
    memory->is_updated |= wanted.is_updated;
    first += memory->size > wanted.size && percent(d, 50);
  } else {
    wanted.bytes = sf_arena_alloc(t->arena, (size_t)wanted.size);
    memory = SF_COPY(t->arena, &wanted, 1);
    fill(memory, d, data);
  }
  tensor.owner = memory;
  tensor.data = memory->bytes + first * bytes;
  arguments[position].tensor = tensor;
  return true;
}

sf_datum *make_arguments(trial *t) {
  const char *seed = trial_setting(t, "seed");
  sf_datum *arguments = SF_NEW(t->arena, sf_datum, t->graph->parameters.count);
  for (int i = 0; i < t->graph->parameters.count; i++) {
    const sf_parameter *parameter = &t->graph->parameters.items[i];
    const sf_node *node = sf_node_of(t->graph, parameter->value);
    /* Seeded by name, so that an input keeps its data while others are shrunk away. */
    dice d = {seed ? strtoull(seed, NULL, 10) : 0};
    for (const char *letter = parameter->name; *letter; letter++) d.state = roll(&d) + *letter;
    const char *setting = trial_setting(t, parameter->name);
    data_kind data = named_in(setting, SF_COUNT(data_names), data_names);
    if (!parameter->value.id)
      arguments[i] = (sf_datum){SF_DATUM_INTEGER, .scalar = {size_value(t, parameter->size)}};
    else if (node->op == SF_OP_SCALAR)
      arguments[i] = (sf_datum){sf_is_float(node->dtype) ? SF_DATUM_REAL : SF_DATUM_INTEGER,
                                .scalar = draw_element(&d, node->dtype, data, true)};
    else if (!make_tensor(t, arguments, i, &d,
                          named_in(setting, SF_COUNT(layout_names), layout_names), data))
      return NULL;
  }
  return arguments;
}
