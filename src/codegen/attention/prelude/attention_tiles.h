/* attention_tiles.h: what all of attention's loops share: jobs, tiles, and summarising them. */

#if SF_BLIND_GIVES_NAN
#define SF_BLIND sf_f32_bits_u32(0x7fc00000U)
#else
#define SF_BLIND 0.0f
#endif

SF_INLINE i32 sf_quotient(u32 number, sf_attention_divisor by) {
  return (u64)number * by.factor >> by.shift;
}

/* For jobs of this many tiles along the queries. Within a band the last queries come first, since
 * under most masks they see the most keys. */
SF_INLINE sf_job sf_locate_job(const sf_attention_call *p, i32 number, i32 tiles) {
  const i32 whole = sf_quotient(number, p->by.splits);
  const i32 first = sf_quotient(whole, p->by.band_jobs) * p->band;
  const i32 band = sf_minimum_i32(p->band, p->batch * p->head_tiles - first);
  const i32 place = whole - first * p->query_jobs;
  const i32 later = sf_quotient(place, band < p->band ? p->by.bands[1] : p->by.bands[0]);
  const i32 own = first + place - later * band, batch = sf_quotient(own, p->by.head_tiles);
  sf_job job = {batch, (own - batch * p->head_tiles) * p->tile_heads,
                (p->query_jobs - 1 - later) * tiles * p->tile_queries, number - whole * p->splits};
  return job;
}

SF_INLINE sf_tile sf_tile_at(const sf_attention_call *p, sf_job job, i32 key_tile) {
  const i32 key = key_tile * SF_KEYS;
  sf_tile tile = {job.batch,
                  job.head,
                  {job.query, sf_minimum_i32(job.query + p->tile_queries, p->queries) - 1},
                  {key, sf_minimum_i32(key + SF_KEYS, p->keys) - 1},
                  sf_quotient(job.query, p->by.tile_queries),
                  key_tile};
  return tile;
}

/* Whether every `step`th tile from `first` on includes one whose scores are all clear. */
SF_INLINE b8 sf_has_clear_tile(const sf_attention_call *p, sf_job job, i32 first, i32 step) {
  for (i32 tile = first; SF_HAS_FAINT && tile < p->key_tiles; tile += step)
    if (sf_bound_clear(p, sf_tile_at(p, job, tile)).low) return 1;
  return 0;
}

SF_INLINE b8 sf_is_empty(const sf_attention_call *p, sf_tile tile, b8 has_clear_tile) {
  return !(has_clear_tile ? sf_bound_clear(p, tile) : sf_bound_live(p, tile)).high;
}

SF_INLINE char *sf_row_of(const sf_attention_tensor *x, i32 batch, i32 head, i32 row) {
  return x->data + (batch * x->strides[0] + head * x->strides[1] + row * x->strides[2]) *
                       (i64)sizeof(sf_operand);
}

SF_INLINE f32 *sf_number_of(const sf_attention_tensor *x, i32 batch, i32 head, i32 row) {
  return (f32 *)x->data + batch * x->strides[0] + head * x->strides[1] + row * x->strides[2];
}

/* For a GPU. The top lacks any factor that is left to the exponential. */
SF_INLINE void sf_store_log_sum_exp(const sf_attention_call *p, i32 batch, i32 head, i32 query,
                                    f32 top, f32 total) {
  if (!p->log_sum_exp.data) return;
  const f32 large = total == 0 ? p->blind_log_sum_exp : top * p->factor;
  const f32 small = total == 0 ? 0 : sf_log_f32(total);
  *sf_number_of(&p->log_sum_exp, batch, head, query) = p->log_total.data ? large : large + small;
  if (p->log_total.data) *sf_number_of(&p->log_total, batch, head, query) = small;
}

/* For a GPU: a row's total with the weight of its sink, which like a key is NaN if it is infinite.
 */
#if SF_HAS_SINK && SF_IS_ON_GPU
SF_INLINE f32 sf_with_sink(const sf_attention_call *p, i32 batch, i32 head, i32 query, f32 top,
                           f32 total) {
  const f32 sink = sf_sink(p, batch, head, query, 0);
  if (sink == SF_MINUS_INFINITY) return total;
  return (sink - sink) + (total == 0 ? 1 : total + sf_exp_f32(sink - top * p->factor));
}
#else
#define sf_with_sink(p, batch, head, query, top, total) (total)
#endif

enum { SF_OF_KEYS, SF_OF_VALUES };

/* Where a key or value lies along the first and third axes, and how many follow it there. */
typedef struct {
  i32 outer, row, run;
} sf_place_of_key;

SF_INLINE sf_place_of_key sf_locate_key(const sf_attention_call *p, i32 which, i32 batch, u32 key) {
  const sf_attention_pages *pages = &p->pages[which];
  sf_place_of_key place = {batch, (i32)key, (i32)(p->keys - key)};
  if (!SF_IS_PAGED) return place;
  place.outer = pages->table[batch * pages->strides[0] + key / pages->rows * pages->strides[1]];
  place.row = key % pages->rows;
  place.run = pages->rows - place.row;
  return place;
}

SF_INLINE const sf_operand *sf_key_at(const sf_attention_call *p, i32 which, i32 head,
                                      sf_place_of_key place) {
  return (const sf_operand *)sf_row_of(which ? &p->value : &p->key, place.outer,
                                       head / (which ? p->value_group : p->key_group), place.row);
}

/* Takes the next index of a table, or 0 along an axis that it lacks. */
SF_INLINE i32 sf_take_index(u32 *place, b8 has_axis, u32 size) {
  if (!has_axis) return 0;
  const u32 index = *place % size;
  *place /= size;
  return index;
}

/* The bounds of one of `team` threads' share of the elements behind an entry. */
SF_INLINE sf_bounds sf_summarise_share(const sf_attention_call *p, i64 entry, i32 member,
                                       i32 team) {
  sf_bounds found = sf_between(SF_MOST, SF_LEAST);
  SF_UNROLL
  for (i32 number = 0; number < SF_SUMMARIES; number++) {
    if (entry < p->summary_starts[number] || entry >= p->summary_starts[number + 1]) continue;
    const i32 axes = SF_SUMMARY_AXES >> 4 * number;
    u32 place = entry - p->summary_starts[number];
    const i32 key_tile = sf_take_index(&place, axes & 8, p->key_tiles);
    const i32 query = sf_take_index(&place, axes & 4, p->query_tiles) * p->tile_queries;
    const i32 head = sf_take_index(&place, axes & 2, p->heads);
    const sf_job job = {(i32)place, head, query, 0};
    const sf_tile tile = sf_tile_at(p, job, key_tile);
    const i32 keys = axes & 8 ? SF_KEYS : 1, count = axes & 4 ? keys * p->tile_queries : keys;
    const i32 together = SF_IS_ON_GPU && (axes & 12) == 12 ? 16 * team : 4 * team;
    for (i32 first = member; first < count; first += together) {
      SF_UNROLL
      for (i32 i = first; i < first + together; i += team) {
        const i64 value = sf_summarised(p, number, job.batch, head,
                                        sf_minimum_i32(query + i / keys, tile.queries[1]),
                                        sf_minimum_i32(tile.keys[0] + i % keys, tile.keys[1]));
        found = sf_either(found, sf_between(value, value));
      }
    }
  }
  return found;
}
