/* attention_cpu_rows.h: what both passes do with a tile of rows on a CPU. */

/* Which keys are left out. Faint ones have no weight if each row's top turns out to be moderate. */
enum { SKIPS_FAINT, SKIPS_MASKED, SKIPS_NONE };
#define FIRST_SKIPPING (SF_HAS_FAINT ? SKIPS_FAINT : SKIPS_MASKED)
#define MOST_MODERATE 1e8f

typedef struct {
  sf_job job;
  sf_rows vectors[SF_VECTORS];
  lookahead ahead;
} tile_rows;

/* Rows beyond the edges repeat the last. */
SF_INLINE void place_rows(const sf_attention_call *p, sf_job job, tile_rows *rows) {
  rows->job = job;
  for (i32 row = 0, head = 0, query = 0; row < SF_ROWS; row++) {
    sf_rows *own = &rows->vectors[row / SF_LANES];
    own->batch = job.batch;
    own->head[row % SF_LANES] = job.head + sf_minimum_i32(head, p->tile_heads - 1);
    own->query[row % SF_LANES] = sf_minimum_i32(job.query + query, p->queries - 1);
    if (++query == p->tile_queries) query = 0, head++;
  }
}

SF_OUTLINE void find_rows(const sf_attention_tensor *x, const tile_rows *rows, i32 column,
                          f32 **out_rows) {
  for (i32 row = 0; row < SF_ROWS; row++) {
    const sf_rows *own = &rows->vectors[row / SF_LANES];
    out_rows[row] =
        (f32 *)sf_row_of(x, own->batch, own->head[row % SF_LANES], own->query[row % SF_LANES]) +
        column * x->strides[3];
  }
}

SF_INLINE void load_rows(line *to, i32 width, const sf_attention_tensor *x, const tile_rows *rows) {
  f32 *starts[SF_ROWS];
  find_rows(x, rows, 0, starts);
  load_lines(to, width, starts, x->strides[3]);
}

SF_INLINE void store_rows(const line *from, i32 width, const sf_attention_tensor *x,
                          const tile_rows *rows, i32 column) {
  f32 *starts[SF_ROWS];
  if (!x->data) return;
  find_rows(x, rows, column, starts);
  store_lines(from, width, starts, x->strides[3]);
}

SF_INLINE b8 is_unseen(const sf_attention_call *p, sf_tile tile, i32 skipping, i32 key) {
  tile.keys[0] = tile.keys[1] = key;
  return sf_is_empty(p, tile, skipping == SKIPS_FAINT);
}

/* The part of a tile that has to be computed, which may be empty. */
SF_INLINE sf_keys keys_in(const sf_attention_call *p, sf_tile tile, i32 skipping) {
  i32 first = tile.keys[0], last = tile.keys[1];
  if (skipping != SKIPS_NONE) {
    if (sf_is_empty(p, tile, skipping == SKIPS_FAINT)) return (sf_keys){first};
    while (first < last && is_unseen(p, tile, skipping, first)) first++;
    while (first < last && is_unseen(p, tile, skipping, last)) last--;
  }
  return (sf_keys){first, last + 1 - first};
}

/* The products of lines with the keys or the values. */
SF_INLINE void multiply_by_each(const sf_attention_call *p, i32 which, tile_rows *rows,
                                sf_keys keys, const line *lines, line *to) {
  const sf_job job = rows->job;
  const i64 *strides = which == SF_OF_KEYS ? p->key.strides : p->value.strides;
  for (i32 done = 0, run; done < keys.count; done += run) {
    const sf_place_of_key place = sf_locate_key(p, which, job.batch, keys.first + done);
    const factors from = {sf_key_at(p, which, job.head, place), strides[2], strides[3]};
    run = sf_minimum_i32(place.run, keys.count - done);
    multiply(to + done, run, from, lines, which == SF_OF_KEYS ? p->width : p->value_width, 0,
             &rows->ahead);
  }
}

/* Gives the rows' top, with these scores. They may take the place of the products. */
SF_OUTLINE vf32 score_rows(const sf_attention_call *p, const sf_rows *rows, sf_keys keys,
                           b8 is_partial, vf32 *scores) {
  sf_score_keys(p, rows, keys, scores);
  if (is_partial) sf_mask_keys(p, rows, keys, scores);
  return raised_top(rows->top, scores, keys.count);
}

SF_INLINE b8 has_moderate_tops(const tile_rows *rows) {
  b8 holds = 1;
  EACH(v, SF_VECTORS) holds &= !sf_any(~(sf_abs_vf32(rows->vectors[v].top) < MOST_MODERATE));
  return holds;
}

SF_KERNEL void SF_SUMMARISE(const void *params, i64 first_block, i64 end_block, void *scratch) {
  const sf_attention_call *p = params;
  for (i64 entry = first_block; entry < end_block; entry++)
    p->summaries[entry] = sf_summarise_share(p, entry, 0, 1);
}
