/* Recognising keys or values that are gathered from a cache through a table of pages.
 *
 * The gather gives [batch, pages, rows, heads, width], or has the heads before the rows. Any views
 * may follow, if they end in [batch, heads, pages * rows, width]. */
#include "fuse/attention.h"

#include "graph/rewrite.h"

enum { BATCH, PAGES, WIDTH = 4, GATHER_RANK };

/* The gather's axes in the order that a value's elements run through them, less those of size 1. */
typedef struct {
  sf_value gather;
  int count, axes[GATHER_RANK];
} flat_order;

static flat_order order_of(sf_graph *graph, sf_value gather, const int *axes) {
  flat_order order = {.gather = gather};
  for (int i = 0; i < GATHER_RANK; i++)
    if (!sf_proved_equal(graph, sf_value_sizes(graph, gather)[axes[i]], sf_literal(graph, 1)))
      order.axes[order.count++] = axes[i];
  return order;
}

/* The permutation that makes a window of a row-major tensor, if there is one. */
static bool find_permutation(sf_graph *graph, const sf_node *window, int *out_order) {
  const sf_node *base = sf_node_of(graph, window->operands[0]);
  sf_sym stride = sf_literal(graph, 1);
  uint32_t left = (1U << window->rank) - 1;
  for (int place = window->rank - 1; place >= 0; place--) {
    int found = -1;
    SF_EACH_BIT (axis, left)
      if (sf_proved_equal(graph, window->memory.strides[axis], stride)) found = axis;
    SF_EACH_BIT (axis, left)
      if (sf_sym_is(graph->env, window->sizes[axis], 1)) found = axis;
    if (found < 0) return false;
    left &= ~(1U << found);
    out_order[found] = place;
    stride = sf_sym_mul(graph->env, stride, window->sizes[found]);
  }
  return sf_sym_is(graph->env, window->memory.offset, 0) && sf_is_stored_by_rows(graph, base);
}

static flat_order trace_back(const sf_copying *copying, sf_value x) {
  sf_graph *graph = copying->to;
  const sf_node node = *sf_node_of(graph, x);
  int order[SF_MAX_RANK], starts[SF_MAX_RANK + 1] = {0};
  if (node.op == SF_OP_GATHER && node.rank == GATHER_RANK)
    return order_of(graph, x, (int[]){0, 1, 2, 3, 4});
  if (sf_before_reshaping(copying, graph, x).id) return trace_back(copying, node.operands[0]);
  if (node.op == SF_OP_PERMUTE)
    memcpy(order, node.order, sizeof *order * (size_t)node.rank);
  else if (node.op != SF_OP_STRIDED || !find_permutation(graph, &node, order))
    return (flat_order){0};
  flat_order before = trace_back(copying, node.operands[0]), after = {.gather = before.gather};
  sf_sym sizes[SF_MAX_RANK];
  for (int axis = 0; axis < node.rank; axis++) sizes[order[axis]] = node.sizes[axis];
  for (int axis = 0, at = 0; axis < node.rank; starts[++axis] = at)
    for (sf_sym size = sf_literal(graph, 1); !sf_proved_equal(graph, size, sizes[axis]); at++) {
      if (at == before.count) return (flat_order){0};
      size = sf_sym_mul(graph->env, size, sf_value_sizes(graph, before.gather)[before.axes[at]]);
    }
  for (int axis = 0; axis < node.rank; axis++)
    for (int at = starts[order[axis]]; at < starts[order[axis] + 1]; at++)
      after.axes[after.count++] = before.axes[at];
  return after;
}

/* Whether the gather takes whole pages, by an index that varies only along its first two axes. */
static bool takes_pages(sf_graph *graph, const sf_node *gather) {
  const sf_node *cache = sf_node_of(graph, gather->operands[0]);
  bool takes = cache->rank == SF_SCORE_RANK && gather->indexing.source[0] == SF_FROM_INDEX;
  for (int axis = 1; takes && axis < SF_SCORE_RANK; axis++)
    takes =
        gather->indexing.source[axis] == axis + 1 &&
        sf_proved_equal(graph, cache->sizes[axis], gather->sizes[axis + 1]) &&
        sf_sym_is(graph->env,
                  sf_value_sizes(graph, sf_unexpanded(graph, gather->operands[1]))[axis + 1], 1);
  return takes;
}

sf_paged sf_find_pages(const sf_copying *copying, sf_value x) {
  sf_graph *graph = copying->to;
  flat_order found = trace_back(copying, x);
  if (!found.gather.id || !takes_pages(graph, sf_node_of(graph, found.gather)))
    return (sf_paged){0};
  const sf_node gather = *sf_node_of(graph, found.gather);
  const sf_sym *sizes = sf_value_sizes(graph, x);
  for (int heads = 2; heads <= 3; heads++) {
    int rows = 5 - heads;
    flat_order wanted = order_of(graph, found.gather, (int[]){BATCH, heads, PAGES, rows, WIDTH});
    if (memcmp(&wanted, &found, sizeof found) != 0 ||
        !sf_proved_equal(graph, sizes[0], gather.sizes[BATCH]) ||
        !sf_proved_equal(graph, sizes[1], gather.sizes[heads]) ||
        !sf_proved_equal(graph, sizes[3], gather.sizes[WIDTH]))
      continue;
    sf_value cache = gather.operands[0], index = sf_unexpanded(graph, gather.operands[1]);
    sf_subscript by = {.index = sf_reshape(graph, index, 2, sf_value_sizes(graph, index))};
    /* A gather of the pages' own numbers tests and wraps them, as the first would have. */
    sf_value numbers = sf_iota(graph, *sf_value_sizes(graph, cache));
    numbers = sf_gather(graph, numbers, &by, 2, gather.sizes, gather.indexing.wrap);
    return (sf_paged){sf_permute(graph, cache, (int[]){0, heads - 1, rows - 1, 3}),
                      sf_cast(graph, numbers, SF_INT32)};
  }
  return (sf_paged){0};
}
