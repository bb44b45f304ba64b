/* attention_backward_plan.cuh: what comes before either of a GPU's backward loops.
 *
 * Each tile of queries gets a plan: the figures that weigh its scores, and a bit for each tile of
 * keys that it meets. The loop never comes to the rest, so their gradients are cleared here. */

#define LANE (SF_THREAD_X & 31)
#define LOG2_E 1.44269504f

/* A folded factor means scores that are plain products, which one multiply-add can weigh. */
enum { ROW_SUM, OFFSET, TOP, FIGURES = TOP + !SF_FOLDS_FACTOR };

SF_INLINE f32 weight_of(const sf_attention_call *p, f32 score, sf_truth is_live,
                        const f32 *figures) {
#if SF_FOLDS_FACTOR
  const f32 weight = sf_fast_exp2_f32(sf_fma_f32(score, p->factor * LOG2_E, figures[OFFSET]));
  return is_live ? weight : 0;
#else
  const f32 below = (is_live ? score : SF_MINUS_INFINITY) - figures[TOP];
  return sf_fast_exp2_f32(sf_fma_f32(below, LOG2_E, figures[OFFSET]));
#endif
}

/* For 32 tiles of keys. */
typedef struct {
  u32 taken, partial, masked_by_data;
} tile_bits;

typedef struct {
  f32 figures[FIGURES][SF_ROWS];
  i32 turn;  /* one more than the last tile of keys that has added to the queries' gradient */
  i32 count; /* of the tiles that are taken */
} plan;

SF_INLINE tile_bits *bits_of(const plan *own) { return (tile_bits *)(own + 1); }

/* `head` counts through the batch. */
SF_INLINE plan *plan_of(const sf_training_call *all, i32 head, i32 query_tile) {
  return (plan *)(all->call.partials +
                  ((i64)head * all->call.query_tiles + query_tile) * all->plan_floats);
}

/* For a warp. Takes the first and last row, and the first and last word of 4 bytes in each. */
SF_INLINE void clear(const sf_attention_tensor *x, i32 element_bytes, i32 batch, i32 head,
                     const i32 *rows, const i32 *words) {
  char *first = x->data + (batch * x->strides[0] + head * x->strides[1]) * element_bytes;
  SF_KEEP_LOOP
  for (i32 row = rows[0]; x->data && row <= rows[1]; row++) {
    SF_KEEP_LOOP
    for (i32 word = words[0] + LANE; word <= words[1]; word += 32)
      ((u32 *)(first + row * x->strides[2] * element_bytes))[word] = 0;
  }
}

enum { SKIPS_FAINT, SKIPS_MASKED, SKIPS_NONE };

/* Tells what may be skipped. A faint score has no weight under a moderate top, and a row whose
 * weights are NaN has that weight for every key. */
SF_INLINE i32 find_figures(const sf_attention_call *p, sf_job job, plan *own) {
  b8 has_nan = 0, is_huge = 0;
  SF_EACH(SF_ROWS / 32) {
    const i32 row = 32 * k + LANE, query = sf_minimum_i32(job.query + row, p->queries - 1);
    const sf_row_figures given = sf_given_figures(p, job.batch, job.head, query, 0);
    const f32 top = given.top == SF_MINUS_INFINITY ? SF_BLIND : given.top;
    own->figures[ROW_SUM][row] = given.row_sum;
    own->figures[OFFSET][row] = -LOG2_E * (SF_FOLDS_FACTOR ? top : given.log_total);
    if (!SF_FOLDS_FACTOR) own->figures[FIGURES - 1][row] = top;
    has_nan |= top != top || given.log_total != given.log_total;
    is_huge |= !(sf_abs_f32(top) < 1e8f);
  }
  if (!SF_FOLDS_FACTOR && sf_ballot(has_nan)) return SKIPS_NONE;
  return SF_HAS_FAINT && !sf_ballot(is_huge) ? SKIPS_FAINT : SKIPS_MASKED;
}

/* A warp makes each plan. */
SF_KERNEL(128, 1)
void SF_ATTEND(const SF_GRID_CONSTANT sf_training_call all, const i64 first_block) {
  const sf_attention_call *p = &all.call;
  sf_follow_earlier_launch(first_block);
  const i64 number = (i64)SF_BLOCK * 4 + SF_THREAD_X / 32;
  if (p->tickets && !number && !LANE) *p->tickets = 0;
  if (number >= p->batch * p->heads * p->query_tiles) return;
  const i32 head = (u32)number / p->query_tiles, query_tile = (u32)number % p->query_tiles;
  const sf_job job = {head / p->heads, head % p->heads, query_tile * p->tile_queries, 0};
  plan *own = plan_of(&all, head, query_tile);
  const i32 skipping = find_figures(p, job, own);
  i32 count = 0;
  for (i32 first = 0; first < p->key_tiles; first += 32) {
    const sf_tile tile = sf_tile_at(p, job, sf_minimum_i32(first + LANE, p->key_tiles - 1));
    const b8 exists = first + LANE < p->key_tiles;
    const b8 is_taken =
        exists && (skipping == SKIPS_NONE || !sf_is_empty(p, tile, skipping == SKIPS_FAINT));
    const tile_bits bits = {sf_ballot(is_taken), sf_ballot(!sf_bound_live(p, tile).low),
                            sf_ballot(!sf_data_hides_none(p, tile))};
    if (!LANE) bits_of(own)[first / 32] = bits;
    count += sf_count_bits(bits.taken);
#define CLEAR_SKIPPED(number, form, ...)                                                           \
  if (form == SF_WHOLE)                                                                            \
    for (u32 left = sf_ballot(exists && !is_taken); left; left &= left - 1) {                      \
      const sf_tile skipped = sf_tile_at(p, job, first + sf_lowest_bit(left));                     \
      clear(&all.gradients[number].result, 4, job.batch, job.head, skipped.queries, skipped.keys); \
    }
    SF_EACH_GRADIENT(CLEAR_SKIPPED)
  }
  if (!LANE) own->turn = 0, own->count = count;
  const i32 words[] = {0, p->width - 1};
  if (SF_FOR_QUERY >= 0 && !count)
    clear(&all.gradients[SF_FOR_QUERY].result, 4, job.batch, job.head,
          sf_tile_at(p, job, 0).queries, words);
}

/* Runs first. A warp finds each entry of the summaries. */
SF_KERNEL(128, 1)
void SF_SUMMARISE(const SF_GRID_CONSTANT sf_training_call all, const i64 first_block) {
  const i64 entry = (first_block + SF_BLOCK) * 4 + SF_THREAD_X / 32;
  sf_let_next_launch_start();
  if (entry >= all.call.summary_starts[SF_SUMMARIES]) return;
  sf_bounds found = sf_summarise_share(&all.call, entry, LANE, 32);
  SF_EACH(5)
  found = sf_either(found, sf_between(sf_shuffle_xor_i64(found.low, 1 << k),
                                      sf_shuffle_xor_i64(found.high, 1 << k)));
  if (!LANE) all.call.summaries[entry] = found;
}
