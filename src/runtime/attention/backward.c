/* The class and jobs of a backward pass of attention, and the scratch that they need. */
#include "runtime/attention/attention.h"

enum {
  CPU_JOBS = 4,             /* for each thread, to even out their lengths */
  MOST_SPARE_SUMS = 1 << 27 /* for the keys and values, of threads that share a head */
};
enum { BOX_COLUMNS = 64, WGMMA_KEYS = 128, WGMMA_THREADS = 384, PLANNING_WARPS = 4 };

_Static_assert(SF_COUNT(((sf_training_call *)0)->gradients) == SF_MAX_GRADIENTS,
               "a call has room for any backward pass");

/* A job is a head, unless there are too few to share out. A block's share of the partials is laid
 * out by attention_cpu_backward.h. */
static void share_out_on_cpu(const sf_score *score, sf_attention_choice *choice) {
  sf_training_call *all = &choice->training;
  sf_attention_call *p = &all->call;
  int heads = p->batch * p->heads, rows = choice->class.tiling.rows;
  int64_t lines = 3 * (int64_t)p->keys + 2 * (int64_t)p->key_tiles;
  for (int i = 0; i < score->gradient_count; i++) {
    int width = all->gradients[i].width;
    lines += score->gradients[i].form == SF_OVER_QUERIES
                 ? sf_ceildiv(width, rows) * (rows + p->keys)
                 : width;
  }
  all->block_floats = lines * rows;
  p->blocks = (int)sf_min(p->blocks, heads + MOST_SPARE_SUMS / sf_max(all->block_floats, 1));
  if (heads % p->blocks)
    p->splits = (int)sf_min(sf_ceildiv((int64_t)CPU_JOBS * p->blocks, heads), p->query_tiles);
  p->jobs = heads * p->splits;
  p->blocks = (int)sf_min(p->blocks, p->jobs);
  choice->partials = p->blocks * all->block_floats;
}

static const sf_tensor_slots *matrices_of(const sf_image_step *step, const sf_score *score) {
  return step->operands + step->operand_count - score->gradient_count;
}

void sf_choose_backward_class(const sf_running *run, const sf_image_step *step,
                              const sf_score *score, float factor, sf_attention_choice *choice) {
  const sf_attention_call *p = &choice->call;
  sf_attention_tensor gradient = sf_attention_operand(run, matrices_of(step, score) - 1);
  sf_tiling *tiling = &choice->class.tiling;
  int widest = (int)sf_max(p->width, p->value_width);
  if (widest > SF_WIDEST_BACKWARD || !p->queries || !p->value_width ||
      !sf_suits_copy_engine(&gradient, p->queries) ||
      (int64_t)p->batch * p->heads * sf_ceildiv(p->keys, WGMMA_KEYS) > INT32_MAX / 2)
    return;
  for (int i = 0; i < score->gradient_count; i++)
    for (int axis = 0; axis < 3 && score->gradients[i].role != SF_FOR_OTHER; axis++)
      if (run->slots[step->results[i].strides[axis]] % 8) return;
  tiling->loop = SF_ATTEND_BACK_BY_WGMMA;
  tiling->rows = widest > BOX_COLUMNS ? 64 : 128;
  tiling->columns = WGMMA_KEYS;
  tiling->knobs[SF_KNOB_STEPS] = (uint8_t)(2 * sf_ceildiv(widest, 32));
  tiling->knobs[SF_KNOB_CONTIGUOUS_KEYS] = sf_has_contiguous_keys(score, p);
  tiling->knobs[SF_KNOB_FOLDS_FACTOR] = score->terms[score->unscaled].kind == SF_SCORE_PRODUCT &&
                                        !score->given.log_total && factor > 0x1p-60f &&
                                        factor < 0x1p60f;
}

/* A plan is laid out by attention_backward_plan.cuh. */
static void share_out_on_gpu(const sf_machine *machine, const sf_score *score,
                             sf_attention_choice *choice) {
  sf_training_call *all = &choice->training;
  sf_attention_call *p = &all->call;
  const sf_tiling *tiling = &choice->class.tiling;
  choice->for_query = -1;
  for (int i = 0; i < score->gradient_count; i++) {
    all->head_jobs += sf_ceildiv(all->gradients[i].width, SF_BACKWARD_SLAB) *
                      (score->gradients[i].form == SF_OVER_QUERIES ? p->key_tiles : p->query_tiles);
    if (score->gradients[i].role == SF_FOR_QUERY) choice->for_query = i;
  }
  all->plan_floats =
      3 * tiling->rows + 4 * (int)sf_ceildiv(2 + 3 * sf_ceildiv(p->key_tiles, 32), 4);
  choice->partials = (int64_t)p->jobs * all->plan_floats;
  choice->shared_bytes = (size_t)3 * tiling->rows * (2 * SF_BACKWARD_SLAB + 16);
  if (tiling->loop != SF_ATTEND_BACK_BY_WGMMA) return;
  p->jobs = p->batch * p->heads * p->key_tiles;
  p->blocks = (int)sf_min(p->jobs, machine->processors);
  choice->has_tickets = true;
  choice->shared_bytes = (size_t)machine->shared_per_block;
}

void sf_choose_backward(const sf_running *run, const sf_image_step *step, const sf_score *score,
                        sf_attention_choice *choice) {
  sf_training_call *all = &choice->training;
  const sf_tensor_slots *matrices = matrices_of(step, score);
  all->output_gradient = sf_attention_operand(run, matrices - 1);
  for (int i = 0; i < score->gradient_count; i++)
    all->gradients[i] =
        (sf_attention_gradient){.matrix = sf_attention_operand(run, &matrices[i]),
                                .width = (int)run->slots[matrices[i].sizes[3]],
                                .group = sf_sharing_heads(run, &matrices[i], all->call.heads)};
  if (run->program->machine->is_cuda)
    share_out_on_gpu(run->program->machine, score, choice);
  else
    share_out_on_cpu(score, choice);
}

void sf_plan_backward(const sf_attention_choice *choice, sf_launch *out) {
  const sf_attention_call *p = &choice->call;
  const sf_tiling *tiling = &choice->class.tiling;
  int64_t heads = (int64_t)p->batch * p->heads;
  bool is_tuned = tiling->loop == SF_ATTEND_BACK_BY_WGMMA;
  out[SF_SUMMARISE] = (sf_launch){.blocks = sf_ceildiv(choice->summaries, PLANNING_WARPS),
                                  .threads = {32 * PLANNING_WARPS, 1, 1}};
  out[SF_ATTEND] = (sf_launch){.blocks = sf_ceildiv(heads * p->query_tiles, PLANNING_WARPS),
                               .threads = {32 * PLANNING_WARPS, 1, 1},
                               .may_start_early = out[SF_SUMMARISE].blocks,
                               .follows = true};
  out[SF_MERGE] = (sf_launch){.blocks = is_tuned ? p->blocks : heads * choice->training.head_jobs,
                              .threads = {is_tuned ? WGMMA_THREADS : 2 * tiling->rows, 1, 1},
                              .may_start_early = is_tuned,
                              .follows = is_tuned,
                              .shared_bytes = choice->shared_bytes};
}

/* An axis along which the strides are 0 has one element. */
static sf_boxed_array boxed(const sf_attention_call *p, const sf_attention_tensor *x, int heads,
                            int rows, int width, int box_rows, int bytes) {
  const long long *strides = x->strides;
  return (sf_boxed_array){
      .data = x->data,
      .sizes = {width, rows, strides[1] ? heads : 1},
      .stride_bytes = {sf_max(bytes * strides[2], 16), sf_max(bytes * strides[1], 16)},
      .element_bytes = bytes,
      .box_rows = box_rows,
      .box_planes = 1,
      .outer_size = strides[0] ? p->batch : 1,
      .outer_stride_bytes = sf_max(bytes * strides[0], 16),
      .is_written = bytes == sizeof(float)};
}

sf_status sf_encode_backward_maps(const sf_machine *machine, const sf_attention_choice *choice,
                                  const sf_training_call *all, sf_tensor_map *out_maps,
                                  sf_error *err) {
  const sf_attention_call *p = &all->call;
  const sf_attention_tensor *of_query = &all->gradients[sf_max(choice->for_query, 0)].result;
  int rows = choice->class.tiling.rows;
  const sf_boxed_array arrays[] = {
      boxed(p, &p->query, p->heads, p->queries, p->width, rows, 2),
      boxed(p, &all->output_gradient, p->heads, p->queries, p->value_width, rows, 2),
      boxed(p, &p->key, p->heads / p->key_group, p->keys, p->width, WGMMA_KEYS, 2),
      boxed(p, &p->value, p->heads / p->value_group, p->keys, p->value_width, WGMMA_KEYS, 2),
      boxed(p, of_query, p->heads, p->queries, p->width, 64, sizeof(float))};
  for (int i = 0; i < SF_COUNT(arrays) - (choice->for_query < 0 || !of_query->data); i++)
    SF_TRY(sf_encode_tensor_map(machine, &arrays[i], &out_maps[i], err));
  return SF_OK;
}
