/* attention_tiles.h: what all of attention's loops share: jobs, tiles, and summarising them. */

#if SF_BLIND_GIVES_NAN
#define SF_BLIND sf_f32_bits_u32(0x7fc00000U)
#else
#define SF_BLIND 0.0f
#endif

/* Within a band the last queries come first, since under most masks they see the most keys. */
SF_INLINE sf_job sf_locate_job(const sf_attention_call *p, u32 number) {
  const u32 head_tiles = (u32)p->heads / p->tile_heads, split = number % p->splits;
  number /= p->splits;
  const u32 first = number / (p->band * p->query_tiles) * p->band;
  const u32 band = sf_minimum_i32(p->band, p->batch * head_tiles - first);
  number -= first * p->query_tiles;
  const u32 own = first + number % band;
  sf_job job = {(i32)(own / head_tiles), (i32)(own % head_tiles * p->tile_heads),
                (i32)((p->query_tiles - 1 - number / band) * p->tile_queries), (i32)split};
  return job;
}

SF_INLINE sf_tile sf_tile_at(const sf_attention_call *p, sf_job job, i32 key_tile) {
  const i32 key = key_tile * SF_KEYS;
  sf_tile tile = {job.batch,
                  job.head,
                  {job.query, sf_minimum_i32(job.query + p->tile_queries, p->queries) - 1},
                  {key, sf_minimum_i32(key + SF_KEYS, p->keys) - 1},
                  (i32)((u32)job.query / p->tile_queries),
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
    for (i32 first = member; first < count; first += 4 * team) {
      SF_UNROLL
      for (i32 i = first; i < first + 4 * team; i += team) {
        const i64 value = sf_summarised(p, number, job.batch, head,
                                        sf_minimum_i32(query + i / keys, tile.queries[1]),
                                        sf_minimum_i32(tile.keys[0] + i % keys, tile.keys[1]));
        found = sf_either(found, sf_between(value, value));
      }
    }
  }
  return found;
}
