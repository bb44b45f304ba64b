/* attention_cpu_decoding.h: one query for each of a few heads, which would leave most lanes idle.
 *
 * Its two multiplications have their lanes along the width instead. Keys and values are read only
 * once, so the next tile's are prefetched meanwhile. */

enum { OWN_HEADS = 3, OWN_KEYS = 4, OWN_VECTORS = 4, MOST_HEADS = SF_LANES / 4 * OWN_HEADS };

SF_INLINE b8 is_decoding(const sf_attention_call *p) {
  return SF_VECTORS == 1 && p->queries == 1 && p->tile_heads <= MOST_HEADS &&
         (p->width | p->value_width) % SF_LANES == 0 && p->query.strides[3] == 1 &&
         p->key.strides[3] == 1 && p->value.strides[3] == 1;
}

/* Keys, and values `gap` bytes on: two streams get more of the bandwidth than one. */
typedef struct {
  const char *row;
  i64 offset, gap, pitch, row_bytes, bytes_a_step;
} streams;

SF_INLINE streams streams_from(const sf_attention_call *p, sf_job job, i32 key) {
  const i32 passes = (p->tile_heads + OWN_HEADS - 1) / OWN_HEADS;
  const char *rows[2];
  key = sf_minimum_i32(key, p->keys - 1);
  EACH(i, 2) rows[i] = (char *)sf_key_at(p, i, job.head, sf_locate_key(p, i, job.batch, key));
  return (streams){.row = rows[0],
                   .gap = rows[1] - rows[0],
                   .pitch = p->key.strides[2] * sizeof(f32),
                   .row_bytes = p->width * sizeof(f32),
                   .bytes_a_step = (2 * sizeof(vf32) + passes - 1) / passes};
}

SF_INLINE void fetch_ahead(streams *ahead) {
  EACH(n, (SF_LANES + 7) / 8) {
    const char *place = ahead->row + ahead->offset + n * 64;
    __builtin_prefetch(place), __builtin_prefetch(place + ahead->gap);
  }
  if ((ahead->offset += ahead->bytes_a_step) >= ahead->row_bytes)
    ahead->offset = 0, ahead->row += ahead->pitch;
}

/* Lane k has the sum of all the lanes of vector k % 4. */
SF_INLINE vf32 sums_of_four(vf32 *four) {
  EACH(step, 2) EACH(i, 2 >> step) {
    const vb8 is_late = (sf_lane_numbers_vi32() & 1 << step) != 0;
    const vf32 early = four[2 * i], late = four[2 * i + 1];
    four[i] = sf_select_vf32(is_late, late, early) +
              sf_swap_lanes_vf32(sf_select_vf32(is_late, early, late), 1 << step);
  }
  EACH(step, __builtin_ctz(SF_LANES / 4)) *four += sf_swap_lanes_vf32(*four, 4 << step);
  return *four;
}

/* From `count` numbers for each head to lines, whose other rows repeat the last head. */
SF_INLINE void turn_to_lines(const sf_attention_call *p, f32 *from, i64 pitch, i32 count,
                             line *to) {
  f32 *rows[SF_ROWS];
  for (i32 row = 0; row < SF_ROWS; row++)
    rows[row] = from + sf_minimum_i32(row, p->tile_heads - 1) * pitch;
  load_lines(to, count, rows, 1);
}

enum { DOTS_PITCH = SF_KEYS + SF_LANES };

/* Volatile, or else GCC loads it again for each use. */
typedef const volatile vf32 loaded_once __attribute__((aligned(1)));

SF_OUTLINE void dot_keys(const sf_attention_call *restrict p, sf_job job, const f32 *keys,
                         i32 count, f32 *restrict to, streams *restrict given) {
  const f32 *const queries = (const f32 *)sf_row_of(&p->query, job.batch, job.head, 0);
  const i64 head_stride = p->query.strides[1];
  const i32 last_head = p->tile_heads - 1;
  streams ahead = *given;
  for (i32 key = 0; key < count; key += OWN_KEYS)
    for (i32 head = 0; head <= last_head; head += OWN_HEADS) {
      vf32 sums[OWN_HEADS][OWN_KEYS] = {0};
      const f32 *left[OWN_HEADS], *right[OWN_KEYS];
      EACH(h, OWN_HEADS) left[h] = queries + sf_minimum_i32(head + h, last_head) * head_stride;
      EACH(k, OWN_KEYS) right[k] = keys + sf_minimum_i32(key + k, count - 1) * p->key.strides[2];
      for (i64 i = 0; i < p->width; i += SF_LANES) {
        vf32 parts[OWN_HEADS];
        fetch_ahead(&ahead);
        EACH(h, OWN_HEADS) parts[h] = *(loaded_once *)(left[h] + i);
        EACH(k, OWN_KEYS) {
          const vf32 own = sf_load_vf32(right[k] + i);
          EACH(h, OWN_HEADS) sums[h][k] = sf_fma_vf32(own, parts[h], sums[h][k]);
        }
      }
      EACH(h, OWN_HEADS) sf_store_vf32(to + (head + h) * DOTS_PITCH + key, sums_of_four(sums[h]));
    }
  *given = ahead;
}

SF_INLINE void dot_each_key(const sf_attention_call *p, sf_job job, sf_keys keys, line *to,
                            streams *ahead) {
  f32 dots[MOST_HEADS * DOTS_PITCH];
  for (i32 done = 0, run; done < keys.count; done += run) {
    const sf_place_of_key place = sf_locate_key(p, SF_OF_KEYS, job.batch, keys.first + done);
    run = sf_minimum_i32(place.run, keys.count - done);
    dot_keys(p, job, sf_key_at(p, SF_OF_KEYS, job.head, place), run, dots + done, ahead);
  }
  turn_to_lines(p, dots, DOTS_PITCH, keys.count, to);
}

/* As `multiply`, for the values. */
SF_OUTLINE void add_values(const sf_attention_call *restrict p, const f32 *values, i32 count,
                           const line *weights, const line *rescales, line *restrict to,
                           streams *restrict given) {
  const i32 width = p->value_width, last = width - SF_LANES;
  streams ahead = *given;
  for (i32 first = 0; first < width; first += OWN_VECTORS * SF_LANES) {
    vf32 kept[MOST_HEADS][OWN_VECTORS];
    for (i32 head = 0; head < p->tile_heads; head += OWN_HEADS) {
      vf32 sums[OWN_HEADS][OWN_VECTORS] = {0};
      const f32 *right[OWN_VECTORS];
      EACH(v, OWN_VECTORS) right[v] = values + sf_minimum_i32(first + v * SF_LANES, last);
      for (i64 key = 0, at = 0; key < count; key++, at += p->value.strides[2]) {
        vf32 left[OWN_HEADS];
        fetch_ahead(&ahead);
        EACH(h, OWN_HEADS) left[h] = SF_F32(((const f32 *)&weights[key])[head + h]);
        EACH(v, OWN_VECTORS) {
          const vf32 own = sf_load_vf32(right[v] + at);
          EACH(h, OWN_HEADS) sums[h][v] = sf_fma_vf32(own, left[h], sums[h][v]);
        }
      }
      EACH(h, OWN_HEADS) EACH(v, OWN_VECTORS) kept[head + h][v] = sums[h][v];
    }
    line added[OWN_VECTORS * SF_LANES];
    const i32 columns = sf_minimum_i32(width - first, OWN_VECTORS * SF_LANES);
    turn_to_lines(p, (f32 *)kept, OWN_VECTORS * SF_LANES, columns, added);
    for (i32 i = 0; i < columns; i++)
      *to[first + i].parts = sf_fma_vf32(*to[first + i].parts, *rescales->parts, *added[i].parts);
  }
  *given = ahead;
}
