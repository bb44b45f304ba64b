/* A node's element as a term. Views move the position, and end in loads or the kernel's roots. */
#include "fuse/express.h"

const sf_mapping *sf_mapping_in(const sf_expression *e, const sf_map *ids, sf_value value) {
  const int64_t *id = sf_map_get(ids, &value, sizeof value);
  return id ? &e->mappings.items[*id] : NULL;
}

void sf_note_mapping(sf_expression *e, sf_map *ids, sf_mapping mapping) {
  if (sf_mapping_in(e, ids, mapping.node)) return;
  sf_map_put(ids, e->arena, &mapping.node, sizeof mapping.node, e->mappings.count);
  SF_PUSH(e->arena, e->mappings, mapping);
}

void sf_note_occurrence(sf_expression *e, sf_occurrence occurrence, int rank,
                        const sf_position *position) {
  if (!e->p->schedules_tensors || sf_has_stopped(e)) return;
  for (int axis = 0; axis < rank; axis++)
    occurrence.axes[axis] = sf_axes_of(e, position->axes[axis]);
  SF_PUSH(e->arena, e->group->occurrences, occurrence);
}

int sf_load_term(sf_expression *e, const sf_node *node, sf_location location,
                 const sf_position *position, int mask) {
  sf_term load = {.kind = SF_TERM_LOAD, .dtype = node->dtype, .operands = {0, mask}};
  load.ref = sf_memory_form(e, node, location, position, false, &load.operands[0]);
  return sf_add_term(e, load);
}

/* A load, if an earlier step has left the node where strides can find it; otherwise no term. */
static int load_finished(sf_expression *e, sf_value value, const sf_position *position, int mask) {
  sf_value root;
  sf_location location = sf_location_of(e->p, value, &root);
  int producer = e->p->nodes[root.id].step;
  if (!location.buffer || producer >= e->step) return 0;
  e->latest_producer = (int)sf_max(e->latest_producer, producer);
  return sf_load_term(e, sf_planned(e->p, value), location, position, mask);
}

/* Narrows `inside` to where the index is below zero, or is not. False if that is nowhere. */
static bool require_sign(sf_expression *e, int index, bool is_negative, int *inside) {
  sf_truth truth = sf_is_negative(e, index);
  if (truth != SF_UNPROVED) return (truth == SF_TRUE) == is_negative;
  int test = sf_negative_term(e, index);
  *inside = sf_apply_terms(e, SF_OP_AND, *inside,
                           is_negative ? test : sf_apply_terms(e, SF_OP_NOT, test, 0));
  return true;
}

static sf_sym negated(const sf_expression *e, sf_sym size) {
  return sf_sym_sub(e->env, e->p->zero, size);
}

static int express_pad(sf_expression *e, const sf_node *node, sf_position position, int mask) {
  const sf_node *from = sf_planned(e->p, node->operands[0]);
  int fill = sf_express(e, node->operands[1], &(sf_position){{0}}, 0, 0), inside = 0;
  for (int axis = 0; axis < node->rank; axis++) {
    if (sf_sym_is(e->env, node->before[axis], 0) &&
        sf_sym_equal(e->env, node->sizes[axis], from->sizes[axis]))
      continue;
    int index = position.axes[axis] =
        sf_shifted(e, position.axes[axis], negated(e, node->before[axis]));
    if (!require_sign(e, index, false, &inside) ||
        !require_sign(e, sf_shifted(e, index, negated(e, from->sizes[axis])), true, &inside))
      return fill;
  }
  int value =
      sf_express(e, node->operands[0], &position, sf_apply_terms(e, SF_OP_AND, mask, inside), 0);
  return sf_select_term(e, inside, value, fill);
}

static int express_cat(sf_expression *e, const sf_node *node, sf_position position, int mask) {
  int value = 0, *index = &position.axes[node->axis];
  for (int i = 0; i < node->operand_count; i++) {
    sf_sym length = sf_planned(e->p, node->operands[i])->sizes[node->axis];
    int next = sf_shifted(e, *index, negated(e, length)), has_begun = 0, inside = 0;
    if ((!i || require_sign(e, *index, false, &has_begun)) &&
        (i == node->operand_count - 1 || require_sign(e, next, true, &inside))) {
      inside = sf_apply_terms(e, SF_OP_AND, has_begun, inside);
      int part = sf_express(e, node->operands[i], &position,
                            sf_apply_terms(e, SF_OP_AND, mask, inside), 0);
      value = sf_select_term(e, has_begun, part, value);
    }
    *index = next;
  }
  return value ? value : sf_constant_term(e, node->dtype, (sf_scalar){0});
}

/* The kernel's axes that move a position but not a term. */
static uint32_t axes_beyond(const sf_expression *e, const sf_position *position, int term) {
  const sf_kernel *kernel = &e->group->kernel;
  uint32_t axes = 0;
  for (int i = 0; i < SF_MAX_RANK && term; i++) {
    int index = position->axes[i];
    axes |= sf_axes_of(e, index) | sf_term_of(kernel, sf_affine_of(e, index)->term)->axes;
  }
  return term ? axes & ~sf_term_of(kernel, term)->axes : 0;
}

/* The length of a small table is a constant, which shows that an index of a few bits is within it.
 */
static int limit_term(sf_expression *e, const sf_node *indexed, int axis) {
  enum { SMALL_TABLE = 16 };
  int64_t length = 0;
  sf_sym size = indexed->sizes[axis];
  return indexed->rank == 1 && sf_sym_is_int(e->p->env, size, &length) && length > 0 &&
                 length <= SMALL_TABLE
             ? sf_constant_term(e, SF_INT64, (sf_scalar){length})
             : sf_size_term(e, size);
}

sf_position sf_follow_subscripts(sf_expression *e, const sf_node *node, const sf_position *point,
                                 int *mask) {
  const sf_node *indexed = sf_planned(e->p, node->operands[0]);
  const sf_value *indices = node->operands + (node->op == SF_OP_GATHER ? 1 : 2);
  sf_position found = {{0}};
  int outer_mask = *mask;
  for (int axis = 0; axis < indexed->rank; axis++) {
    if (node->indexing.source[axis] != SF_FROM_INDEX) {
      found.axes[axis] = point->axes[node->indexing.source[axis]];
      continue;
    }
    int index = sf_cast_term(e, sf_express(e, *indices++, point, outer_mask, 0), SF_INT64);
    int limit = limit_term(e, indexed, axis);
    *mask = sf_add_term(e, (sf_term){.constant = {.integer = axes_beyond(e, point, index)},
                                     .kind = SF_TERM_IN_RANGE,
                                     .dtype = SF_BOOL,
                                     .operands = {index, limit, *mask},
                                     .ref = node->indexing.wrap});
    if (node->indexing.wrap) {
      int is_negative =
          sf_apply_terms(e, SF_OP_LT, index, sf_constant_term(e, SF_INT64, (sf_scalar){0}));
      index = sf_select_term(e, is_negative, sf_apply_terms(e, SF_OP_ADD, index, limit), index);
    }
    found.axes[axis] = sf_intern_affine(e, (sf_affine){.constant = e->p->zero, .term = index});
  }
  return found;
}

static int express_gather(sf_expression *e, const sf_node *node, const sf_position *position,
                          int mask) {
  sf_position found = sf_follow_subscripts(e, node, position, &mask);
  int value = sf_express(e, node->operands[0], &found, mask, 0);
  /* The select keeps the test alive even where the value needs no load. */
  return sf_select_term(e, mask, value, sf_constant_term(e, node->dtype, (sf_scalar){0}));
}

static int express_view(sf_expression *e, const sf_node *node, const sf_position *position,
                        int mask, sf_levels span) {
  const sf_node *from = sf_planned(e->p, node->operands[0]);
  sf_position moved = {{0}};
  for (int axis = 0; axis < node->rank; axis++) {
    int index = position->axes[axis];
    if (node->op == SF_OP_PERMUTE) moved.axes[node->order[axis]] = index;
    if (node->op == SF_OP_EXPAND && !sf_sym_is(e->env, from->sizes[axis], 1))
      moved.axes[axis] = index;
    if (node->op == SF_OP_SLICE)
      moved.axes[axis] = sf_add_scaled(e, sf_shifted(e, 0, node->slice.start[axis]), index,
                                       node->slice.step[axis]);
  }
  return sf_express(e, node->operands[0], &moved, mask, node->op == SF_OP_PERMUTE ? span : 0);
}

static int express_pointwise(sf_expression *e, const sf_node *node, const sf_position *position,
                             int mask, sf_levels span) {
  sf_term term = {.kind = SF_TERM_APPLY, .op = node->op, .dtype = node->dtype};
  for (int i = 0; i < node->operand_count; i++)
    term.operands[i] = sf_express(e, node->operands[i], position, mask, span);
  return node->op == SF_OP_COPY ? term.operands[0] : sf_add_term(e, term);
}

/* The select keeps the test alive. */
static int express_checked(sf_expression *e, const sf_node *node, const sf_position *position,
                           int mask, sf_levels span) {
  int value = sf_express(e, node->operands[0], position, mask, span);
  int condition = sf_express(e, node->operands[1], position, mask, span);
  int passes =
      sf_add_term(e, (sf_term){.constant = {.integer = axes_beyond(e, position, condition)},
                               .kind = SF_TERM_CHECK,
                               .dtype = SF_BOOL,
                               .operands = {condition, 0, mask},
                               .ref = sf_reason_code(node->check.reason)});
  return sf_select_term(e, passes, value, sf_constant_term(e, node->dtype, (sf_scalar){0}));
}

static int express_scalar(sf_expression *e, sf_value value, sf_dtype dtype) {
  sf_term scalar = {.kind = SF_TERM_SCALAR,
                    .dtype = sf_is_float(dtype) ? SF_FLOAT64 : SF_INT64,
                    .ref = sf_scalar_number(e, (sf_scalar_source){.input = value})};
  return sf_cast_term(e, sf_add_term(e, scalar), dtype);
}

static int express_reshape(sf_expression *e, const sf_node *node, const sf_position *position,
                           int mask, sf_levels span) {
  sf_position moved = sf_reshaped(e, node, position, sf_planned(e->p, node->operands[0]));
  return sf_express(e, node->operands[0], &moved, mask, span);
}

static int express_strided(sf_expression *e, const sf_node *node, const sf_position *position,
                           int mask) {
  sf_value root;
  sf_location base = sf_location_of(e->p, node->operands[0], &root);
  if (e->p->nodes[root.id].step >= e->step)
    return sf_give_up(e, "it reads the other's memory through a window");
  e->latest_producer = (int)sf_max(e->latest_producer, e->p->nodes[root.id].step);
  sf_location window = {base.buffer, node->memory.strides,
                        sf_sym_add(e->env, base.offset, node->memory.offset)};
  return sf_load_term(e, node, window, position, mask);
}

int sf_express_anew(sf_expression *e, sf_value value, const sf_position *position, int mask,
                    sf_levels span) {
  const sf_node *node = sf_planned(e->p, value);
  SF_PUSH(e->arena, e->group->nodes, value);
  switch (node->op) {
  case SF_OP_CONSTANT: return sf_constant_term(e, node->dtype, node->constant);
  case SF_OP_SCALAR: return express_scalar(e, value, node->dtype);
  case SF_OP_SIZE: return sf_size_term(e, node->size);
  case SF_OP_IOTA: return sf_index_term(e, position->axes[0]);
  case SF_OP_LAYOUT: return sf_express(e, node->operands[0], position, mask, span);
  case SF_OP_STRIDED: return express_strided(e, node, position, mask);
  case SF_OP_PERMUTE:
  case SF_OP_EXPAND:
  case SF_OP_SLICE: return express_view(e, node, position, mask, span);
  case SF_OP_PAD: return express_pad(e, node, *position, mask);
  case SF_OP_CAT: return express_cat(e, node, *position, mask);
  case SF_OP_CHECKED: return express_checked(e, node, position, mask, span);
  case SF_OP_GATHER: return express_gather(e, node, position, mask);
  /* These three combine nothing here: their axes have one element. */
  case SF_OP_ARG_REDUCE: return sf_constant_term(e, SF_INT64, (sf_scalar){0});
  case SF_OP_REDUCE:
  case SF_OP_SCAN:
  case SF_OP_RESHAPE: return express_reshape(e, node, position, mask, span);
  default: return express_pointwise(e, node, position, mask, span);
  }
}

static int find_or_compute(sf_expression *e, sf_value value, const sf_position *position, int mask,
                           sf_levels span) {
  const sf_node *node = sf_planned(e->p, value);
  const sf_node_plan *plan = &e->p->nodes[value.id];
  int term =
      plan->is_root || node->op == SF_OP_RESHAPE ? load_finished(e, value, position, mask) : 0;
  if (term) return term;
  const sf_mapping *member = sf_mapping_in(e, &e->member_ids, value);
  if (member && sf_same_position(e, node->rank, position, &member->position)) return member->term;
  if (!sf_can_inline(e->p, node) || (member && plan->is_spread))
    return sf_give_up(e, "it reads the other's result at places that other threads compute");
  return sf_express_anew(e, value, position, mask, span);
}

int sf_express(sf_expression *e, sf_value value, const sf_position *position, int mask,
               sf_levels span) {
  if (sf_has_stopped(e)) return 0;
  const sf_node *node = sf_planned(e->p, value);
  struct {
    sf_value value;
    int mask;
    sf_position position;
  } key = {value, node->rank ? mask : 0, {{0}}};
  /* A gather that is masked off must not report its index. */
  if (!sf_is_stored(node)) key.mask = mask;
  for (int axis = 0; axis < node->rank; axis++)
    if (!sf_sym_is(e->env, node->sizes[axis], 1)) key.position.axes[axis] = position->axes[axis];
  if (span) sf_note_mapping(e, &e->mapping_ids, (sf_mapping){value, key.position, span, 0});
  const int64_t *known = sf_map_get(&e->terms, &key, sizeof key);
  if (known) return (int)*known;
  int term = find_or_compute(e, value, &key.position, key.mask, span);
  sf_note_occurrence(e, (sf_occurrence){SF_OCCURS_AS_ELEMENT, value, term, {0}}, node->rank,
                     &key.position);
  sf_map_put(&e->terms, e->arena, &key, sizeof key, term);
  return term;
}
