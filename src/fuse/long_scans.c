/* One thread or warp walks each row of a scan. So a long row is cut into blocks, which are scanned
 * side by side, and each then takes in the running total of the blocks before it. */
#include "fuse/long_scans.h"

#include "graph/build.h"

enum { FEW_ROWS = 64, SHORT_ROW = 256 };

static bool has_few_long_rows(const sf_graph *graph, const sf_node *scan, int axis) {
  int64_t rows = 1, size = 0;
  for (int other = 0; other < scan->rank; other++) {
    if (other == axis) continue;
    if (!sf_sym_is_int(graph->env, scan->sizes[other], &size) || size > FEW_ROWS) return false;
    if ((rows *= size) > FEW_ROWS) return false;
  }
  return sf_sym_range(graph->env, scan->sizes[axis]).max > SHORT_ROW;
}

/* Near the square root of the length, so that neither walk is long. */
static sf_sym block_length(sf_graph *graph, sf_sym length) {
  sf_sym block = sf_literal(graph, 4096);
  for (int64_t shorter = 1024; shorter >= 64; shorter /= 4) {
    sf_sym fits = sf_sym_le(graph->env, length, sf_literal(graph, 4 * shorter * shorter));
    block = sf_sym_select(graph->env, fits, sf_literal(graph, shorter), block);
  }
  return block;
}

static sf_value padded(sf_graph *graph, sf_value x, int axis, sf_sym before, sf_sym after,
                       sf_value fill) {
  sf_sym befores[SF_MAX_RANK], afters[SF_MAX_RANK];
  for (int i = 0; i < SF_MAX_RANK; i++) befores[i] = afters[i] = sf_literal(graph, 0);
  befores[axis] = before;
  afters[axis] = after;
  return sf_pad(graph, x, befores, afters, fill);
}

/* No reduction combines by logaddexp, so those totals are the ends of the blocks' own scans. */
static sf_value block_totals(sf_graph *graph, sf_op combine, sf_value blocks, int axis) {
  if (combine != SF_OP_LOGADDEXP) return sf_reduce(graph, combine, blocks, 1, &axis);
  sf_sym one = sf_literal(graph, 1);
  sf_sym last = sf_sym_sub(graph->env, sf_value_sizes(graph, blocks)[axis], one);
  sf_value ends = sf_narrow(graph, sf_scan(graph, combine, blocks, axis), axis, last, one, one);
  return sf_reduce(graph, SF_OP_MAXIMUM, ends, 1, &axis);
}

static sf_value scan_in_blocks(sf_graph *graph, sf_node scan, int axis) {
  sf_env *env = graph->env;
  sf_op combine = scan.reduce.combine;
  sf_sym zero = sf_literal(graph, 0), one = sf_literal(graph, 1), length = scan.sizes[axis];
  sf_sym block = block_length(graph, length), blocks = sf_sym_ceildiv(env, length, block);
  sf_sym whole[SF_MAX_RANK], split[SF_MAX_RANK];
  for (int i = 0; i < scan.rank; i++) whole[i] = split[i + (i > axis)] = scan.sizes[i];
  whole[axis] = sf_sym_mul(env, blocks, block);
  split[axis] = blocks;
  split[axis + 1] = block;

  /* A running sum of floats is kept in float64, as in a scan that is not split. */
  bool sums = combine == SF_OP_ADD || combine == SF_OP_LOGADDEXP;
  sf_dtype wide = sums && sf_is_float(scan.dtype) ? SF_FLOAT64 : scan.dtype;
  sf_value identity = sf_constant(graph, wide, sf_identity(combine, wide));
  sf_value x = padded(graph, sf_cast(graph, scan.operands[0], wide), axis, zero,
                      sf_sym_sub(env, whole[axis], length), identity);
  x = sf_reshape(graph, x, scan.rank + 1, split);
  sf_value totals = block_totals(graph, combine, x, axis + 1);
  sf_value earlier = padded(graph, sf_scan(graph, combine, totals, axis), axis, one,
                            sf_literal(graph, -1), identity);
  split[axis + 1] = one;
  x = sf_binary(graph, combine, sf_reshape(graph, earlier, scan.rank + 1, split),
                sf_scan(graph, combine, x, axis + 1));
  x = sf_reshape(graph, sf_cast(graph, x, scan.dtype), scan.rank, whole);
  return sf_narrow(graph, x, axis, zero, length, one);
}

sf_value sf_split_long_scan(sf_graph *graph, sf_value value) {
  const sf_node *node = sf_node_of(graph, value);
  if (!value.id || node->op != SF_OP_SCAN || node->rank == SF_MAX_RANK) return value;
  /* A block's product may overflow where the running product, after a zero, does not. */
  if (node->reduce.combine == SF_OP_MUL && sf_is_float(node->dtype)) return value;
  int axis = __builtin_ctz(node->reduce.axes);
  return has_few_long_rows(graph, node, axis) ? scan_in_blocks(graph, *node, axis) : value;
}
