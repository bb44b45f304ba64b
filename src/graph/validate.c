/* validate.c: the builders' checks of their arguments. */
#include "graph/build.h"

#include <stdio.h>

const sf_node *sf_operand(sf_graph *graph, const char *who, sf_value x) {
  if (x.id && x.id < (uint32_t)graph->nodes.count) {
    const sf_node *node = sf_node_of(graph, x);
    if (!sf_has_results(node) && node->op != SF_OP_ITEM) return node;
  }
  sf_describe_error(sf_first_error(graph), SF_ERR_INVALID,
                    "%s: operand %" PRIu32 " is null or is not a value of this graph", who, x.id);
  return NULL;
}

bool sf_is_plain_name(const char *name) {
  size_t length = strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789");
  return length && length <= 48 && !name[length] && !strchr("0123456789", *name);
}

bool sf_valid_dtype(sf_graph *graph, const char *who, sf_dtype dtype) {
  return (unsigned)dtype < SF_DTYPE_COUNT ||
         sf_reject(graph, SF_ERR_DTYPE, "%s: %d is not one of the sf_dtype values", who, dtype);
}

bool sf_same_dtype(sf_graph *graph, const char *who, sf_dtype a, sf_dtype b) {
  return a == b || sf_reject(graph, SF_ERR_DTYPE,
                             "%s: one operand is %s and another is %s. Cast one of them.", who,
                             sf_dtype_name(a), sf_dtype_name(b));
}

static bool pass_on(sf_graph *graph, const char *who, const sf_error *cause) {
  return sf_reject(graph, cause->status, "%s: %s", who, cause->message);
}

bool sf_valid_sizes(sf_graph *graph, const char *who, int count, const sf_sym *sizes) {
  for (int i = 0; i < count; i++) {
    if (sizes && sizes[i].id) continue;
    sf_error cause;
    if (sf_env_status(graph->env, &cause) != SF_OK) return pass_on(graph, who, &cause);
    return sf_reject(graph, SF_ERR_INVALID, "%s: a size expression is null", who);
  }
  return true;
}

bool sf_valid_shape(sf_graph *graph, const char *who, int rank, const sf_sym *sizes) {
  if (rank < 0) return sf_reject(graph, SF_ERR_INVALID, "%s: the rank %d is negative", who, rank);
  if (rank > SF_MAX_RANK)
    return sf_reject(graph, SF_ERR_LIMIT, "%s: rank %d is over the limit of %d. Merge some axes.",
                     who, rank, SF_MAX_RANK);
  if (!sf_valid_sizes(graph, who, rank, sizes)) return false;
  for (int i = 0; i < rank; i++)
    if (!sf_require(graph, sf_sym_le(graph->env, sf_literal(graph, 0), sizes[i]), who,
                    "%s must not be negative", sizes[i], sizes[i]))
      return false;
  return true;
}

bool sf_valid_axis(sf_graph *graph, const char *who, int rank, int *axis) {
  if (*axis < -rank || *axis >= rank)
    return sf_reject(graph, SF_ERR_SHAPE, "%s: a tensor of rank %d has no axis %d", who, rank,
                     *axis);
  if (*axis < 0) *axis += rank;
  return true;
}

bool sf_require(sf_graph *graph, sf_sym condition, const char *who, const char *reason, sf_sym a,
                sf_sym b) {
  if (!sf_valid_sizes(graph, who, 1, &condition)) return false;
  if (sf_proved(graph, condition)) return true;
  char detail[400], text[512];
  snprintf(detail, sizeof detail, reason, sf_sym_text(graph->env, a), sf_sym_text(graph->env, b));
  snprintf(text, sizeof text, "%s: %s", who, detail);
  if (sf_sym_decide(graph->env, condition) == SF_FALSE)
    return sf_reject(graph, SF_ERR_SHAPE, "%s", text);
  sf_error cause;
  return sf_env_check(graph->env, condition, text, &cause) == SF_OK || pass_on(graph, who, &cause);
}

bool sf_require_equal(sf_graph *graph, const char *who, int axis, sf_sym a, sf_sym b) {
  if (sf_sym_same(a, b)) return true;
  char reason[64];
  snprintf(reason, sizeof reason, "the sizes %%s and %%s on axis %d must be equal", axis);
  return sf_require(graph, sf_sym_eq(graph->env, a, b), who, reason, a, b);
}

sf_sym sf_element_count(sf_graph *graph, int rank, const sf_sym *sizes) {
  sf_sym count = sf_literal(graph, 1);
  for (int i = 0; i < rank; i++) count = sf_sym_mul(graph->env, count, sizes[i]);
  return count;
}

void sf_row_major(sf_graph *graph, int rank, const sf_sym *sizes, sf_sym *out_strides) {
  for (int axis = 0; axis < rank; axis++)
    out_strides[axis] = sf_element_count(graph, rank - 1 - axis, sizes + axis + 1);
}

/* Where a window that is not empty starts and ends. */
typedef struct {
  sf_sym is_empty, lowest, highest;
} reach;

static reach reach_of(sf_graph *graph, sf_strided_view window, sf_sym offset) {
  sf_env *env = graph->env;
  sf_sym zero = sf_literal(graph, 0), one = sf_literal(graph, 1);
  reach found = {zero, offset, offset};
  for (int i = 0; i < window.rank; i++) {
    sf_sym last = sf_sym_sub(env, window.sizes[i], one), stride = window.strides[i];
    found.is_empty = sf_sym_or(env, found.is_empty, sf_sym_eq(env, window.sizes[i], zero));
    found.lowest =
        sf_sym_add(env, found.lowest, sf_sym_mul(env, last, sf_sym_min(env, stride, zero)));
    found.highest =
        sf_sym_add(env, found.highest, sf_sym_mul(env, last, sf_sym_max(env, stride, zero)));
  }
  return found;
}

bool sf_valid_window(sf_graph *graph, const char *who, sf_strided_view window,
                     sf_strided_view base) {
  if (!sf_valid_shape(graph, who, window.rank, window.sizes) ||
      !sf_valid_sizes(graph, who, window.rank, window.strides) ||
      !sf_valid_sizes(graph, who, 1, &window.offset))
    return false;
  sf_env *env = graph->env;
  reach inner = reach_of(graph, window, window.offset);
  reach outer = reach_of(graph, base, sf_literal(graph, 0));
  sf_sym inside = sf_sym_and(env, sf_sym_le(env, outer.lowest, inner.lowest),
                             sf_sym_le(env, inner.highest, outer.highest));
  inside = sf_sym_and(env, inside, sf_sym_not(env, outer.is_empty));
  return sf_require(graph, sf_sym_or(env, inner.is_empty, inside), who,
                    "the window, which ends at element %s, must lie within its base, which ends "
                    "at %s",
                    inner.highest, outer.highest);
}
