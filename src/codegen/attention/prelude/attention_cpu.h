/* attention_cpu.h: attention in float32 on a CPU. Vectors run along a tile's rows, so keys and
 * values are read one number at a time, wherever they lie, and the softmax never crosses lanes. */

#define VECTORS (SF_ROWS / SF_LANES)
#define LINES (VECTORS > 1 ? 6 : 8) /* whose sums are in registers together */
#define EACH(i, count) _Pragma("GCC unroll 8") for (i32 i = 0; i < (count); i++)

/* One number for each row. */
typedef struct {
  vf32 parts[VECTORS];
} line;

typedef struct {
  sf_job job;
  b8 has_clear_tile;
  vi32 heads[VECTORS], queries[VECTORS];
  line tops, totals, rescales;
} tile_rows;

/* to[j] = rescales * to[j] + the sum over i of from[j, i] * lines[i], or without `rescales` only
 * that sum. There is room in `to` for LINES too many. */
SF_INLINE void multiply(line *to, i32 count, const f32 *from, i64 line_stride, i64 depth_stride,
                        const line *lines, i32 depth, const line *rescales) {
  for (i32 first = 0; first < count; first += LINES) {
    vf32 sums[LINES][VECTORS];
    const f32 *starts[LINES];
    EACH(j, LINES) starts[j] = from + sf_minimum_i32(first + j, count - 1) * line_stride;
    EACH(j, LINES) EACH(v, VECTORS) sums[j][v] = SF_F32(0);
    for (i64 i = 0, at = 0; i < depth; i++, at += depth_stride) {
      vf32 own[VECTORS];
      EACH(v, VECTORS) own[v] = lines[i].parts[v];
      EACH(j, LINES) {
        const vf32 factor = SF_F32(starts[j][at]);
        EACH(v, VECTORS) sums[j][v] = sf_fma_vf32(factor, own[v], sums[j][v]);
      }
    }
    EACH(j, LINES) EACH(v, VECTORS) {
      vf32 *own = &to[first + j].parts[v];
      *own = rescales ? sf_fma_vf32(*own, rescales->parts[v], sums[j][v]) : sums[j][v];
    }
  }
}

/* Weights that would be subnormal are slow to multiply, and become 0. */
SF_INLINE vf32 weight_of(vf32 below) {
  const vb8 vanishes = below < -87.0f;
  return sf_zero_where(vanishes, sf_exp_vf32(sf_zero_where(vanishes, below)));
}

/* A NaN passes by the largest score, and shows in the total. */
SF_OUTLINE void weigh(const sf_attention_call *p, tile_rows *rows, line *scores, i32 first,
                      i32 count, b8 is_partial) {
  for (i32 v = 0; v < VECTORS; v++) {
    vf32 *own = &scores->parts[v], top = rows->tops.parts[v], total = SF_F32(0);
    sf_score_keys(p, rows->job.batch, rows->heads[v], rows->queries[v], first, count, own, VECTORS);
    if (is_partial)
      sf_mask_keys(p, rows->job.batch, rows->heads[v], rows->queries[v], first, count, own,
                   VECTORS);
    for (i32 i = 0; i < count; i++)
      top = sf_select_vf32(own[i * VECTORS] > top, own[i * VECTORS], top);
    const vf32 base = sf_zero_where(top == SF_MINUS_INFINITY, top);
    for (i32 i = 0; i < count; i++) total += own[i * VECTORS] = weight_of(own[i * VECTORS] - base);
    rows->rescales.parts[v] = weight_of(rows->tops.parts[v] - base);
    rows->totals.parts[v] = rows->totals.parts[v] * rows->rescales.parts[v] + total;
    rows->tops.parts[v] = top;
  }
}

SF_INLINE b8 is_unseen(const sf_attention_call *p, const tile_rows *rows, sf_tile tile, i32 key) {
  tile.keys[0] = tile.keys[1] = key;
  return sf_is_empty(p, tile, rows->has_clear_tile);
}

SF_INLINE void take_tile(const sf_attention_call *p, tile_rows *rows, i32 number,
                         const line *queries, line *scores, line *sums) {
  const sf_job job = rows->job;
  const sf_tile tile = sf_tile_at(p, job, number);
  if (sf_is_empty(p, tile, rows->has_clear_tile)) return;
  i32 first = tile.keys[0], last = tile.keys[1];
  while (first < last && is_unseen(p, rows, tile, first)) first++;
  while (first < last && is_unseen(p, rows, tile, last)) last--;
  const i32 count = last + 1 - first;
  for (i32 done = 0, run; done < count; done += run) {
    const sf_place_of_key place = sf_locate_key(p, SF_OF_KEYS, job.batch, first + done);
    run = sf_minimum_i32(place.run, count - done);
    multiply(scores + done, run, sf_key_at(p, SF_OF_KEYS, job.head, place), p->key.strides[2],
             p->key.strides[3], queries, p->width, 0);
  }
  weigh(p, rows, scores, first, count, !sf_bound_live(p, tile).low);
  for (i32 done = 0, run; done < count; done += run) {
    const sf_place_of_key place = sf_locate_key(p, SF_OF_VALUES, job.batch, first + done);
    run = sf_minimum_i32(place.run, count - done);
    multiply(sums, p->value_width, sf_key_at(p, SF_OF_VALUES, job.head, place), p->value.strides[3],
             p->value.strides[2], scores + done, run, &rows->rescales);
    EACH(v, VECTORS) rows->rescales.parts[v] = SF_F32(1);
  }
}

#define AT(x, row) (x)[(row) / SF_LANES][(row) % SF_LANES]

/* Rows beyond the edges repeat the last. */
SF_INLINE void do_job(const sf_attention_call *p, sf_job job, line *queries) {
  line *scores = queries + p->width, *sums = scores + SF_KEYS + LINES;
  tile_rows rows = {job, sf_has_clear_tile(p, job, 0, 1)};
  for (i32 row = 0; row < SF_ROWS; row++) {
    const i32 head = job.head + sf_minimum_i32(row / p->tile_queries, p->tile_heads - 1);
    const i32 query = sf_minimum_i32(job.query + row % p->tile_queries, p->queries - 1);
    const f32 *from = (f32 *)sf_row_of(&p->query, job.batch, head, query);
    AT(rows.heads, row) = head, AT(rows.queries, row) = query;
    AT(rows.tops.parts, row) = SF_MINUS_INFINITY;
    for (i64 i = 0; i < p->width; i++) ((f32 *)&queries[i])[row] = from[i * p->query.strides[3]];
  }
  __builtin_memset(sums, 0, sizeof *sums * (p->value_width + LINES));
  for (i32 tile = 0; tile < p->key_tiles; tile++) take_tile(p, &rows, tile, queries, scores, sums);
  for (i32 i = 0; i < p->value_width; i++) EACH(v, VECTORS) {
      const vf32 total = rows.totals.parts[v];
      sums[i].parts[v] =
          sf_select_vf32(total == 0, SF_F32(p->keys ? SF_BLIND : 0), sums[i].parts[v] / total);
    }
  for (i32 row = 0; row < p->tile_heads * p->tile_queries; row++) {
    if (job.query + row % p->tile_queries >= p->queries) continue;
    f32 *to = (f32 *)sf_row_of(&p->output, job.batch, AT(rows.heads, row), AT(rows.queries, row));
    for (i64 i = 0; i < p->value_width; i++) to[i * p->output.strides[3]] = ((f32 *)&sums[i])[row];
  }
}

SF_KERNEL void SF_ATTEND(const void *params, i64 first_block, i64 end_block, void *scratch) {
  const sf_attention_call *p = params;
  for (i32 job; (job = __atomic_fetch_add(p->tickets, 1, __ATOMIC_RELAXED)) < p->jobs;)
    do_job(p, sf_locate_job(p, job), scratch);
}

SF_KERNEL void SF_SUMMARISE(const void *params, i64 first_block, i64 end_block, void *scratch) {
  const sf_attention_call *p = params;
  for (i64 entry = first_block; entry < end_block; entry++)
    p->summaries[entry] = sf_summarise_share(p, entry, 0, 1);
}
