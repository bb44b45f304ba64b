/* survey.h: building a program's variants ahead of its calls.
 *
 * Classes turn on sizes, strides and addresses in ways that only the schedulers know. So a survey
 * tries values for the symbols in a dry run, and builds the classes that its steps fall in. */
#ifndef SF_SURVEY_H
#define SF_SURVEY_H

#include "compile/compilation.h"
#include "compile/variant.h"

/* For a variant that must be built: more than any trials can give. */
#define SF_REQUIRED_HITS (INT64_C(1) << 40)

/* The values to try for a symbol, unless it equals an earlier one or is a stride. */
typedef struct {
  int leader; /* the first symbol that it equals, which may be itself */
  bool is_stride;
  int count;
  int64_t typical, *values;
} sf_symbol_samples;

typedef struct {
  sf_wanted_variant variant;
  int64_t hits; /* how many of the trials needed it, with some counting for more */
} sf_candidate;

/* Its owner gives the run its program and image, and any weights. The rest starts as zeros. */
typedef struct {
  sf_arena arena;
  sf_running run;
  const sf_graph *graph;
  int weight_count;
  const sf_bound_weight *weights;
  sf_env *env; /* a copy, since proofs change it and the program may be running */
  sf_symbol_samples *symbols;
  int symbol_count;
  sf_sym_code *tests; /* the checks and guards, over the same symbols */
  int *test_slots;
  int64_t *test_values;
  sf_map seen;
  SF_LIST(sf_candidate) candidates;
} sf_survey;

/* Starts the survey, lets `find` add its candidates, builds the commonest of each kernel, and frees
 * what it took. `find` runs under a rescuer. */
typedef void sf_candidate_finder(sf_survey *work, const void *context);
sf_status sf_carry_out_survey(sf_survey *work, sf_candidate_finder *find, const void *context,
                              sf_error *err);

/* Works out the run's other slots from its symbols, and tells whether a call could have those. */
bool sf_could_be_called(sf_survey *work);
/* Adds the class of each step, at those sizes. */
void sf_add_classes(sf_survey *work, int64_t hits);
void sf_add_candidate(sf_survey *work, sf_family *family, const sf_class *class, int64_t hits);

/* samples.c: fills in `symbols`. */
void sf_sample_symbols(sf_survey *work);

#endif
