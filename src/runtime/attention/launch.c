/* Launching attention: its summaries, its jobs, and the merging of split keys. */
#include "runtime/attention/attention.h"

#include "runtime/replay.h"

#include <math.h>

enum { BLOCK_WARPS = 4, LINE_BYTES = 64, GENERAL_COLUMNS = 256 };

/* Each loop's parameters start with the call. */
typedef union {
  struct {
    sf_attention_call call;
    sf_tensor_map maps[3];
  };
  struct {
    sf_training_call training;
    sf_tensor_map backward_maps[5];
  };
} attention_params;

void sf_close_strides(const sf_attention_call *p, sf_tensor *output) {
  bool heads_are_inner = p->query.strides[1] && p->query.strides[1] < p->query.strides[2];
  const int order[] = {3, heads_are_inner ? 1 : 2, heads_are_inner ? 2 : 1, 0};
  int64_t stride = 1;
  for (int i = 0; i < SF_SCORE_RANK; i++) {
    output->strides[order[i]] = stride;
    stride *= sf_max(output->sizes[order[i]], 1);
  }
}

static sf_attention_tensor as_result(const sf_tensor *x) {
  sf_attention_tensor result = {.data = x->data};
  for (int axis = 0; axis < x->rank; axis++) result.strides[axis] = x->strides[axis];
  return result;
}

static void set_output(sf_attention_call *p, const sf_tensor *output) {
  p->output = as_result(output);
  p->stores_vectors =
      (uintptr_t)output->data % 8 == 0 && p->value_width % 4 == 0 && output->strides[3] == 1;
  for (int axis = 0; axis < 3; axis++)
    p->stores_vectors &= output->sizes[axis] == 1 || output->strides[axis] % 4 == 0;
}

/* PyTorch's kernel for the CPU gives 0 for a query that sees no key, and its backward needs that.
 */
static void set_results(const sf_image_step *step, const sf_attention_choice *choice,
                        const sf_tensor *results, attention_params *all) {
  if (choice->is_backward) {
    for (int i = 0; i < step->result_count; i++)
      all->training.gradients[i].result = as_result(&results[i]);
    return;
  }
  set_output(&all->call, results);
  if (step->result_count == 1) return;
  all->call.log_sum_exp = as_result(&results[1]);
  if (step->result_count > 2) all->call.log_total = as_result(&results[2]);
  all->call.blind_log_sum_exp = step->product.product.attention.host_kernel ? 0 : -INFINITY;
}

static sf_status encode_maps(const sf_machine *machine, const sf_tiling *tiling,
                             attention_params *all, sf_error *err) {
  const sf_attention_call *p = &all->call;
  const sf_attention_tensor *tensors[] = {&p->query, &p->key, &p->value};
  const int groups[] = {1, p->key_group, p->value_group};
  for (int i = 0; i < SF_COUNT(tensors); i++) {
    const long long *strides = tensors[i]->strides;
    const sf_attention_pages *pages = i && p->pages[i - 1].rows ? &p->pages[i - 1] : NULL;
    sf_boxed_array array = {
        .data = tensors[i]->data,
        .sizes = {i == 2 ? p->value_width : p->width, i ? p->keys : p->queries,
                  strides[1] ? p->heads / groups[i] : 1},
        .stride_bytes = {sf_max(2 * strides[2], 16), sf_max(2 * strides[1], 16)},
        .element_bytes = 2,
        .box_rows = i ? tiling->columns : p->tile_queries,
        .box_planes = i ? 1 : p->tile_heads,
        .outer_size = strides[0] ? p->batch : 1,
        .outer_stride_bytes = sf_max(2 * strides[0], 16)};
    if (pages) {
      array.sizes[1] = pages->rows;
      array.box_rows = (int)sf_min(pages->rows & -pages->rows, tiling->columns);
      array.outer_size = strides[0] ? pages->count : 1;
    }
    SF_TRY(sf_encode_tensor_map(machine, &array, &all->maps[i], err));
  }
  return SF_OK;
}

const int sf_attention_order[SF_ATTENTION_ENTRIES] = {SF_SUMMARISE, SF_ATTEND, SF_MERGE};

void sf_plan_attention(const sf_attention_choice *choice, sf_launch *out) {
  const sf_attention_call *p = &choice->call;
  const int64_t entries = choice->summaries;
  memset(out, 0, sizeof *out * SF_ATTENTION_ENTRIES);
  const uint8_t *knobs = choice->class.tiling.knobs;
  if (choice->class.tiling.loop == SF_ATTEND_GENERALLY) {
    int64_t warps = sf_attention_rows(p) * sf_ceildiv(sf_max(p->value_width, 1), GENERAL_COLUMNS);
    out[SF_ATTEND] =
        (sf_launch){.blocks = sf_ceildiv(warps, BLOCK_WARPS), .threads = {32 * BLOCK_WARPS, 1, 1}};
  } else if (choice->class.tiling.loop == SF_ATTEND_ON_CPU) {
    out[SF_SUMMARISE] = (sf_launch){.blocks = entries, .threads = {p->blocks}};
    out[SF_ATTEND] = (sf_launch){
        .blocks = p->blocks, .threads = {p->blocks}, .shared_bytes = choice->shared_bytes};
  } else if (choice->class.tiling.loop == SF_ATTEND_IN_CLUSTERS) {
    out[SF_ATTEND] = (sf_launch){.blocks = p->blocks,
                                 .threads = {32 * p->warps, 1, 1},
                                 .cluster = p->splits,
                                 .follows = true,
                                 .shared_bytes = choice->shared_bytes};
  } else if (choice->is_backward) {
    sf_plan_backward(choice, out);
  } else {
    int64_t blocks =
        sf_max(sf_ceildiv(entries, 2 * (int64_t)p->summary_warps), choice->has_tickets);
    out[SF_SUMMARISE] = (sf_launch){.blocks = choice->has_ranking ? SF_RANKING_BLOCKS : blocks,
                                    .threads = {32 * p->summary_warps, 1, 1},
                                    .shared_bytes = choice->has_ranking ? SF_RANKING_BYTES : 0,
                                    .cluster = choice->has_ranking ? SF_RANKING_BLOCKS : 0,
                                    .follows = true};
    out[SF_ATTEND] = (sf_launch){.blocks = p->blocks,
                                 .threads = {128 * (knobs[SF_KNOB_CONSUMERS] + 1), 1, 1},
                                 .may_start_early = out[SF_SUMMARISE].blocks,
                                 .follows = true,
                                 .shared_bytes = choice->shared_bytes};
    out[SF_MERGE] = (sf_launch){.blocks = choice->partials ? sf_attention_rows(p) : 0,
                                .threads = {32 * knobs[SF_KNOB_VALUE_BOXES], 1, 1},
                                .may_start_early = true,
                                .follows = true};
  }
}

static sf_status launch_all(const sf_running *run, const sf_variant *variant,
                            const sf_attention_choice *choice, attention_params *all,
                            sf_error *err) {
  const int *order = sf_attention_order;
  const sf_tiling *tiling = &choice->class.tiling;
  bool has_maps = tiling->loop == SF_ATTEND_BY_WGMMA;
  sf_launch launches[SF_ATTENTION_ENTRIES];
  if (has_maps) SF_TRY(encode_maps(run->program->machine, tiling, all, err));
  if (tiling->loop == SF_ATTEND_BACK_BY_WGMMA)
    SF_TRY(sf_encode_backward_maps(run->program->machine, choice, &all->training,
                                   all->backward_maps, err));
  sf_plan_attention(choice, launches);
  for (int i = 0; i < SF_ATTENTION_ENTRIES; i++) {
    sf_launch *launch = &launches[order[i]];
    launch->stream = run->host->stream;
    launch->params = all;
    launch->params_bytes = has_maps ? offsetof(attention_params, maps) + sizeof all->maps
                           : sf_attention_entries(tiling) == 1 ? sizeof all->call
                                                               : sizeof all->training;
    if (tiling->loop == SF_ATTEND_BACK_BY_WGMMA && order[i] == SF_MERGE)
      launch->params_bytes = sizeof *all;
    if (launch->blocks)
      SF_TRY(sf_submit(run->piece, variant->entries[order[i]].function, launch, err));
  }
  return SF_OK;
}

/* It holds the tickets, the summaries, and the partials or the ranking. In a backward pass, the
 * turns follow. */
static sf_status take_scratch(const sf_running *run, const sf_attention_choice *choice,
                              attention_params *all, sf_memory_block *out_scratch, sf_error *err) {
  sf_attention_call *p = &all->call;
  int64_t turns = choice->is_backward && p->splits > 1 ? p->batch * p->heads : 0;
  int64_t partials = choice->has_ranking
                         ? (int64_t)(SF_MOST_RANKED * sizeof(sf_ranked_rows) / sizeof(float))
                         : choice->partials;
  if (!choice->has_tickets && !choice->summaries && !partials) return SF_OK;
  int64_t start =
      LINE_BYTES * (1 + sf_ceildiv(choice->summaries * (int64_t)sizeof(sf_bounds), LINE_BYTES));
  SF_TRY(
      sf_take_scratch(run, start + (partials + turns) * (int64_t)sizeof(float), out_scratch, err));
  p->tickets = choice->has_tickets ? (int *)out_scratch->data : NULL;
  p->summaries = choice->summaries ? (sf_bounds *)(out_scratch->data + LINE_BYTES) : NULL;
  p->partials = (float *)(out_scratch->data + start);
  if (choice->has_ranking) p->ranking = (sf_ranked_rows *)p->partials;
  if (turns) all->training.turns = memset(p->partials + partials, 0, (size_t)turns * sizeof(int));
  return SF_OK;
}

sf_status sf_run_attention(const sf_running *run, int number, const sf_attention_choice *choice,
                           const sf_tensor *results, sf_error *err) {
  if (choice->is_too_large)
    return sf_fail(
        err, SF_ERR_LIMIT,
        "attention has an axis of over %d elements, or over %d rows. Compute it in parts.",
        SF_SMALL_INTEGER / 2, INT32_MAX / 2);
  if (!sf_has_work(choice)) return SF_OK;
  const sf_image_step *step = &run->image->steps.items[number];
  const sf_family *family = sf_family_of(run->image, step);
  sf_variant *variant = sf_find_variant(family, &choice->class);
  if (!variant || !variant->module)
    SF_TRY(sf_obtain_variant(run, number, family, &choice->class, &variant, err));
  attention_params all = {.training = choice->training};
  sf_memory_block scratch = {0};
  set_results(step, choice, results, &all);
  SF_TRY(take_scratch(run, choice, &all, &scratch, err));
  int taken = 0; /* a CPU's launches are never held back */
  if (choice->class.tiling.loop == SF_ATTEND_ON_CPU) all.call.tickets = &taken;
  bool blocks = run->program->machine->device.kind == SF_DEVICE_CPU && !sf_is_open(run->piece);
  if (blocks) sf_set_blocking(run, true);
  sf_status status = launch_all(run, variant, choice, &all, err);
  if (blocks) sf_set_blocking(run, false);
  if (scratch.is_held) run->host->release(run->host->context, scratch.owner);
  return status;
}
