/* graph.h: the nodes behind the public builder.
 *
 * Nodes are stored in an order in which they can run, and sf_value is a position in it. The builder
 * makes every broadcast an expand, so a pointwise node's operands have its own shape. */
#ifndef SF_GRAPH_H
#define SF_GRAPH_H

#include "base/library_call.h"
#include "base/map.h"
#include "base/scalar.h"
#include "runtime/bind.h"
#include "shapefuse/program.h"
#include "sym/sym.h"

/* In an indexing node's `source`: this axis takes the next index operand. */
enum { SF_FROM_INDEX = -1 };

typedef struct {
  sf_op op;
  sf_dtype dtype;
  int rank;
  const sf_sym *sizes;
  int operand_count;
  const sf_value *operands;
  union {
    sf_scalar constant; /* constant: already rounded to the dtype */
    sf_sym size;        /* size: the expression; item: the symbol that it binds */
    int axis;           /* cat */
    sf_value path;      /* copy: what takes its gradient, or null */
    const int *order;   /* permute */
    /* pad (x, fill): index i reads x at i - before, where that exists */
    const sf_sym *before;
    /* slice: on each axis, index i reads start + i * step, which is in range */
    struct {
      const sf_sym *start, *step;
    } slice;
    /* reduce, arg_reduce and scan: a bit for each axis of the operand; never no bit */
    struct {
      sf_op combine;
      uint32_t axes;
    } reduce;
    /* input and scalar (position among the arguments), result (among its call's), layout, strided.
     * An input declared without strides has a fresh symbol for each. */
    struct {
      const sf_sym *strides;
      sf_sym offset;
      int position;
    } memory;
    /* gather (x, indices...) and scatter (x, updates, indices...). The indices have the iteration
     * shape. For each axis of x, `source` is an axis of that shape or SF_FROM_INDEX. */
    struct {
      const int *source;
      sf_op combine;
      bool wrap;
    } indexing;
    /* checked (x, condition). One that the host tests has no users, and the condition for x. */
    struct {
      const char *reason;
      bool is_on_host;
    } check;
    /* call and the products. Only a product, and a call that a library makes of one, has the
     * second. */
    struct {
      const sf_call_spec *call; /* its operands are the node's */
      const sf_library_call *library_call;
    };
  };
} sf_node;

/* An expand keeps the rank: a reshape adds the leading axes first. The axes that it stretches have
 * the literal size 1 in its operand. Sizes that must agree are equal by proof or by a check, and
 * need not be the same handle. */

typedef struct {
  const char *name;
  sf_value value; /* an input or scalar node; null for a size input */
  sf_sym size;
  int write_back; /* one more than its position among the write-backs; 0 if it has none */
} sf_parameter;

typedef struct {
  enum { SF_OUT_TENSOR, SF_OUT_SIZE, SF_OUT_INPUT_VIEW, SF_OUT_RESULT_VIEW } kind;
  sf_value value;
  int base, rank;
  const sf_sym *sizes, *strides; /* a tensor's strides may be NULL */
  sf_sym size;                   /* a size output's value, or a view's offset */
  const char *name;              /* may be NULL */
} sf_outcome;

typedef struct {
  sf_value input, value;
} sf_write_back;

enum { SF_BOUND_BY_ARGUMENT = 1, SF_BOUND_DURING_RUN };

struct sf_graph {
  sf_arena arena;
  sf_env *env;
  sf_error error;
  SF_LIST(sf_node) nodes; /* position 0 is the null value */
  SF_LIST(sf_parameter) parameters;
  SF_LIST(sf_outcome) outcomes;
  SF_LIST(sf_write_back) write_backs;
  sf_map interned;
  sf_map bound;         /* the symbols that inputs, items and calls have bound so far */
  SF_LIST(int64_t) key; /* the interning key being put together */
  int barriers;         /* so far: equal nodes on two sides of one stay apart */
  bool is_literal;      /* takes no rewrites, so that it can be the reference for them */
};

static inline const sf_node *sf_node_of(const sf_graph *graph, sf_value value) {
  return &graph->nodes.items[value.id];
}

static inline bool sf_is_product(const sf_node *node) {
  return sf_op_describe(node->op)->flags & SF_PRODUCT;
}

/* Whether the node is no value itself, but has a `call` that describes its result nodes. */
static inline bool sf_has_results(const sf_node *node) {
  return node->op == SF_OP_CALL || sf_is_product(node);
}

/* Whether the node's elements are in memory, at `memory.strides`. */
static inline bool sf_is_stored(const sf_node *node) {
  return node->op == SF_OP_INPUT || node->op == SF_OP_RESULT || node->op == SF_OP_LAYOUT;
}

/* Whether the node runs even if nothing uses it. */
static inline bool sf_has_effects(const sf_node *node) {
  return node->op == SF_OP_ITEM || (node->op == SF_OP_CHECKED && node->check.is_on_host) ||
         (sf_has_results(node) && node->call->has_effects);
}

static inline bool sf_is_barrier(const sf_node *node) {
  return node->op == SF_OP_CALL && node->call->is_barrier;
}

/* The nodes that give a value from numbers and the arguments' sizes alone, operands first. */
typedef struct {
  int count;
  sf_value values[SF_MAX_NUMBER_STEPS];
} sf_number_nodes;

/* False if the value needs a tensor, or too many nodes. */
bool sf_find_number_nodes(const sf_graph *graph, sf_value x, sf_number_nodes *out_nodes);
int sf_position_among(const sf_number_nodes *nodes, sf_value x);

typedef void sf_size_visitor(void *context, sf_sym size);

/* Visit every expression that a node or an outcome holds. */
void sf_node_each_size(const sf_node *node, sf_size_visitor *visit, void *context);
void sf_outcome_each_size(const sf_outcome *outcome, sf_size_visitor *visit, void *context);

/* For each symbol, the position of the item or call that binds it, or else one of these. */
enum { SF_BY_ARGUMENT = 0, SF_NEVER_BOUND = -1 };
int *sf_symbol_sources(sf_arena *arena, const sf_graph *graph);

/* For each node, whether it is an input or output, is written back, has an effect or binds a
 * symbol; and whether it leads to such a node. */
bool *sf_root_nodes(sf_arena *arena, const sf_graph *graph);
bool *sf_live_nodes(sf_arena *arena, const sf_graph *graph);

/* At the hints. It may steer a choice between right answers, and nothing else. */
double sf_estimated_bytes(const sf_graph *graph, sf_value value);

/* Fails if a builder's error is still waiting in the graph. */
sf_status sf_graph_usable(const sf_graph *graph, sf_error *err);

/* Builds what stands for a product's results. `is_returned` if the first is an output as it is. */
struct sf_product_parts;
typedef void sf_product_lowering(const void *context, sf_graph *graph,
                                 const struct sf_product_parts *parts, bool is_returned,
                                 sf_value *out_results);

/* A graph that is being copied. `values` has the copies of its live nodes so far. */
typedef struct {
  sf_graph *to;
  const sf_graph *from;
  sf_arena *scratch;
  const bool *is_live;
  const sf_value *values;
} sf_copying;

/* Builds the results of the product at this position from nodes further back, if it can. */
typedef bool sf_product_fusion(const void *context, const sf_copying *copying, int position,
                               sf_value *out_results);

sf_status sf_verify_graph(const sf_graph *graph, sf_error *err);

/* Values to follow into a copy of a graph. One that it does without becomes null. */
typedef struct {
  int count;
  sf_value **values;
  /* Optional: gives each node, once it is copied, a form that suits the target. */
  sf_value (*recast)(sf_graph *graph, sf_value value);
  /* Optional: without it, products stay. */
  sf_product_lowering *lower_product;
  sf_product_fusion *fuse_product; /* optional, and asked first */
  const void *context;
} sf_followed;

/* A simplified copy with its own environment, holding no dead node but the inputs. */
sf_status sf_graph_simplified(const sf_graph *graph, sf_followed followed, sf_graph **out_graph,
                              sf_error *err);

#endif
