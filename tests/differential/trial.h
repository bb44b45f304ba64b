/* trial.h: one call of a program. A case is .sf text with a comment for each of its trials:
 *
 *     # run seed=7 a=5 b=33 x0=permuted,special
 *
 * It gives each symbol a value, and may give an input a layout and a kind of data. */
#ifndef SF_DIFFERENTIAL_TRIAL_H
#define SF_DIFFERENTIAL_TRIAL_H

#include "graph/graph.h"
#include "random.h"

#define TRIAL_MARK "# run "
/* The most elements that all of a trial's values may have together. */
enum { MOST_ELEMENTS = 6000000 };

typedef struct {
  sf_arena *arena;
  const sf_graph *graph;
  const char *line; /* ends at a line break */
  sf_sym_code *code;
  int64_t slots[4096];
  bool *is_bound; /* for each symbol */
  int evaluated;  /* how many slots are up to date */
} trial;

trial *start_trial(sf_arena *arena, const sf_graph *graph, const char *line);
/* What follows "name=" in the line, or NULL. */
const char *trial_setting(const trial *t, const char *name);

void bind_symbol(trial *t, sf_sym symbol, int64_t value);
bool is_known(const trial *t, sf_sym size);
int64_t size_value(trial *t, sf_sym size);
void size_values(trial *t, int count, const sf_sym *sizes, int64_t *out_values);
/* Whether the bounds and checks hold, as far as their symbols are bound. */
bool trial_is_valid(trial *t);

/* Row-major, and with no memory. */
sf_tensor shape_of(trial *t, const sf_node *node);
int64_t count_elements(const sf_tensor *tensor);
/* In elements from the first, for a row-major position. */
int64_t offset_of(const sf_tensor *tensor, int64_t position);

int count_products(const sf_graph *graph);

/* A line for a valid trial of the graph, or "" if none was found. If `favoured` is a symbol, it
 * gets the largest size more often than the others. */
const char *draw_trial(sf_arena *arena, const sf_graph *graph, dice *d, int64_t most_elements,
                       sf_sym favoured);

/* The arguments, on the CPU. Each tensor's `owner` is its block, which others may share. */
typedef struct {
  char *bytes;
  int64_t size;
  sf_dtype dtype;
  bool is_updated;
} block;

/* NULL if they would be too large. */
sf_datum *make_arguments(trial *t);
/* Such as "permuted,special". */
const char *draw_input_setting(sf_arena *arena, dice *d, bool is_plain, bool is_whole);

#endif
