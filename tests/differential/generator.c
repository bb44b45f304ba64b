#include "generator.h"

#include "compare.h"
#include "runtime/tiles/tiles.h"
#include "shapefuse/text.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct {
  step *take;
  int weight;
} weighted_step;

static const weighted_step steps[] = {
    {unary_step, 10},         {binary_step, 16},  {select_step, 4},  {cast_step, 6},
    {reduce_step, 10},        {centre_step, 7},   {scan_step, 4},    {softmax_step, 4},
    {norm_step, 4},           {contract_step, 2}, {permute_step, 8}, {reshape_step, 9},
    {expand_step, 2},         {slice_step, 7},    {pad_step, 4},     {cat_step, 5},
    {window_step, 2},         {gather_step, 5},   {scatter_step, 4}, {item_step, 1},
    {nonzero_step, 1},        {call_step, 3},     {lookup_step, 5},  {reduced_product_step, 4},
    {exponential_sum_step, 3}};

static const weighted_step products[] = {{matmul_step, 15},
                                         {gate_step, 6},
                                         {stacked_gate_step, 3},
                                         {sum_of_products_step, 9},
                                         {joined_products_step, 1}};
static const weighted_step epilogues[] = {
    {unary_step, 3},  {binary_step, 8},  {select_step, 2},   {cast_step, 2},
    {reduce_step, 7}, {loss_step, 3},    {rotation_step, 4}, {exponential_sum_step, 2},
    {norm_step, 1},   {permute_step, 2}, {reshape_step, 2},  {slice_step, 3}};

static sf_sym new_extent(generator *g, const char *name) {
  if (percent(g->d, 20)) return number(g, ONE_OF(g->d, 2, 3, 4, 7, 8, 16, 33, 64, 128));
  int least = ONE_OF(g->d, 0, 0, 0, 1, 2);
  int64_t most = percent(g->d, 85) ? SF_NO_MAX : ONE_OF(g->d, 8, 64, 1024);
  sf_sym extent = sf_sym_symbol(g->env, name, least, most, NULL);
  if (percent(g->d, 8))
    sf_env_check(g->env, sf_sym_eq(g->env, sf_sym_mod(g->env, extent, number(g, 4)), number(g, 0)),
                 NULL, NULL);
  return extent;
}

static void start(generator *g) {
  static const char *const names[SF_COUNT(g->extents)] = {"a", "b", "c", "d"};
  shape first = {.rank = ONE_OF(g->d, 1, 2, 2, 2, 2, 2, 3, 3, 3, 4)};
  for (int i = 0; i < SF_COUNT(names); i++) {
    bool repeats = i && percent(g->d, i < first.rank ? 10 : 60);
    first.sizes[i] = g->extents[i] = repeats ? g->extents[below(g->d, i)] : new_extent(g, names[i]);
  }
  g->shift = sf_sym_symbol(g->env, "k", -9, 9, NULL);
  g->dtype = any_dtype(g);
  g->declares_strides = percent(g->d, 35);
  new_input(g, g->dtype, first);
}

static void take_step(generator *g, const weighted_step *among, int count) {
  int sum = among->weight, chosen = 0, last = g->values.count - 1;
  for (int i = 1; i < count; i++) sum += among[i].weight;
  for (int ticket = below(g->d, sum); ticket >= among[chosen].weight;)
    ticket -= among[chosen++].weight;
  g->subject = g->values.items[percent(g->d, 80) ? last : below(g->d, last + 1)];
  keep(g, among[chosen].take(g, g->subject));
  sf_graph_status(g->graph, NULL);
  sf_env_status(g->env, NULL);
}

/* Each program leaves out a random half of the steps, so that the others meet more often. */
static void take_steps(generator *g) {
  weighted_step own[SF_COUNT(steps)];
  for (int i = 0; i < SF_COUNT(steps); i++) {
    own[i] = steps[i];
    if (steps[i].take != binary_step && !percent(g->d, 50)) own[i].weight = 0;
  }
  for (int left = ONE_OF(g->d, 2, 3, 3, 4, 4, 5, 6, 7, 9, 14); left; left--)
    take_step(g, own, SF_COUNT(own));
}

/* One or two layers, each a product and the steps that follow it. */
static void take_layers(generator *g) {
  static const char *const names[SF_COUNT(g->extents)] = {"a", "b", "c", "d"};
  static const int64_t most[SF_COUNT(g->extents)] = {SF_NO_MAX, 1024, 40, 3};
  for (int i = 0; i < SF_COUNT(names); i++)
    g->extents[i] = sf_sym_symbol(g->env, names[i], ONE_OF(g->d, 0, 0, 1), most[i], NULL);
  g->shift = sf_sym_symbol(g->env, "k", -9, 9, NULL);
  g->dtype = ONE_OF(g->d, SF_BFLOAT16, SF_BFLOAT16, SF_BFLOAT16, SF_FLOAT16, SF_FLOAT16, SF_FLOAT32,
                    SF_FLOAT32, SF_FLOAT64);
  g->declares_strides = percent(g->d, 50);
  g->long_extent = g->extents[0];
  first_operand(g);
  if (percent(g->d, 10)) take_step(g, epilogues, SF_COUNT(epilogues));
  for (int layers = percent(g->d, 12) ? 2 : 1; layers; layers--) {
    for (int attempts = 5, before = count_products(g->graph);
         attempts && count_products(g->graph) == before; attempts--)
      take_step(g, products, SF_COUNT(products));
    for (int left = ONE_OF(g->d, 0, 1, 1, 1, 1, 2, 2, 3); left; left--)
      if (percent(g->d, 12))
        take_step(g, steps, SF_COUNT(steps));
      else
        take_step(g, epilogues, SF_COUNT(epilogues));
  }
}

static void choose_libraries(generator *g, sf_text *text) {
#define LOOP_NAME(stem) #stem,
  static const char *const loops[] = {SF_MAIN_LOOPS(LOOP_NAME)};
  if (percent(g->d, 85))
    sf_text_add(text, "%s", percent(g->d, 70) ? NO_LIBRARY_MARK : HOST_LIBRARY_MARK);
  if (percent(g->d, g->dtype == SF_FLOAT32 ? 60 : 5)) sf_text_add(text, TF32_MARK);
  if (percent(g->d, 4)) sf_text_add(text, PRECOMPILED_MARK);
  /* One roll, so that a seed keeps its program when a loop is added. */
  uint64_t allowed = roll(g->d);
  if (percent(g->d, 50)) return;
  sf_text_add(text, LOOPS_MARK "%s", loops[SF_COUNT(loops) - 1]);
  for (int i = 0; i < SF_COUNT(loops) - 1; i++)
    if (allowed >> i & 1) sf_text_add(text, ",%s", loops[i]);
  sf_text_add(text, "\n");
}

static bool update_an_input(generator *g, sf_value x) {
  shape of = shape_of_value(g, x);
  for (int i = 0; i < g->graph->parameters.count; i++) {
    sf_value input = g->graph->parameters.items[i].value;
    const sf_node *node = sf_node_of(g->graph, input);
    if (!input.id || input.id == x.id || node->op != SF_OP_INPUT || node->rank != of.rank ||
        g->graph->parameters.items[i].write_back ||
        memcmp(node->sizes, of.sizes, sizeof(sf_sym) * of.rank) != 0)
      continue;
    sf_update(g->graph, input, sf_cast(g->graph, x, node->dtype));
    return true;
  }
  return false;
}

static void add_output(generator *g, sf_value x) {
  shape of = shape_of_value(g, x);
  const sf_sym *strides = percent(g->d, g->declares_strides ? 90 : 20) ? any_strides(g, of) : NULL;
  int position = sf_output(g->graph, x, strides);
  if (strides && of.rank == 2 && percent(g->d, 10))
    sf_output_view(g->graph, false, position, 2, (sf_sym[]){of.sizes[1], of.sizes[0]},
                   (sf_sym[]){strides[1], strides[0]}, number(g, 0));
  if (of.rank && percent(g->d, 4)) sf_output_size(g->graph, of.sizes[0]);
}

/* Every value leads to an output or an update, and some on the way are outputs too. */
static void finish(generator *g) {
  bool updates = percent(g->d, 25);
  for (int i = g->values.count - 1; i >= 0; i--) {
    sf_value x = g->values.items[i];
    bool is_input = sf_node_of(g->graph, x)->op == SF_OP_INPUT;
    if (sf_live_nodes(g->arena, g->graph)[x.id] && g->graph->outcomes.count &&
        !percent(g->d, is_input ? 2 : 15))
      continue;
    if (!updates || !update_an_input(g, x) || percent(g->d, 40)) add_output(g, x);
  }
}

const char *generate_case(sf_arena *arena, uint64_t seed, bool multiplies, int trials,
                          int64_t most_elements) {
  dice d = {seed};
  d.state = roll(&d);
  generator g = {arena, &d, .env = sf_env_create()};
  g.graph = sf_graph_create(g.env);
  g.graph->is_literal = true;
  if (multiplies) {
    take_layers(&g);
  } else {
    start(&g);
    take_steps(&g);
  }
  finish(&g);
  bind_remaining_symbols(&g);
  char *program = NULL;
  sf_error err;
  sf_text text = {.arena = arena};
  sf_text_add(&text, "%s", sf_graph_print(g.graph, &program, &err) ? err.message : program);
  if (percent(&d, 20)) sf_text_add(&text, PADDED_MARK);
  for (int i = 0; i < trials; i++)
    sf_text_add(&text, "%s", draw_trial(arena, g.graph, &d, most_elements, g.long_extent));
  if (percent(&d, 20))
    sf_text_add(&text, "%s", percent(&d, 60) ? WIDE_MARK : GENERAL_MARK);
  else if (percent(&d, g.long_extent.id && !multiplies ? 50 : 10))
    sf_text_add(&text, LONG_MARK);
  if (multiplies) choose_libraries(&g, &text);
  free(program);
  sf_graph_destroy(g.graph);
  sf_env_release(g.env);
  return text.chars;
}
