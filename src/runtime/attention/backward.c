/* The jobs of a backward pass of attention, and the scratch that they need. */
#include "runtime/attention/attention.h"

enum {
  CPU_JOBS = 4,             /* for each thread, to even out their lengths */
  MOST_SPARE_SUMS = 1 << 27 /* for the keys and values, of threads that share a head */
};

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

static void share_out_on_gpu(const sf_score *score, sf_attention_choice *choice) {
  sf_training_call *all = &choice->training;
  const sf_attention_call *p = &all->call;
  for (int i = 0; i < score->gradient_count; i++)
    all->head_jobs += sf_ceildiv(all->gradients[i].width, SF_BACKWARD_SLAB) *
                      (score->gradients[i].form == SF_OVER_QUERIES ? p->key_tiles : p->query_tiles);
  choice->partials = sf_attention_rows(p) * (int64_t)(sizeof(sf_row_figures) / sizeof(float));
  choice->shared_bytes = (size_t)3 * choice->class.tiling.rows * (2 * SF_BACKWARD_SLAB + 16);
}

void sf_choose_backward(const sf_running *run, const sf_image_step *step, const sf_score *score,
                        sf_attention_choice *choice) {
  sf_training_call *all = &choice->training;
  const sf_tensor_slots *matrices = step->operands + step->operand_count - score->gradient_count;
  all->output_gradient = sf_attention_operand(run, matrices - 1);
  for (int i = 0; i < score->gradient_count; i++)
    all->gradients[i] =
        (sf_attention_gradient){.matrix = sf_attention_operand(run, &matrices[i]),
                                .width = (int)run->slots[matrices[i].sizes[3]],
                                .group = sf_sharing_heads(run, &matrices[i], all->call.heads)};
  (run->program->machine->is_cuda ? share_out_on_gpu : share_out_on_cpu)(score, choice);
}
