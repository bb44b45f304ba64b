/* From one call of attention to its class, its tiles and its jobs. */
#include "runtime/attention/attention.h"

enum { QUERY, KEY, VALUE, FIRST_OPERAND };
enum {
  WIDEST = 256,
  SWIZZLE_ROWS = 8,
  CPU_KEYS = 96,
  BACKWARD_TILE = 64,
  WORK_FOR_THREADS = 1 << 18
};

_Static_assert(SF_COUNT(((sf_attention_call *)0)->operands) == SF_MAX_SCORE_OPERANDS &&
                   SF_COUNT(((sf_attention_call *)0)->numbers) == SF_MAX_NUMBERS &&
                   SF_COUNT(((sf_attention_call *)0)->summary_starts) == SF_MAX_SUMMARIES + 1,
               "a call has room for any score function");

static char *first_element(const sf_running *run, const sf_tensor_slots *x) {
  uint64_t offset = (uint64_t)run->slots[x->offset] * (uint64_t)sf_dtype_bytes(x->dtype);
  /* NOLINTNEXTLINE(performance-no-int-to-ptr): in a dry run, there is only the offset */
  return (char *)((uintptr_t)run->blocks[x->buffer].data + offset);
}

sf_attention_tensor sf_attention_operand(const sf_running *run, const sf_tensor_slots *x) {
  sf_attention_tensor tensor = {.data = first_element(run, x)};
  for (int axis = 0; axis < SF_SCORE_RANK; axis++)
    tensor.strides[axis] = run->slots[x->sizes[axis]] > 1 ? run->slots[x->strides[axis]] : 0;
  return tensor;
}

int sf_sharing_heads(const sf_running *run, const sf_tensor_slots *x, int heads) {
  int64_t own = run->slots[x->sizes[SF_HEAD_AXIS]];
  return (int)sf_max(own > 1 && run->slots[x->strides[SF_HEAD_AXIS]] ? heads / own : heads, 1);
}

/* This and the next are false if the sizes are too large. */
static bool describe_pages(const sf_running *run, const sf_image_step *step, sf_attention_call *p) {
  for (int i = 0; i < SF_COUNT(p->pages); i++) {
    const sf_tensor_slots *table = &step->operands[step->operand_count - 2 + i];
    const int *cache = step->operands[KEY + i].sizes;
    int64_t count = run->slots[cache[0]], rows = run->slots[cache[2]],
            keys = rows * run->slots[table->sizes[1]];
    if (count > INT32_MAX || sf_max(rows, keys) > SF_SMALL_INTEGER / 2) return false;
    p->pages[i] =
        (sf_attention_pages){(const int *)first_element(run, table),
                             {run->slots[table->strides[0]], run->slots[table->strides[1]]},
                             (int)count,
                             (int)rows};
    p->keys = (int)keys;
  }
  return true;
}

static bool describe_call(const sf_running *run, const sf_image_step *step, const sf_score *score,
                          sf_attention_call *p) {
  const sf_tensor_slots *x = step->operands;
  const int *query = x[QUERY].sizes, *value = x[VALUE].sizes;
  const int slots[] = {query[0], query[1], query[2], value[2], query[3], value[3]};
  int *const sizes[] = {&p->batch, &p->heads, &p->queries, &p->keys, &p->width, &p->value_width};
  for (int i = 0; i < SF_COUNT(slots); i++) {
    if (run->slots[slots[i]] > SF_SMALL_INTEGER / 2) return false;
    *sizes[i] = (int)run->slots[slots[i]];
  }
  p->query = sf_attention_operand(run, &x[QUERY]);
  p->key = sf_attention_operand(run, &x[KEY]);
  p->value = sf_attention_operand(run, &x[VALUE]);
  if (score->is_paged && !describe_pages(run, step, p)) return false;
  int trailing = score->gradient_count ? 1 + score->gradient_count : 2 * score->is_paged;
  for (int i = FIRST_OPERAND; i < step->operand_count - trailing; i++)
    p->operands[i - FIRST_OPERAND] = sf_attention_operand(run, &x[i]);
  p->key_group = sf_sharing_heads(run, &x[KEY], p->heads);
  p->value_group = sf_sharing_heads(run, &x[VALUE], p->heads);
  return (double)p->batch * p->heads * (double)sf_max(p->queries, 1) < INT32_MAX / 2;
}

/* Returns the factor. */
static float work_out_numbers(const sf_running *run, const sf_image_step *step,
                              const sf_score *score, sf_attention_choice *choice) {
  sf_scalar values[SF_MAX_SCORE_TERMS];
  values[0] = (sf_scalar){0};
  for (int id = 1; id < score->count; id++) {
    const sf_score_term *term = &score->terms[id];
    const uint8_t *from = term->operands;
    values[id] = term->constant;
    if (term->kind == SF_SCORE_SIZE) values[id].integer = run->slots[step->sizes[term->ref]];
    if (term->kind == SF_SCORE_SCALAR)
      values[id] = sf_scalar_argument(&run->arguments[term->ref], term->dtype);
    if (term->kind == SF_SCORE_APPLY && term->is_on_host)
      values[id] = sf_scalar_apply(
          term->op, score->terms[from[sf_op_describe(term->op)->operands - 1]].dtype, term->dtype,
          (sf_scalar[]){values[from[0]], values[from[1]], values[from[2]]});
  }
  for (int i = 0; i < score->number_count; i++) {
    sf_dtype dtype = score->terms[score->numbers[i]].dtype;
    sf_scalar value = values[score->numbers[i]];
    choice->call.numbers[i].integer = value.integer;
    if (sf_is_float(dtype) && dtype != SF_FLOAT64) choice->call.numbers[i].real = (float)value.real;
    choice->class.is_wide |= dtype == SF_INT64 && (value.integer > SF_SMALL_INTEGER ||
                                                   value.integer < -SF_SMALL_INTEGER);
  }
  return (float)values[score->factor].real;
}

/* The most heads that share their keys, their values and their mask, and divide those evenly. */
static int tile_heads(const sf_attention_call *p, const sf_score *score, int most) {
  int heads = (score->terms[score->live].axes | score->terms[score->clear].axes) & SF_ALONG_HEADS ||
                      !p->query.strides[1] || score->gradient_count
                  ? 1
                  : (int)sf_min(p->key_group, sf_max(most, 1));
  while (heads > 1 && (p->key_group % heads || p->value_group % heads)) heads--;
  return heads;
}

static void cut_into_tiles(sf_attention_call *p, const sf_score *score, const sf_tiling *tiling) {
  p->tile_heads = tile_heads(p, score, tiling->rows / (p->queries > 8 ? 8 : 1));
  p->tile_queries = (int)sf_max(sf_min(tiling->rows / p->tile_heads, p->queries), 1);
  p->query_tiles = (int)sf_ceildiv(p->queries, p->tile_queries);
  p->key_tiles = (int)sf_ceildiv(p->keys, tiling->columns);
  p->splits = p->band = 1;
  p->head_tiles = p->heads / p->tile_heads;
  p->query_jobs = (int)sf_ceildiv(
      p->query_tiles, tiling->loop == SF_ATTEND_BY_WGMMA ? tiling->knobs[SF_KNOB_CONSUMERS] : 1);
  p->jobs = p->batch * p->head_tiles * p->query_jobs;
  const int extents[] = {p->batch, p->heads, p->query_tiles, p->key_tiles};
  for (int i = 0; i < score->summary_count; i++) {
    int64_t entries = 1;
    SF_EACH_BIT (axis, score->terms[score->summaries[i]].axes) entries *= extents[axis];
    p->summary_starts[i + 1] = p->summary_starts[i] + entries;
  }
}

bool sf_suits_copy_engine(const sf_attention_tensor *x, int rows) {
  bool suits = (uintptr_t)x->data % 16 == 0 && x->strides[3] == 1 && (x->strides[2] || rows == 1);
  for (int axis = 0; axis < 3; axis++)
    suits &=
        x->strides[axis] >= 0 && x->strides[axis] % 8 == 0 && x->strides[axis] < INT64_C(1) << 38;
  return suits;
}

static bool suits_wgmma(const sf_attention_call *p) {
  return p->pages[0].rows % SWIZZLE_ROWS == 0 && p->pages[1].rows % SWIZZLE_ROWS == 0 && p->keys &&
         p->width && p->width <= WIDEST && p->value_width <= WIDEST &&
         sf_suits_copy_engine(&p->query, p->queries) && sf_suits_copy_engine(&p->key, p->keys) &&
         sf_suits_copy_engine(&p->value, p->keys);
}

bool sf_has_contiguous_keys(const sf_score *score, const sf_attention_call *p) {
  bool are_contiguous = true;
  for (const sf_score_term *term = score->terms; term < score->terms + score->count; term++)
    if (term->kind == SF_SCORE_OPERAND && term->axes & SF_ALONG_KEYS)
      are_contiguous &= p->operands[term->ref].strides[3] == 1 || p->keys == 1;
  return are_contiguous;
}

static sf_attention_divisor divisor_of(int64_t number) {
  int shift = 31;
  while (INT64_C(1) << (shift - 31) < number) shift++;
  return (sf_attention_divisor){(unsigned)sf_ceildiv(INT64_C(1) << shift, sf_max(number, 1)),
                                (unsigned)shift};
}

static void prepare_divisors(sf_attention_call *p) {
  p->by.splits = divisor_of(p->splits);
  p->by.head_tiles = divisor_of(p->head_tiles);
  p->by.tile_queries = divisor_of(p->tile_queries);
  p->by.band_jobs = divisor_of((int64_t)p->band * p->query_jobs);
  p->by.bands[0] = divisor_of(p->band);
  p->by.bands[1] = divisor_of(p->batch * p->head_tiles % p->band);
  p->by.groups[0] = divisor_of(p->key_group);
  p->by.groups[1] = divisor_of(p->value_group);
}

static void choose_cpu_tiles(const sf_machine *machine, int64_t rows, sf_class *class) {
  class->lanes = (uint8_t)(machine->vector_bytes / 4);
  int vectors = rows <= class->lanes ? 1 : class->lanes == 16 && rows > 32 ? 4 : 2;
  class->tiling.loop = SF_ATTEND_ON_CPU;
  class->tiling.rows = (uint16_t)(vectors * class->lanes);
  class->tiling.columns = CPU_KEYS;
}

void sf_general_attention_class(const sf_machine *machine, const sf_score *score, sf_dtype dtype,
                                sf_class *out_class) {
  memset(out_class, 0, offsetof(sf_class, forms));
  out_class->is_wide = true;
  out_class->tiling = (sf_tiling){.rows = 1, .columns = 1, .operand_dtype = (uint8_t)dtype};
  if (!machine->is_cuda) choose_cpu_tiles(machine, INT32_MAX, out_class);
  if (!machine->is_cuda || !score->gradient_count) return;
  out_class->tiling.loop = SF_ATTEND_BACK_BY_MMA;
  out_class->tiling.rows = out_class->tiling.columns = BACKWARD_TILE;
}

static bool can_stand_in(const sf_class *built, const sf_class *wanted) {
  const uint8_t *own = built->tiling.knobs, *needed = wanted->tiling.knobs;
  return built->tiling.loop == SF_ATTEND_BY_WGMMA && wanted->tiling.loop == SF_ATTEND_BY_WGMMA &&
         built->tiling.operand_dtype == wanted->tiling.operand_dtype &&
         built->is_wide >= wanted->is_wide && own[SF_KNOB_STEPS] >= needed[SF_KNOB_STEPS] &&
         own[SF_KNOB_VALUE_BOXES] >= needed[SF_KNOB_VALUE_BOXES] &&
         own[SF_KNOB_HAS_HALF_BOX] <= needed[SF_KNOB_HAS_HALF_BOX] &&
         own[SF_KNOB_FOLDS_FACTOR] <= needed[SF_KNOB_FOLDS_FACTOR] &&
         own[SF_KNOB_CONTIGUOUS_KEYS] <= needed[SF_KNOB_CONTIGUOUS_KEYS];
}

static int width_of(const sf_class *class) {
  return class->tiling.knobs[SF_KNOB_STEPS] + 4 * class->tiling.knobs[SF_KNOB_VALUE_BOXES];
}

/* The narrowest variant that was built and can do the work, or else the far slower general one. */
static void take_nearest_class(const sf_machine *machine, const sf_family *family,
                               sf_class *class) {
  const sf_class *best = NULL;
  for (const sf_variant *each = family->variants; each; each = each->next)
    if (can_stand_in(&each->class, class) && (!best || width_of(&each->class) < width_of(best)))
      best = &each->class;
  if (best)
    memcpy(class, best, sf_class_bytes(family->kernel));
  else
    sf_general_attention_class(machine, family->score, class->tiling.operand_dtype, class);
}

/* Where that was not built, the loop on wgmma stands in. */
static void prefer_decoding(const sf_machine *machine, const sf_family *family,
                            const sf_attention_call *p, sf_class *class) {
  const sf_tiling other = class->tiling;
  if (!sf_suits_decoding(machine, p, tile_heads(p, family->score, SF_CONSUMER_ROWS))) return;
  sf_choose_decoding_tiling(p, &class->tiling);
  if (family->is_complete && !sf_find_variant(family, class)) class->tiling = other;
}

/* For attention with no mask, or a causal one. */
static bool beats_library(const sf_attention_call *p, const sf_score *score,
                          const sf_class *class) {
  if (class->tiling.loop == SF_ATTEND_ON_CPU)
    return p->tile_heads > 1 || (score->terms[score->live].axes && p->queries >= class->lanes);
  return class->tiling.loop != SF_ATTEND_GENERALLY;
}

bool sf_choose_attention(const sf_running *run, const sf_image_step *step,
                         sf_attention_choice *choice) {
  const sf_machine *machine = run->program->machine;
  const sf_family *family = sf_family_of(run->image, step);
  const sf_score *score = family->score;
  sf_attention_call *p = &choice->call;
  sf_class *class = &choice->class;
  bool has_library = step->product.library != SF_LIBRARY_NONE;
  choice->training = (sf_training_call){.call.factor = 1};
  sf_general_attention_class(machine, score, step->operands->dtype, class);
  choice->is_too_large = !describe_call(run, step, score, p);
  choice->is_backward = score->gradient_count;
  choice->has_results =
      p->batch && p->heads &&
      (choice->is_backward || (p->queries && (p->value_width || step->result_count > 1)));
  if (!sf_has_work(choice)) return !has_library;
  class->is_wide = false;
  float factor = work_out_numbers(run, step, score, choice);
  if (!machine->is_cuda) {
    choose_cpu_tiles(machine, (int64_t)p->queries * tile_heads(p, score, SF_CONSUMER_ROWS), class);
  } else if (suits_wgmma(p) && choice->is_backward) {
    sf_choose_backward_class(run, step, score, factor, choice);
  } else if (suits_wgmma(p)) {
    sf_choose_forward_tiling(machine, score, p, tile_heads(p, score, SF_CONSUMER_ROWS),
                             &class->tiling);
    class->tiling.knobs[SF_KNOB_FOLDS_FACTOR] = factor > 0x1p-60f && factor < 0x1p60f;
    prefer_decoding(machine, family, p, class);
  }
  if (family->is_complete && !sf_find_variant(family, class))
    take_nearest_class(machine, family, class);
  if (class->tiling.knobs[SF_KNOB_FOLDS_FACTOR]) p->factor = factor;
  cut_into_tiles(p, score, &class->tiling);
  bool is_tiled = class->tiling.loop != SF_ATTEND_GENERALLY;
  choice->summaries =
      is_tiled && p->keys && p->queries ? p->summary_starts[score->summary_count] : 0;
  choice->has_tickets = choice->has_ranking = false;
  choice->partials = 0;
  choice->shared_bytes =
      sizeof(float) * class->tiling.rows * (size_t)(p->width + CPU_KEYS + p->value_width);
  double work = (double)sf_attention_rows(p) * p->keys * (p->width + p->value_width);
  if (!machine->is_cuda) p->blocks = work < WORK_FOR_THREADS ? 1 : run->workers;
  if (class->tiling.loop == SF_ATTEND_BY_WGMMA) sf_share_out_forward(machine, score, choice);
  if (class->tiling.loop == SF_ATTEND_IN_CLUSTERS) sf_share_out_decoding(machine, choice);
  if (choice->is_backward) sf_choose_backward(run, step, score, choice);
  prepare_divisors(p);
  return !has_library || (run->image->main_loops && beats_library(p, score, class));
}
