/* attention_backward_wgmma.cuh: the backward pass on Hopper's tensor cores, in five products.
 *
 * A job takes a tile of keys past the tiles of queries that meet it, and each meeting is a step.
 * One warp, the producer, takes jobs and fetches tiles. Two warpgroups, the consumers, each keep
 * the gradients of 64 keys and values in registers, and work on the transposed scores. Two warps,
 * the senders, add each step's share to the queries' gradient in memory.
 *
 * The shares of a tile of queries are added in the order of the keys, so the bits never vary. A job
 * thus waits only for earlier ones, and blocks take jobs in order, so that those are running. */

#define BOXES ((SF_STEPS + 3) / 4) /* of 64 columns, in any operand */
#define QUERY_BOX_BYTES (SF_ROWS * 128)
#define KEY_BOX_BYTES (SF_KEYS * 128)
#define SHARE_BOX_BYTES (64 * 128)
#define SCORES (SF_ROWS / 2) /* in a thread */
#define SUMS (32 * BOXES)
#if BOXES == 1
#define WIDTH 64
#else
#define WIDTH 128
#endif

enum { STAGES = 2, TERM_STAGES = 2, SHARE_STAGES = BOXES };
enum { KEY_STAGES = BOXES == 1 && FIGURES == 2 ? 2 : 1 }; /* as there is room */
#define PRODUCER_REGISTERS (BOXES == 1 ? 24 : 40)

/* Shared memory. `which` is 1 for values, and for the output's gradient. The terms are the
 * gradients of the products. */
#define KEYS(job, which) (((job) % KEY_STAGES * 2 + (which)) * BOXES * KEY_BOX_BYTES)
#define QUERIES(step, which)                                                                       \
  (2 * KEY_STAGES * BOXES * KEY_BOX_BYTES +                                                        \
   ((step) % STAGES * 2 + (which)) * BOXES * QUERY_BOX_BYTES)
#define TERMS(step) (QUERIES(0, 2 * STAGES) + (step) % TERM_STAGES * (SF_ROWS / 64) * KEY_BOX_BYTES)
#define SHARE(step)                                                                                \
  (TERMS(0) + TERM_STAGES * (SF_ROWS / 64) * KEY_BOX_BYTES +                                       \
   (step) % SHARE_STAGES * 4 * SHARE_BOX_BYTES)
#define FIGURE_BYTES (FIGURES * SF_ROWS * 4)
#define FIGURES_OF(step)                                                                           \
  (SHARE(0) + SHARE_STAGES * 4 * SHARE_BOX_BYTES + (step) % STAGES * FIGURE_BYTES)
#define MBARRIER(event, step)                                                                      \
  (FIGURES_OF(0) + STAGES * FIGURE_BYTES + 8 * ((event)*SLOTS + (step) % SLOTS))
#define NOTE(step) ((note *)(SF_SHARED_MEMORY + MBARRIER(EVENTS, 0)) + (step) % SLOTS)

/* A block's steps are counted through its jobs, and no warp gets SLOTS of them ahead of another. */
enum { SLOTS = 8, SENDERS = 2, CONSUMER_WARPS = 8 };
enum { FETCHED, SENT, HAS_TERMS, HAS_SHARE, USED, EVENTS };
enum { QUERY_MAP, GRADIENT_MAP, KEY_MAP, VALUE_MAP, SHARE_MAP, MAPS };
enum { IS_PARTIAL = 1, MASKED_BY_DATA = 2, IS_LAST = 4, IS_END = 8, NOTE_FLAGS = 16 };
enum { BAND_STEPS = 256 }; /* whose queries and shares stay in the L2 cache */

typedef struct {
  i32 queries; /* the number of their tile, and the flags */
  i32 turn, key_tile, batch, head;
} note;

typedef struct {
  sf_training_call training;
  sf_tensor_map maps[MAPS];
} backward_params;

/* It passes at once for a step before the first. */
SF_INLINE void await(const i32 event, u32 step) {
  sf_mbarrier_wait(MBARRIER(event, step), step / SLOTS & 1);
}

/* The producer. */

typedef struct {
  u32 step, job, last_steps[KEY_STAGES]; /* of the jobs before */
  b8 has_keys;
} producer;

SF_INLINE void fetch(const backward_params *all, const i32 map, u32 place, const note *own, i32 row,
                     u32 step) {
  const sf_attention_call *p = &all->training.call;
  const i64 *strides = (map == QUERY_MAP      ? &p->query
                        : map == GRADIENT_MAP ? &all->training.output_gradient
                        : map == KEY_MAP      ? &p->key
                                              : &p->value)
                           ->strides;
  const u32 group = map == KEY_MAP ? p->key_group : map == VALUE_MAP ? p->value_group : 1;
  SF_EACH(BOXES)
  sf_copy_deep_box(place + k * (map < KEY_MAP ? QUERY_BOX_BYTES : KEY_BOX_BYTES), &all->maps[map],
                   64 * k, row, strides[1] ? own->head / group : 0, strides[0] ? own->batch : 0,
                   MBARRIER(FETCHED, step));
}

SF_INLINE void fetch_step(const backward_params *all, producer *self, const note *own) {
  const sf_attention_call *p = &all->training.call;
  const u32 step = self->step++, query_tile = (u32)own->queries / NOTE_FLAGS;
  if (LANE == 0) {
    await(USED, step - STAGES);
    *NOTE(step) = *own;
    sf_mbarrier_expect(MBARRIER(FETCHED, step),
                       FIGURE_BYTES +
                           2 * BOXES * (QUERY_BOX_BYTES + (self->has_keys ? 0 : KEY_BOX_BYTES)));
    SF_EACH(2) fetch(all, QUERY_MAP + k, QUERIES(step, k), own, query_tile * SF_ROWS, step);
    sf_copy_bytes(FIGURES_OF(step),
                  plan_of(&all->training, own->batch * p->heads + own->head, query_tile),
                  FIGURE_BYTES, MBARRIER(FETCHED, step));
    if (!self->has_keys) {
      if (step - self->last_steps[0] <= STAGES) await(HAS_SHARE, self->last_steps[0]);
      SF_EACH(2) fetch(all, KEY_MAP + k, KEYS(self->job, k), own, own->key_tile * SF_KEYS, step);
    }
  }
  self->has_keys = 1;
}

/* One more than the last tile before this one that the queries meet, or 0. */
SF_INLINE i32 turn_of(const plan *queries, u32 taken, u32 key_tile) {
  i32 word = key_tile / 32;
  taken &= (1U << key_tile % 32) - 1;
  SF_KEEP_LOOP
  while (!taken && word) taken = bits_of(queries)[--word].taken;
  return taken ? 32 * word + sf_highest_bit(taken) + 1 : 0;
}

SF_INLINE void clear_keys(const sf_training_call *all, const note *job) {
  const i32 first = job->key_tile * SF_KEYS;
  const i32 keys[] = {first, sf_minimum_i32(first + SF_KEYS, all->call.keys) - 1};
#define CLEAR_KEYS(number, form, needs_second, bytes)                                              \
  if (form == SF_OVER_QUERIES) {                                                                   \
    const i32 words[] = {0, (all->gradients[number].width * bytes + 3) / 4 - 1};                   \
    clear(&all->gradients[number].result, bytes, job->batch, job->head, keys, words);              \
  }
  SF_EACH_GRADIENT(CLEAR_KEYS)
}

/* The last queries come first: under most masks, the job before has started with them too. */
SF_INLINE void fetch_job(const backward_params *all, producer *self, i32 head, i32 key_tile) {
  const sf_attention_call *p = &all->training.call;
  note held = {-1, 0, key_tile, (i32)((u32)head / p->heads), (i32)((u32)head % p->heads)};
  self->has_keys = 0;
  SF_KEEP_LOOP
  for (i32 last = p->query_tiles - 1; last >= 0; last -= 32) {
    const plan *queries = plan_of(&all->training, head, sf_maximum_i32(last - LANE, 0));
    const tile_bits bits = bits_of(queries)[(u32)key_tile / 32];
    const b8 is_taken = last >= LANE && bits.taken >> key_tile % 32 & 1;
    const i32 turn = is_taken ? turn_of(queries, bits.taken, key_tile) : 0;
    const i32 own = (last - LANE) * NOTE_FLAGS + (bits.partial >> key_tile % 32 & 1) +
                    (SF_SUMMARIES && bits.masked_by_data >> key_tile % 32 & 1) * MASKED_BY_DATA;
    SF_KEEP_LOOP
    for (u32 left = sf_ballot(is_taken); left; left &= left - 1) {
      const i32 lane = sf_lowest_bit(left);
      if (held.queries >= 0) fetch_step(all, self, &held);
      held.queries = sf_from_lane(own, lane);
      held.turn = sf_from_lane(turn, lane);
    }
  }
  if (held.queries < 0) return clear_keys(&all->training, &held);
  held.queries |= IS_LAST;
  fetch_step(all, self, &held);
  SF_EACH(KEY_STAGES - 1) self->last_steps[k] = self->last_steps[k + 1];
  self->last_steps[KEY_STAGES - 1] = self->step - 1;
  self->job++;
}

/* The heads that are worked on together. The more there are, the less a job waits for the one
 * before it in its head, but the sooner their queries leave the cache. It changes no sum. */
SF_INLINE u32 find_band(const sf_training_call *all) {
  const sf_attention_call *p = &all->call;
  const u32 heads = p->batch * p->heads;
  i32 counts = plan_of(all, (u64)LANE * heads / 32, LANE * 13 % 32 * p->query_tiles / 32)->count;
  SF_EACH(5) counts += sf_shuffle_xor_i32(counts, 1 << k);
  const f32 job_steps = (f32)(counts + 1) * p->query_tiles * sf_fast_reciprocal_f32(p->key_tiles);
  const u32 fitting = 1 + sf_minimum_f32(32 * BAND_STEPS * sf_fast_reciprocal_f32(job_steps), 1e6f);
  const u32 bands = (heads + fitting - 1) / fitting;
  return (heads + bands - 1) / bands;
}

/* Within a band the first keys come first. Any band that is not full is the first. */
SF_INLINE void produce(const backward_params *all) {
  const sf_attention_call *p = &all->training.call;
  const u32 full = find_band(&all->training), odd = (u32)(p->batch * p->heads) % full;
  producer self = {0};
  SF_EACH(KEY_STAGES) self.last_steps[k] = -SLOTS;
  SF_KEEP_LOOP
  for (;;) {
    u32 number = sf_from_lane(LANE ? 0 : sf_take_ticket(p->tickets), 0), first = 0, band = odd;
    if (number >= (u32)p->jobs) break;
    if (number >= odd * p->key_tiles) {
      band = full;
      first = odd + (number / p->key_tiles - odd) / full * full;
    }
    number -= first * p->key_tiles;
    fetch_job(all, &self, first + number % band, number / band);
  }
  if (LANE) return;
  await(USED, self.step - STAGES);
  SF_EACH(SENDERS) {
    NOTE(self.step + k)->queries = IS_END;
    sf_mbarrier_arrive(MBARRIER(FETCHED, self.step + k));
  }
}

/* A sender is one thread. A share is two boxes from each consumer. */
SF_INLINE void send(const backward_params *all, u32 step) {
  const sf_training_call *training = &all->training;
  const b8 is_wanted = SF_FOR_QUERY >= 0 && training->gradients[SF_FOR_QUERY].result.data;
  SF_KEEP_LOOP
  for (;; step += SENDERS) {
    await(FETCHED, step);
    const note own = *NOTE(step);
    if (own.queries & IS_END) return;
    const i32 query_tile = (u32)own.queries / NOTE_FLAGS;
    i32 *turn = &plan_of(training, own.batch * training->call.heads + own.head, query_tile)->turn;
    await(HAS_TERMS, step);
    if (own.turn) sf_await_turn(turn, own.turn);
    await(HAS_SHARE, step);
    SF_EACH(4) {
      const i32 column = 32 * (k % (2 * BOXES)), row = query_tile * SF_ROWS + k / (2 * BOXES) * 64;
      if (is_wanted && column < training->call.width && row < training->call.queries)
        sf_send_box(SHARE(step) + k * SHARE_BOX_BYTES, &all->maps[SHARE_MAP], column, row, own.head,
                    own.batch, own.turn != 0);
    }
    sf_await_boxes_read();
    sf_mbarrier_arrive(MBARRIER(SENT, step));
    sf_await_boxes_written();
    sf_pass_turn(turn, own.key_tile + 1);
  }
}

/* The consumers. A thread has two keys, 8 apart, and two neighbours of each 8 queries. */

#define ROW_OF(k) ((k) / 2 % 2)
#define COLUMN_OF(k) ((k) / 4 * 8 + (k) % 2)
#define WARP (SF_THREAD_X % 128 / 32)

typedef struct {
  u32 number, step, job;
  i32 batch, head, key; /* the thread's first */
} consumer;

typedef struct {
  f32 keys[SUMS], values[SUMS];
  f32 others[SF_GRADIENT_COUNT][2]; /* for those that are plain sums over the queries */
} key_sums;

SF_INLINE void announce(const i32 event, u32 step) {
  sf_publish_shared();
  sf_sync_warp();
  if (LANE == 0) sf_mbarrier_arrive(MBARRIER(event, step));
}

/* The keys times the queries, or the values times the output's gradient. */
SF_INLINE void start_products(const consumer *c, const i32 which, f32 *products) {
  const u64 left = sf_describe_operand(KEYS(c->job, which) + c->number * 64 * 128, 16);
  const u64 right = sf_describe_operand(QUERIES(c->step, which), 16);
  SF_EACH(SF_STEPS)
  SF_WGMMA(SF_OPERAND, SF_ROWS, products, left + (k / 4 * KEY_BOX_BYTES + k % 4 * 32) / 16,
           right + (k / 4 * QUERY_BOX_BYTES + k % 4 * 32) / 16, k > 0, 0, 0);
  sf_wgmma_commit();
}

#define QUERY_OF(k) (query + COLUMN_OF(k))
#define KEY_OF(k) (c->key + 8 * ROW_OF(k))
#define EXISTS(k) (QUERY_OF(k) < p->queries && KEY_OF(k) < p->keys)
/* Beyond the edges, a score has the place of the last. */
#define POINT(k, may_be_beyond)                                                                    \
  p, c->batch, c->head,                                                                            \
      (may_be_beyond) ? sf_minimum_i32(QUERY_OF(k), p->queries - 1) : QUERY_OF(k),                 \
      (may_be_beyond) ? sf_minimum_i32(KEY_OF(k), p->keys - 1) : KEY_OF(k)

/* A bit for each of 32 scores, from this query on, that is within the edges. */
SF_INLINE u32 find_existing(const sf_attention_call *p, const consumer *c, i32 query) {
  const i32 left = p->queries - query;
  const u32 rows =
      (KEY_OF(0) < p->keys ? 0x33333333U : 0) | (KEY_OF(2) < p->keys ? 0xccccccccU : 0);
  if (left <= 0 || left >= 64) return left > 0 ? rows : 0;
  const u32 first = 1U << left / 8 * 4;
  return rows & (first - 1 + first * (left % 8 > 1 ? 15 : left % 8 * 5));
}

/* A bit for each score that is live. It is found before the products take up the registers. */
SF_INLINE void find_mask(const sf_attention_call *p, const consumer *c, i32 flags, i32 query,
                         u32 *mask) {
  SF_EACH(SCORES / 32) mask[k] = find_existing(p, c, query + 64 * k);
  if (flags & IS_PARTIAL)
    SF_EACH(SCORES) if (!sf_indices_show(POINT(k, 0))) mask[k / 32] &= ~(1U << k % 32);
  if (SF_SUMMARIES && flags & MASKED_BY_DATA)
    SF_EACH(SCORES) if (!sf_data_shows(POINT(k, 1))) mask[k / 32] &= ~(1U << k % 32);
}

/* One figure of a thread's two neighbouring queries. */
SF_INLINE void load_figures(const consumer *c, const i32 figure, const i32 k,
                            f32 (*columns)[FIGURES]) {
  u32 two[2];
  const u32 column = figure * SF_ROWS + COLUMN_OF(k) + LANE % 4 * 2;
  sf_get_shared(two, SF_SHARED_MEMORY + FIGURES_OF(c->step) + 4 * column, 8);
  columns[0][figure] = sf_f32_bits_u32(two[0]), columns[1][figure] = sf_f32_bits_u32(two[1]);
}

/* Plain products are needed no more, and become weights while the second products are under way. */
SF_INLINE void weigh_early(const sf_attention_call *p, const consumer *c, f32 *products) {
  f32 columns[2][FIGURES];
  SF_EACH(SCORES) {
    if (k % 4 == 0) load_figures(c, OFFSET, k, columns);
    products[k] = weight_of(p, products[k], 1, columns[k % 2]);
  }
  SF_EACH(SCORES) SF_PIN(products[k]);
}

/* Gives the weights and the terms, in pairs. A full tile has no mask. */
SF_INLINE void find_terms(const sf_training_call *all, const consumer *c, const u32 *mask,
                          i32 query, const f32 *products, const f32 *seconds, key_sums *sums,
                          u32 *weights, u32 *terms) {
  const sf_attention_call *p = &all->call;
  f32 columns[2][FIGURES], weight_pair[2], term_pair[2];
  SF_EACH(SCORES) {
    SF_UNROLL
    for (i32 i = 0; i < FIGURES - SF_FOLDS_FACTOR && k % 4 == 0; i++)
      load_figures(c, i, k, columns);
    const sf_truth is_live = !mask || mask[k / 32] >> k % 32 & 1;
    const f32 weight =
        SF_FOLDS_FACTOR ? (is_live ? products[k] : 0)
                        : weight_of(p, sf_score(POINT(k, mask && SF_SCORE_READS_TILE), products[k]),
                                    is_live, columns[k % 2]);
#define TERM(number)                                                                               \
  sf_gradient_term(POINT(k, mask &&SF_SCORE_READS_TILE), number, !mask, is_live,                   \
                   columns[k % 2][ROW_SUM], products[k], seconds[k], weight)
    weight_pair[k % 2] = TERM(SF_FOR_VALUE);
    term_pair[k % 2] = TERM(SF_FOR_QUERY >= 0 ? SF_FOR_QUERY : SF_FOR_KEY);
    if (k % 2) weights[k / 2] = SF_PACK_PAIR(weight_pair[0], weight_pair[1]);
    if (k % 2) terms[k / 2] = SF_PACK_PAIR(term_pair[0], term_pair[1]);
#define ADD_OTHER(number, form, needs_second, bytes)                                               \
  if (form == SF_OVER_QUERIES && bytes == 4 && (!mask || EXISTS(k)))                               \
    sums->others[number][ROW_OF(k)] += TERM(number);                                               \
  if (form == SF_WHOLE && all->gradients[number].result.data && (!mask || EXISTS(k)))              \
    sf_number_of(&all->gradients[number].result, c->batch, c->head, QUERY_OF(k))[KEY_OF(k)] =      \
        TERM(number);
    SF_EACH_GRADIENT(ADD_OTHER)
  }
}

/* A weight of 0 is not enough there, as a score function may have no finite slope at 0. */
SF_INLINE void clear_beyond_edges(const sf_attention_call *p, const consumer *c, i32 query,
                                  u32 *terms) {
  SF_EACH(SCORES / 2) terms[k] &= EXISTS(2 * k + 1) ? ~0U : EXISTS(2 * k) ? 0xffff : 0;
}

SF_INLINE void store_terms(const consumer *c, const u32 *terms) {
  const u32 row = TERMS(c->step) + (c->number * 64 + WARP * 16 + LANE % 16) * 128;
  await(HAS_SHARE, c->step - TERM_STAGES);
  SF_EACH(SF_ROWS / 16)
  sf_store_matrices(row + k / 4 * KEY_BOX_BYTES + 16 * ((k % 4 * 2 + LANE / 16) ^ LANE % 8),
                    terms + 4 * k);
  announce(HAS_TERMS, c->step);
}

SF_INLINE void start_sums(const consumer *c, key_sums *sums, const u32 *weights, const u32 *terms) {
  SF_UNROLL
  for (i32 which = 0; which < 2; which++) {
    const u64 right = sf_describe_operand(QUERIES(c->step, which), QUERY_BOX_BYTES);
    SF_EACH(SF_ROWS / 16)
    SF_WGMMA_PAIRS(SF_OPERAND, WIDTH, (which ? sums->values : sums->keys),
                   (which ? weights : terms) + 4 * k, right + k * 16 * 128 / 16);
  }
  sf_wgmma_commit();
}

SF_INLINE void end_sums(const consumer *c, key_sums *sums) {
  SF_EACH(SUMS) SF_PIN(sums->keys[k]);
  SF_EACH(SUMS) SF_PIN(sums->values[k]);
  sf_mbarrier_arrive(MBARRIER(USED, c->step));
}

/* A consumer's half of a share is 64 columns of 64 queries, and needs the other's terms too. It is
 * worked out transposed, so that its stores meet in no bank. */
SF_INLINE void start_share(const consumer *c, u32 step, f32 *share) {
  const u32 half = c->number * KEY_BOX_BYTES;
  const u64 left = sf_describe_operand(KEYS(c->job, 0) + (BOXES - 1) * half, KEY_BOX_BYTES);
  const u64 right = sf_describe_operand(TERMS(step) + (2 - BOXES) * half, KEY_BOX_BYTES);
  await(HAS_TERMS, step);
  sf_wgmma_fence();
  SF_EACH(SF_KEYS / 16)
  SF_WGMMA(SF_OPERAND, 64, share, left + k * 16 * 128 / 16, right + k * 16 * 128 / 16, k > 0, 1, 1);
  sf_wgmma_commit();
}

SF_INLINE void store_share(const sf_attention_call *p, const consumer *c, u32 step, f32 *share) {
  const u32 row = LANE % 4 * 2, column = WARP % 2 * 16 + LANE / 4;
  const u32 first = SHARE(step) + (2 * c->number + WARP / 2) * SHARE_BOX_BYTES + row * 128 +
                    (4 * column ^ 16 * row);
  SF_EACH(32) SF_PIN(share[k]);
  await(SENT, step - SHARE_STAGES);
  SF_EACH(32)
  *(f32 *)(SF_SHARED_MEMORY + (first ^ (32 * ROW_OF(k) + 16 * (k % 2))) + 128 * COLUMN_OF(k)) =
      share[k] * sf_gradient_factor(p);
  announce(HAS_SHARE, step);
}

/* Each share is left to the next step, so that the consumers need not keep in time, and one's
 * exponentials overlap the other's products. */
SF_INLINE void take_step(const sf_training_call *all, const consumer *c, sf_truth is_first,
                         i32 queries, key_sums *sums) {
  const sf_attention_call *p = &all->call;
  const i32 first = (u32)queries / NOTE_FLAGS * SF_ROWS, query = first + LANE % 4 * 2;
  f32 products[SCORES], seconds[SCORES], share[32];
  u32 weights[SCORES / 2], terms[SCORES / 2], mask[SCORES / 32] = {0};
  const b8 is_at_edge = first + SF_ROWS > p->queries || sf_uniform(c->key | 63) >= p->keys;
  if (is_at_edge || queries & IS_PARTIAL) find_mask(p, c, queries, query, mask);
  sf_wgmma_fence();
  start_products(c, 0, products);
  start_products(c, 1, seconds);
  SF_WGMMA_WAIT(SF_FOLDS_FACTOR);
  SF_EACH(SCORES) SF_PIN(products[k]);
  if (SF_FOLDS_FACTOR) {
    weigh_early(p, c, products);
    SF_WGMMA_WAIT(0);
  }
  SF_EACH(SCORES) SF_PIN(seconds[k]);
  if (is_at_edge || queries & IS_PARTIAL) {
    find_terms(all, c, mask, query, products, seconds, sums, weights, terms);
    if (is_at_edge && !SF_FOLDS_FACTOR) clear_beyond_edges(p, c, query, terms);
  } else {
    find_terms(all, c, 0, query, products, seconds, sums, weights, terms);
  }
  SF_EACH(SCORES / 2) SF_PIN_PAIR(weights[k]);
  SF_EACH(SCORES / 2) SF_PIN_PAIR(terms[k]);
  store_terms(c, terms);
  if (is_first) {
    sf_wgmma_fence();
    start_sums(c, sums, weights, terms);
    SF_WGMMA_WAIT(0);
  } else {
    start_share(c, c->step - 1, share);
    start_sums(c, sums, weights, terms);
    SF_WGMMA_WAIT(1);
    store_share(p, c, c->step - 1, share);
    SF_WGMMA_WAIT(0);
  }
  end_sums(c, sums);
}

/* Neighbouring lanes trade pairs, so that a row is written in whole sectors. Rows have room up to
 * a multiple of 8. */
SF_INLINE void store_halves(const sf_training_call *all, const consumer *c, const i32 number,
                            const f32 *sums, f32 factor) {
  const sf_attention_gradient *own = &all->gradients[number];
  const b8 is_odd = LANE & 1;
  SF_UNROLL
  for (i32 half = 0; half < 2; half++) {
    const i32 key = c->key + 8 * half, column = is_odd * 8 + (LANE & 2) * 2;
    sf_operand *row = (sf_operand *)sf_row_of(&own->result, c->batch, c->head, key) + column;
    const i32 left = own->result.data && key < all->call.keys ? own->width - column : 0;
    SF_EACH(SUMS / 8) {
      const f32 *from = sums + 8 * k + 2 * half;
      const u32 pairs[] = {SF_PACK_PAIR(from[0] * factor, from[1] * factor),
                           SF_PACK_PAIR(from[4] * factor, from[5] * factor)};
      const u32 given = sf_shuffle_xor_u32(is_odd ? pairs[0] : pairs[1], 1);
      const u32 four[] = {is_odd ? given : pairs[0], is_odd ? pairs[1] : given};
      if (16 * k < left) sf_put(row + 16 * k, four, 8);
    }
  }
}

SF_INLINE void store_plain_sums(const sf_training_call *all, const consumer *c, const i32 number,
                                const f32 *sums) {
  const sf_attention_tensor *result = &all->gradients[number].result;
  SF_EACH(2) {
    const f32 half = sums[k] + sf_shuffle_xor_f32(sums[k], 1);
    const f32 sum = half + sf_shuffle_xor_f32(half, 2);
    if (result->data && LANE % 4 == 0 && c->key + 8 * k < all->call.keys)
      *sf_number_of(result, c->batch, c->head, c->key + 8 * k) = sum;
  }
}

SF_INLINE i32 await_step(const consumer *c) {
  await(FETCHED, c->step);
  return sf_uniform(NOTE(c->step)->queries);
}

SF_INLINE void consume(const sf_training_call *all, u32 number) {
  const sf_attention_call *p = &all->call;
  SF_KEEP_LOOP
  for (consumer c = {number};; c.step++, c.job++) {
    i32 queries = await_step(&c);
    if (queries & IS_END) return;
    c.batch = sf_uniform(NOTE(c.step)->batch), c.head = sf_uniform(NOTE(c.step)->head);
    c.key = NOTE(c.step)->key_tile * SF_KEYS + number * 64 + WARP * 16 + LANE / 4;
    key_sums sums = {0};
    SF_KEEP_LOOP
    for (sf_truth is_first = 1;; is_first = 0) {
      take_step(all, &c, is_first, queries, &sums);
      if (queries & IS_LAST) break;
      c.step++;
      queries = await_step(&c);
    }
    f32 share[32];
    start_share(&c, c.step, share);
    SF_WGMMA_WAIT(0);
    store_share(p, &c, c.step, share);
#define STORE_SUMS(number, form, needs_second, bytes)                                              \
  if (number == SF_FOR_KEY) store_halves(all, &c, number, sums.keys, sf_gradient_factor(p));       \
  if (number == SF_FOR_VALUE) store_halves(all, &c, number, sums.values, 1);                       \
  if (form == SF_OVER_QUERIES && bytes == 4) store_plain_sums(all, &c, number, sums.others[number]);
    SF_EACH_GRADIENT(STORE_SUMS)
  }
}

SF_KERNEL(384, 1)
void SF_MERGE(const SF_GRID_CONSTANT backward_params all, const i64 first_block) {
  if (SF_THREAD_X == 0) {
    SF_EACH(SHARE_MAP) sf_prefetch_map(&all.maps[k]);
    const u32 arrivals[EVENTS] = {1, 1, CONSUMER_WARPS, CONSUMER_WARPS, 32 * CONSUMER_WARPS};
    SF_EACH(EVENTS * SLOTS) sf_mbarrier_init(MBARRIER(k / SLOTS, k), arrivals[k / SLOTS]);
    sf_publish_mbarriers();
  }
  sf_follow_earlier_launch(first_block);
  sf_barrier();
  const i32 warp = sf_uniform(SF_THREAD_X / 32);
  if (warp < 4) {
    SF_LOWER_REGISTERS(PRODUCER_REGISTERS);
    if (warp == 0) produce(&all);
    if (warp > 0 && warp <= SENDERS && LANE == 0) send(&all, warp - 1);
  } else {
    SF_RAISE_REGISTERS((504 - PRODUCER_REGISTERS) / 2);
    consume(&all.training, warp / 4 - 1);
  }
}
