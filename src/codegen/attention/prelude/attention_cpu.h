/* attention_cpu.h: the forward pass in float32 on a CPU. */

#define RUNS 16 /* of whole heads that a thread takes, if there are enough */
#define SHORT_HEAD 256

/* Turns products into weights, and gives the factor for the sums so far. */
SF_INLINE vf32 weigh(const sf_attention_call *p, sf_rows *rows, sf_keys keys, b8 is_partial,
                     vf32 *scores) {
  keys.products = scores;
  const vf32 top = score_rows(p, rows, keys, is_partial, scores);
  const vf32 base = sf_zero_where(top == SF_MINUS_INFINITY, top);
  const vf32 rescale = weight_of(rows->top - base);
  rows->total = rows->total * rescale + weigh_below(base, scores, keys.count);
  rows->top = top;
#if SF_KEEPS_SOME
  sf_keep_keys(p, rows, keys, scores);
#endif
  return rescale;
}

SF_INLINE void take_tile(const sf_attention_call *p, tile_rows *rows, sf_tile tile, sf_keys keys,
                         const line *queries, line *scores, line *sums) {
  const sf_job job = rows->job;
  const b8 is_partial = !sf_bound_live(p, tile).low;
  line rescales;
  const b8 decodes = is_decoding(p);
  streams ahead;
  if (decodes) {
    ahead = streams_from(p, job, keys.first + keys.count);
    dot_each_key(p, job, keys, scores, &ahead);
  } else {
    multiply_by_each(p, SF_OF_KEYS, rows, keys, queries, scores);
  }
  for (i32 v = 0; v < SF_VECTORS; v++)
    rescales.parts[v] = weigh(p, &rows->vectors[v], keys, is_partial, &scores->parts[v]);
  for (i32 done = 0, run; done < keys.count; done += run) {
    const sf_place_of_key place = sf_locate_key(p, SF_OF_VALUES, job.batch, keys.first + done);
    const factors from = {sf_key_at(p, SF_OF_VALUES, job.head, place), p->value.strides[3],
                          p->value.strides[2]};
    run = sf_minimum_i32(place.run, keys.count - done);
    if (decodes)
      add_values(p, from.data, run, scores + done, &rescales, sums, &ahead);
    else
      multiply(sums, p->value_width, from, scores + done, run, &rescales, &rows->ahead);
    EACH(v, SF_VECTORS) rescales.parts[v] = SF_F32(1);
  }
}

SF_INLINE void start_rows(const sf_attention_call *p, sf_rows *rows) {
  rows->top = SF_F32(SF_MINUS_INFINITY);
  rows->total = SF_F32(0);
#if SF_HAS_SINK
  vf32 sink;
  sf_sink_keys(p, rows, (sf_keys){0, 1}, &sink);
  rows->top = raised_top(rows->top, &sink, 1);
  rows->total = weigh_below(sf_zero_where(sink == SF_MINUS_INFINITY, rows->top), &sink, 1);
#endif
}

SF_INLINE void store_results(const sf_attention_call *p, const tile_rows *rows, line *sums) {
  line logarithms;
  for (i32 v = 0; v < SF_VECTORS; v++) {
    const sf_rows *own = &rows->vectors[v];
    const vb8 is_blind = own->total == 0;
    const vf32 share = 1 / own->total, blind = SF_F32(p->keys ? SF_BLIND : 0);
    for (i32 i = 0; i < p->value_width; i++)
      sums[i].parts[v] = sf_select_vf32(is_blind, blind, sums[i].parts[v] * share);
    if (p->log_sum_exp.data)
      logarithms.parts[v] = sf_select_vf32(is_blind, SF_F32(p->blind_log_sum_exp),
                                           own->top + sf_log_vf32(own->total));
  }
  store_rows(sums, p->value_width, &p->output, rows, 0);
  store_rows(&logarithms, 1, &p->log_sum_exp, rows, 0);
}

SF_INLINE void foresee_rows(lookahead *ahead, const sf_attention_tensor *x, i32 batch, i32 head,
                            i32 first, i32 end) {
  const char *row = sf_row_of(x, batch, head, first);
  for (i32 i = first; x->strides[3] == 1 && i < end; i++, row += x->strides[2] * sizeof(f32))
    ahead->rows[ahead->count++] = row;
}

/* A short head is over too soon for the processor to fetch ahead by itself. So each job fetches the
 * next one's rows, and its share of the next head's keys and values. */
SF_INLINE void foresee(const sf_attention_call *p, i32 ticket, i32 end, lookahead *ahead) {
  const i32 share = (p->keys + p->query_tiles - 1) / p->query_tiles;
  ahead->done = ahead->count = 0;
  ahead->bytes = sf_minimum_i32(p->width, p->value_width) * sizeof(f32);
  if (ticket + 1 == end) return;
  sf_job job = sf_locate_job(p, ticket + 1, 1);
  for (i32 head = job.head; head < job.head + p->tile_heads; head++) EACH(i, 2)
  foresee_rows(ahead, i ? &p->output : &p->query, job.batch, head, job.query,
               sf_minimum_i32(job.query + p->tile_queries, p->queries));
  if (SF_IS_PAGED || p->keys > SHORT_HEAD || share > SF_ROWS || ticket + p->query_tiles >= end)
    return;
  job = sf_locate_job(p, ticket + p->query_tiles, 1);
  const i32 first = job.query / p->tile_queries * share;
  EACH(i, 2)
  foresee_rows(ahead, i ? &p->value : &p->key, job.batch,
               job.head / (i ? p->value_group : p->key_group), first,
               sf_minimum_i32(first + share, p->keys));
}

SF_INLINE void do_job(const sf_attention_call *p, i32 ticket, i32 end, line *queries) {
  line *scores = queries + p->width, *sums = scores + SF_KEYS;
  const sf_job job = sf_locate_job(p, ticket, 1);
  tile_rows rows;
  place_rows(p, job, &rows);
  if (!is_decoding(p)) {
    load_rows(queries, p->width, &p->query, &rows);
    foresee(p, ticket, end, &rows.ahead);
  }
  for (i32 skipping = FIRST_SKIPPING;; skipping++) {
    EACH(v, SF_VECTORS) start_rows(p, &rows.vectors[v]);
    __builtin_memset(sums, 0, sizeof *sums * p->value_width);
    for (i32 number = 0; number < p->key_tiles; number++) {
      const sf_tile tile = sf_tile_at(p, job, number);
      const sf_keys keys = keys_in(p, tile, skipping);
      if (keys.count) take_tile(p, &rows, tile, keys, queries, scores, sums);
    }
    if (skipping != SKIPS_FAINT || has_moderate_tops(&rows)) break;
  }
  store_results(p, &rows, sums);
}

SF_KERNEL void SF_ATTEND(const void *params, i64 first_block, i64 end_block, void *scratch) {
  const sf_attention_call *p = params;
  const i32 heads = p->jobs / p->query_tiles / (RUNS * p->blocks);
  const i32 run = heads ? heads * p->query_tiles : 1;
  for (i32 first; (first = __atomic_fetch_add(p->tickets, run, __ATOMIC_RELAXED)) < p->jobs;) {
    const i32 end = sf_minimum_i32(first + run, p->jobs);
    for (i32 ticket = first; ticket < end; ticket++) do_job(p, ticket, end, scratch);
  }
}
