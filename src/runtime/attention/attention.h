/* attention.h: the host's half of generated attention. Its texts are in codegen/attention. */
#ifndef SF_ATTENTION_H
#define SF_ATTENTION_H

#include "runtime/attention/prelude/attention_params.h"
#include "runtime/attention/prelude/attention_training.h"
#include "runtime/program.h"

/* A class's `tiling.loop`. Its `rows` and `columns` are a tile's rows and keys. */
enum {
  SF_ATTEND_GENERALLY,
  SF_ATTEND_BY_WGMMA,
  SF_ATTEND_ON_CPU,
  SF_ATTEND_BACK_BY_MMA,
  SF_ATTEND_BACK_BY_WGMMA,
  SF_ATTEND_IN_CLUSTERS
};
/* In a GPU's backward pass, SF_ATTEND makes the plans and SF_MERGE the gradients. */
enum { SF_ATTEND, SF_SUMMARISE, SF_MERGE, SF_ATTENTION_ENTRIES };
extern const int sf_attention_order[SF_ATTENTION_ENTRIES]; /* in which they run */

#define SF_ATTENTION_KNOBS(X)                                                                      \
  X(CONSUMERS)                                                                                     \
  X(RESIDENT)                                                                                      \
  X(STAGES)                                                                                        \
  X(QUERY_STAGES) X(CONTIGUOUS_KEYS) X(STEPS) X(VALUE_BOXES) X(FOLDS_FACTOR) X(HAS_HALF_BOX)
#define SF_KNOB_ENUM(name) SF_KNOB_##name,
enum { SF_ATTENTION_KNOBS(SF_KNOB_ENUM) };

/* Indices are below this, and so are the host's integers unless the class is wide. */
enum { SF_SMALL_INTEGER = 1 << 28 };

static inline int sf_attention_entries(const sf_tiling *tiling) {
  if (tiling->loop == SF_ATTEND_GENERALLY || tiling->loop == SF_ATTEND_IN_CLUSTERS) return 1;
  return tiling->loop == SF_ATTEND_ON_CPU ? 2 : 3;
}

/* Of a row whose keys are split: its sums, its top and its total. */
static inline int sf_part_floats(const sf_tiling *tiling) {
  return 64 * tiling->knobs[SF_KNOB_VALUE_BOXES] + 2;
}

typedef struct {
  union { /* less the results and the scratch */
    sf_attention_call call;
    sf_training_call training;
  };
  sf_class class;
  size_t shared_bytes;
  int64_t summaries;             /* the entries of all their tables */
  int64_t partials;              /* floats */
  bool has_tickets, has_ranking; /* in a GPU's memory */
  int for_query;                 /* in a GPU's backward pass: the number of that gradient, or -1 */
  bool is_too_large, is_backward;
  bool has_results; /* that are not empty */
} sf_attention_choice;

static inline int64_t sf_attention_rows(const sf_attention_call *p) {
  return (int64_t)p->batch * p->heads * p->queries;
}

static inline bool sf_has_work(const sf_attention_choice *choice) {
  return !choice->is_too_large && choice->has_results;
}

/* choose.c */

/* False if the call is left to the library. */
bool sf_choose_attention(const sf_running *run, const sf_image_step *step,
                         sf_attention_choice *out_choice);
/* The class that takes any call. */
void sf_general_attention_class(const sf_machine *machine, const sf_score *score, sf_dtype dtype,
                                sf_class *out_class);

sf_attention_tensor sf_attention_operand(const sf_running *run, const sf_tensor_slots *x);
/* The heads that share each one of an operand. */
int sf_sharing_heads(const sf_running *run, const sf_tensor_slots *x, int heads);

bool sf_suits_copy_engine(const sf_attention_tensor *x, int rows);
bool sf_has_contiguous_keys(const sf_score *score, const sf_attention_call *p);

/* forward.c: for the loop on wgmma */

enum { SF_CONSUMER_ROWS = 64, SF_FEW_KEYS = 256 };

/* `tile_heads` heads can share a tile. */
void sf_choose_forward_tiling(const sf_machine *machine, const sf_score *score,
                              const sf_attention_call *p, int tile_heads, sf_tiling *tiling);
/* The rest of the choice, once the call is cut into tiles. */
void sf_share_out_forward(const sf_machine *machine, const sf_score *score,
                          sf_attention_choice *choice);

/* decoding.c: for the loop in clusters, in calls that suit the one on wgmma too */

bool sf_suits_decoding(const sf_machine *machine, const sf_attention_call *p, int tile_heads);
/* Changes the other loop's tiling. */
void sf_choose_decoding_tiling(const sf_attention_call *p, sf_tiling *tiling);
/* The rest of the choice, once the call is cut into tiles. */
void sf_share_out_decoding(const sf_machine *machine, sf_attention_choice *choice);

/* conditions.c */

/* A mask as conditions that must all hold. Those on data use a summary. */
typedef struct {
  int count;
  struct {
    int term;
    bool is_negated, is_on_data;
  } items[8];
  /* It has summaries, each along the queries or the keys alone, and its conditions on data know
   * nothing else of a query. */
  bool is_separable;
} sf_conditions;

sf_conditions sf_conditions_of(const sf_score *score);

/* backward.c */

/* Moves a GPU's backward pass from the general class to a tuned one, if it can. */
void sf_choose_backward_class(const sf_running *run, const sf_image_step *step,
                              const sf_score *score, float factor, sf_attention_choice *choice);
/* The rest of the choice, once the call is cut into tiles. */
void sf_choose_backward(const sf_running *run, const sf_image_step *step, const sf_score *score,
                        sf_attention_choice *choice);
void sf_plan_backward(const sf_attention_choice *choice, sf_launch *out);
sf_status sf_encode_backward_maps(const sf_machine *machine, const sf_attention_choice *choice,
                                  const sf_training_call *all, sf_tensor_map *out_maps,
                                  sf_error *err);

/* launch.c */

/* By entry point. One with no blocks is left out. */
void sf_plan_attention(const sf_attention_choice *choice, sf_launch *out);
/* Gives an output the order of the query's axes, as PyTorch's kernels do. */
void sf_close_strides(const sf_attention_call *p, sf_tensor *output);
sf_status sf_run_attention(const sf_running *run, int number, const sf_attention_choice *choice,
                           const sf_tensor *results, sf_error *err);

#endif
