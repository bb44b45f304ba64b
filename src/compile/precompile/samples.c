/* Choosing the values that a survey tries for each symbol. */
#include "compile/precompile/survey.h"

enum { MOST_SAMPLES = 320 };

static void add_sample(sf_symbol_samples *to, sf_range range, int64_t value) {
  bool is_new = value >= range.min && value <= range.max && to->count < MOST_SAMPLES;
  for (int i = 0; i < to->count && is_new; i++) is_new = to->values[i] != value;
  if (is_new) to->values[to->count++] = value;
}

/* Every value of a short range. Of a long one, the ends and the sizes around each power of two. */
static void choose_samples(sf_symbol_samples *to, sf_range range) {
  add_sample(to, range, to->typical);
  bool is_short = range.min >= 0 && range.max - range.min < MOST_SAMPLES;
  for (int64_t i = 0; is_short && i <= range.max - range.min; i++)
    add_sample(to, range, range.min + i);
  if (range.min != SF_NO_MIN) add_sample(to, range, range.min);
  if (range.max != SF_NO_MAX) add_sample(to, range, range.max);
  for (int64_t power = 1; power <= INT32_MAX; power *= 2) {
    const int64_t near[] = {power, power + 1, power + power / 2, power * 2 - 1};
    for (int i = 0; i < SF_COUNT(near); i++) add_sample(to, range, near[i]);
  }
  if (!to->count) to->values[to->count++] = to->typical;
}

static void mark_strides(sf_survey *work, bool are_strides) {
  const sf_graph *graph = work->graph;
  for (int i = 1; i < graph->nodes.count; i++) {
    const sf_node *node = &graph->nodes.items[i];
    for (int axis = 0; sf_is_stored(node) && axis < node->rank; axis++) {
      sf_sym size = (are_strides ? node->memory.strides : node->sizes)[axis];
      if (sf_sym_is_symbol(graph->env, size))
        work->symbols[sf_sym_symbol_position(graph->env, size)].is_stride = are_strides;
    }
  }
}

/* The range of a symbol, which is one value if it is the size of a weight. */
static sf_range range_of(const sf_survey *work, sf_sym symbol) {
  for (const sf_bound_weight *weight = work->weights; weight < work->weights + work->weight_count;
       weight++) {
    const sf_sym *sizes =
        sf_value_sizes(work->graph, work->graph->parameters.items[weight->argument].value);
    for (int axis = 0; axis < weight->tensor.rank; axis++)
      if (sf_sym_same(sizes[axis], symbol))
        return (sf_range){weight->tensor.sizes[axis], weight->tensor.sizes[axis]};
  }
  return sf_sym_range(work->env, symbol);
}

void sf_sample_symbols(sf_survey *work) {
  sf_env *env = work->env;
  work->symbols = SF_NEW(&work->arena, sf_symbol_samples, work->symbol_count);
  mark_strides(work, true);
  mark_strides(work, false);
  for (int i = 0; i < work->symbol_count; i++) {
    sf_symbol_samples *own = &work->symbols[i];
    sf_sym symbol = sf_env_symbol(env, i).symbol;
    own->typical = sf_sym_estimate(env, symbol);
    own->leader = own->is_stride ? i : 0;
    while (own->leader < i && (work->symbols[own->leader].leader != own->leader ||
                               work->symbols[own->leader].is_stride ||
                               !sf_sym_equal(env, symbol, sf_env_symbol(env, own->leader).symbol)))
      own->leader++;
    if (own->leader != i || own->is_stride) continue;
    own->values = SF_NEW(&work->arena, int64_t, MOST_SAMPLES);
    choose_samples(own, range_of(work, symbol));
  }
}
