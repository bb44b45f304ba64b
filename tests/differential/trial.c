#include "trial.h"

#include <stdlib.h>

const char *trial_setting(const trial *t, const char *name) {
  const char *word = sf_format(t->arena, " %s=", name), *found = strstr(t->line, word);
  return found && found < t->line + strcspn(t->line, "\n") ? found + strlen(word) : NULL;
}

void bind_symbol(trial *t, sf_sym symbol, int64_t value) {
  int position = sf_sym_symbol_position(t->graph->env, symbol);
  t->slots[position] = value;
  t->is_bound[position] = true;
  t->evaluated = 0;
}

trial *start_trial(sf_arena *arena, const sf_graph *graph, const char *line) {
  trial *t = SF_NEW(arena, trial, 1);
  t->arena = arena;
  t->graph = graph;
  t->line = line;
  t->code = sf_sym_code_create(arena, graph->env);
  t->is_bound = SF_NEW(arena, bool, sf_env_symbol_count(graph->env));
  for (int i = 0; i < sf_env_symbol_count(graph->env); i++) {
    sf_symbol_info symbol = sf_env_symbol(graph->env, i);
    const char *value = trial_setting(t, symbol.name);
    if (value) bind_symbol(t, symbol.symbol, strtoll(value, NULL, 10));
  }
  return t;
}

typedef struct {
  const bool *is_bound;
  bool are_all_bound;
} inquiry;

static void inquire(void *context, int position) {
  inquiry *asked = context;
  asked->are_all_bound &= asked->is_bound[position];
}

bool is_known(const trial *t, sf_sym size) {
  inquiry asked = {t->is_bound, true};
  sf_sym_each_symbol(t->graph->env, size, inquire, &asked);
  return asked.are_all_bound;
}

int64_t size_value(trial *t, sf_sym size) {
  int slot = sf_sym_code_slot(t->code, size), end = sf_sym_code_size(t->code);
  if (end > SF_COUNT(t->slots)) abort();
  bool fits = sf_sym_code_run(t->code, t->slots, t->evaluated, end);
  t->evaluated = fits ? end : 0;
  return fits ? t->slots[slot] : -1;
}

void size_values(trial *t, int count, const sf_sym *sizes, int64_t *out_values) {
  for (int i = 0; i < count; i++) out_values[i] = size_value(t, sizes[i]);
}

bool trial_is_valid(trial *t) {
  const sf_env *env = t->graph->env;
  for (int i = 0; i < sf_env_symbol_count(env); i++) {
    sf_range bounds = sf_env_symbol(env, i).bounds;
    if (t->is_bound[i] && (t->slots[i] < bounds.min || t->slots[i] > bounds.max)) return false;
  }
  for (int i = 0; i < sf_env_condition_count(env); i++) {
    sf_sym condition = sf_env_condition(env, i).condition;
    if (is_known(t, condition) && size_value(t, condition) != 1) return false;
  }
  return true;
}

sf_tensor shape_of(trial *t, const sf_node *node) {
  sf_tensor shape = {.dtype = node->dtype, .rank = node->rank};
  size_values(t, node->rank, node->sizes, shape.sizes);
  uint64_t stride = 1;
  for (int axis = node->rank - 1; axis >= 0; axis--) {
    shape.strides[axis] = (int64_t)stride;
    stride *= (uint64_t)sf_max(shape.sizes[axis], 1);
  }
  return shape;
}

int64_t count_elements(const sf_tensor *tensor) {
  int64_t count = 1;
  for (int axis = 0; axis < tensor->rank; axis++) count *= tensor->sizes[axis];
  return count;
}

int64_t offset_of(const sf_tensor *tensor, int64_t position) {
  int64_t offset = 0;
  for (int axis = tensor->rank - 1; axis >= 0 && position; position /= tensor->sizes[axis--])
    offset += position % tensor->sizes[axis] * tensor->strides[axis];
  return offset;
}

/* Counts an empty axis as 1, since a reduction over it still gives elements. */
static double estimate_work(trial *t, const bool *live) {
  enum { TERMS_AN_ELEMENT = 16 }; /* of a matmul, that take as long */
  double work = 0;
  for (int i = 1; i < t->graph->nodes.count; i++) {
    const sf_node *node = &t->graph->nodes.items[i];
    double count = live[i];
    for (int axis = 0; axis < node->rank; axis++)
      count *= is_known(t, node->sizes[axis]) ? sf_max(size_value(t, node->sizes[axis]), 1) : 16;
    const sf_node *source = node->op == SF_OP_RESULT ? sf_node_of(t->graph, *node->operands) : node;
    if (source != node && sf_is_product(source)) {
      const sf_node *left = sf_node_of(t->graph, *source->operands);
      sf_sym depth = left->sizes[left->rank - 1];
      count *= 1 + (is_known(t, depth) ? (double)size_value(t, depth) / TERMS_AN_ELEMENT : 1);
    }
    work += count;
  }
  return work;
}

int count_products(const sf_graph *graph) {
  int count = 0;
  for (int i = 1; i < graph->nodes.count; i++) count += sf_is_product(&graph->nodes.items[i]);
  return count;
}

typedef enum { TINY, SMALL, MEDIUM, LARGE, VAST } scale;

/* Sizes cluster about the multiples of vectors, warps and blocks. */
static int draw_size(dice *d, scale wanted) {
  int nearby = ONE_OF(d, 0, 0, 0, 0, 1, -1, 4, 8, -3);
  switch (wanted) {
  case TINY: return ONE_OF(d, 0, 1, 1, 1, 2, 3);
  case SMALL: return ONE_OF(d, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12);
  case MEDIUM: return ONE_OF(d, 16, 16, 24, 32, 32, 48, 64, 64, 100, 128, 192, 256) + nearby;
  case LARGE: return ONE_OF(d, 384, 512, 768, 1000, 1024, 2048, 2560, 4096, 5000) + nearby;
  default: return ONE_OF(d, 8192, 12000, 16384, 32768, 50000, 70000, 131072, 300000) + nearby;
  }
}

/* The scales of two symbols, and of all the others. */
static const scale profiles[][3] = {
    {TINY, TINY, SMALL},     {TINY, MEDIUM, SMALL},  {SMALL, SMALL, SMALL}, {MEDIUM, SMALL, SMALL},
    {MEDIUM, MEDIUM, SMALL}, {MEDIUM, MEDIUM, TINY}, {LARGE, SMALL, SMALL}, {LARGE, SMALL, SMALL},
    {LARGE, MEDIUM, TINY},   {LARGE, MEDIUM, SMALL}, {VAST, SMALL, TINY},   {VAST, SMALL, SMALL}};

typedef SF_LIST(sf_symbol_info) symbol_list;

static bool draw_sizes(trial *t, dice *d, symbol_list symbols, const scale *profile,
                       sf_sym favoured) {
  int first = below(d, (int)sf_max(symbols.count, 1));
  for (int i = 0; favoured.id && i < symbols.count; i++)
    if (sf_sym_same(symbols.items[i].symbol, favoured) && percent(d, 75)) first = i;
  int second = (first + 1 + below(d, (int)sf_max(symbols.count - 1, 1)));
  for (int i = 0; i < symbols.count; i++) {
    sf_range bounds = symbols.items[i].bounds;
    int64_t value = draw_size(d, profile[i == first ? 0 : i == second % symbols.count ? 1 : 2]);
    if (bounds.min < 0) value = between(d, -9, 9);
    bind_symbol(t, symbols.items[i].symbol, sf_min(sf_max(value, bounds.min), bounds.max));
  }
  return trial_is_valid(t);
}

const char *draw_trial(sf_arena *arena, const sf_graph *graph, dice *d, int64_t most_elements,
                       sf_sym favoured) {
  enum { ATTEMPTS = 400, ATTEMPTS_A_PROFILE = 40 };
  const int *sources = sf_symbol_sources(arena, graph);
  const bool *live = sf_live_nodes(arena, graph);
  symbol_list symbols = {0};
  for (int i = 0; i < sf_env_symbol_count(graph->env); i++) {
    sf_symbol_info symbol = sf_env_symbol(graph->env, i);
    if (sources[i] == SF_BY_ARGUMENT && !strstr(symbol.name, "_stride"))
      SF_PUSH(arena, symbols, symbol);
  }
  trial *t = start_trial(arena, graph, "");
  const scale *profile = NULL;
  for (int attempt = 0;; attempt++) {
    if (attempt == ATTEMPTS) return "";
    if (attempt % ATTEMPTS_A_PROFILE == 0) profile = PICK(d, profiles);
    if (draw_sizes(t, d, symbols, profile, favoured) &&
        estimate_work(t, live) < (double)most_elements)
      break;
  }
  sf_text line = {.arena = arena};
  sf_text_add(&line, TRIAL_MARK "seed=%d", below(d, 1000));
  for (int i = 0; i < symbols.count; i++)
    sf_text_add(&line, " %s=%" PRId64, symbols.items[i].name,
                size_value(t, symbols.items[i].symbol));
  bool is_plain = percent(d, 55); /* fast variants need every operand to suit them */
  bool is_whole = count_products(graph) && percent(d, 55); /* or few products would be exact */
  for (int i = 0; i < graph->parameters.count; i++)
    if (graph->parameters.items[i].value.id)
      sf_text_add(&line, " %s=%s", graph->parameters.items[i].name,
                  draw_input_setting(arena, d, is_plain, is_whole));
  sf_text_add(&line, "\n");
  return line.chars;
}
