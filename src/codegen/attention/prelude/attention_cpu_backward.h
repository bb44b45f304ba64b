/* attention_cpu_backward.h: the backward pass in float32 on a CPU.
 *
 * A tile of rows keeps its products and weights for all the keys that it sees. So it can repeat the
 * softmax, and multiplies nothing twice. */

enum { WHOLE, OVER_KEYS, OVER_QUERIES };

/* One that has no function has the terms of the one before. */
static const struct {
  sf_keys_function *terms;
  i32 form;
} gradients[] = {SF_GRADIENTS};

#define GRADIENTS (i32)(sizeof gradients / sizeof *gradients)

typedef struct {
  const sf_training_call *all;
  tile_rows rows;
  line *queries, *terms, *output_gradients;
  i32 run_count;
  sf_keys *runs;
  line *products, *second_products, *weights; /* the runs lie end to end */
  /* Over the keys, a line for each column. Over the queries, a line runs along a slab of SF_ROWS
   * columns instead: each slab has one for each row of the matrix, and then one for each key. */
  line *sums[GRADIENTS];
  line ones;
} block;

SF_INLINE i32 slabs_in(i32 width) { return (width + SF_ROWS - 1) / SF_ROWS; }

SF_INLINE line *slab_of(const block *b, i32 number, i32 slab) {
  return b->sums[number] + slab * (i64)(SF_ROWS + b->all->call.keys);
}

SF_INLINE sf_keys part_of(sf_keys keys, i32 v) {
  return (sf_keys){keys.first, keys.count, keys.products + v, keys.second_products + v,
                   keys.weights + v};
}

SF_INLINE void find_scores(block *b, i32 skipping) {
  const sf_attention_call *p = &b->all->call;
  EACH(v, SF_VECTORS) b->rows.vectors[v].top = SF_F32(SF_MINUS_INFINITY);
  b->run_count = 0;
  for (i32 number = 0, used = 0; number < p->key_tiles; number++) {
    const sf_tile tile = sf_tile_at(p, b->rows.job, number);
    sf_keys keys = keys_in(p, tile, skipping);
    if (!keys.count) continue;
    keys.products = b->products[used].parts;
    keys.second_products = b->second_products[used].parts;
    keys.weights = b->weights[used].parts;
    multiply_by_each(p, SF_OF_KEYS, &b->rows, keys, b->queries, b->products + used);
    for (i32 v = 0; v < SF_VECTORS; v++)
      b->rows.vectors[v].top = score_rows(p, &b->rows.vectors[v], part_of(keys, v),
                                          !sf_bound_live(p, tile).low, &b->weights[used].parts[v]);
    b->runs[b->run_count++] = keys;
    used += keys.count;
  }
}

/* Tells whether all the totals are numbers. */
SF_INLINE b8 find_weights(block *b) {
  b8 are_numbers = 1;
  for (i32 v = 0; v < SF_VECTORS; v++) {
    sf_rows *rows = &b->rows.vectors[v];
    const vb8 is_blind = rows->top == SF_MINUS_INFINITY;
    const vf32 base = sf_select_vf32(is_blind, SF_F32(SF_BLIND), rows->top);
    rows->total = base - base;
    for (i32 i = 0; i < b->run_count; i++)
      rows->total += weigh_below(base, (vf32 *)b->runs[i].weights + v, b->runs[i].count);
    rows->top += rows->total - rows->total; /* a NaN may have passed it by */
    are_numbers &= !sf_any(rows->total != rows->total);
  }
  return are_numbers;
}

/* A row whose total is NaN has that weight for every key, masked or not. */
SF_INLINE void repeat_softmax(block *b) {
  for (i32 skipping = FIRST_SKIPPING;; skipping++) {
    find_scores(b, skipping);
    if (skipping == SKIPS_FAINT && !has_moderate_tops(&b->rows)) continue;
    if (find_weights(b) || skipping == SKIPS_NONE) return;
  }
}

SF_INLINE void find_row_sums(block *b) {
  const sf_attention_call *p = &b->all->call;
  EACH(v, SF_VECTORS) b->rows.vectors[v].row_sum = SF_F32(0);
  for (i32 i = 0; i < b->run_count; i++) {
    const sf_keys keys = b->runs[i];
    multiply_by_each(p, SF_OF_VALUES, &b->rows, keys, b->output_gradients,
                     (line *)keys.second_products);
    for (i32 v = 0; v < SF_VECTORS; v++) {
      sf_summed_keys(p, &b->rows.vectors[v], part_of(keys, v), &b->terms->parts[v]);
      b->rows.vectors[v].row_sum += sum_of(&b->terms->parts[v], keys.count);
    }
  }
}

SF_INLINE i32 rows_in(const block *b) {
  return sf_minimum_i32(b->all->call.tile_queries, b->all->call.queries - b->rows.job.query);
}

SF_INLINE const f32 *matrix_row(const block *b, i32 number, i32 row) {
  const sf_attention_gradient *own = &b->all->gradients[number];
  return (f32 *)sf_row_of(&own->matrix, b->rows.job.batch, b->rows.job.head / own->group, row);
}

SF_OUTLINE void start_gradient(const block *b, i32 number) {
  const sf_attention_gradient *own = &b->all->gradients[number];
  const sf_job job = b->rows.job;
  const i64 stride = own->matrix.strides[3];
  if (gradients[number].form == OVER_KEYS)
    __builtin_memset(b->sums[number], 0, sizeof(line) * own->width);
  for (i32 row = 0; gradients[number].form == WHOLE && row < rows_in(b); row++)
    __builtin_memset(sf_row_of(&own->result, job.batch, job.head, job.query + row), 0,
                     sizeof(f32) * b->all->call.keys);
  for (i32 row = 0; gradients[number].form == OVER_QUERIES && row < rows_in(b); row++)
    for (i32 column = 0; column < own->width; column += SF_ROWS) {
      const f32 *from = matrix_row(b, number, job.query + row) + column * stride;
      line *to = slab_of(b, number, column / SF_ROWS) + row;
      if (stride == 1 && column + SF_ROWS <= own->width)
        EACH(v, SF_VECTORS) to->parts[v] = sf_load_vf32(from + v * SF_LANES);
      else
        for (i32 i = 0; i < sf_minimum_i32(own->width - column, SF_ROWS); i++)
          ((f32 *)to)[i] = from[i * stride];
    }
}

SF_INLINE void add_terms(block *b, i32 number, sf_keys keys) {
  const sf_attention_gradient *own = &b->all->gradients[number];
  if (gradients[number].form == WHOLE) {
    store_rows(b->terms, keys.count, &own->result, &b->rows, keys.first);
  } else if (gradients[number].form == OVER_KEYS) {
    const factors from = {matrix_row(b, number, keys.first), own->matrix.strides[3],
                          own->matrix.strides[2]};
    multiply(b->sums[number], own->width, from, b->terms, keys.count, &b->ones, &b->rows.ahead);
  } else {
    for (i32 slab = 0; slab < slabs_in(own->width); slab++) {
      line *lines = slab_of(b, number, slab);
      multiply(lines + SF_ROWS + keys.first, keys.count, (factors){(f32 *)b->terms, SF_ROWS, 1},
               lines, rows_in(b), &b->ones, &b->rows.ahead);
    }
  }
}

#define EACH_WANTED(b, number) EACH(number, GRADIENTS) if ((b)->all->gradients[number].result.data)

SF_INLINE void take_rows(block *b, sf_job job) {
  const sf_attention_call *p = &b->all->call;
  place_rows(p, job, &b->rows);
  load_rows(b->queries, p->width, &p->query, &b->rows);
  load_rows(b->output_gradients, p->value_width, &b->all->output_gradient, &b->rows);
  repeat_softmax(b);
  find_row_sums(b);
  EACH_WANTED(b, number) start_gradient(b, number);
  for (i32 i = 0; i < b->run_count; i++) EACH(number, GRADIENTS) {
      for (i32 v = 0; gradients[number].terms && v < SF_VECTORS; v++)
        gradients[number].terms(p, &b->rows.vectors[v], part_of(b->runs[i], v),
                                &b->terms->parts[v]);
      if (b->all->gradients[number].result.data) add_terms(b, number, b->runs[i]);
    }
  EACH_WANTED(b, number) if (gradients[number].form == OVER_KEYS) {
    const sf_attention_gradient *own = &b->all->gradients[number];
    store_rows(b->sums[number], own->width, &own->result, &b->rows, 0);
  }
}

/* A head's first job stores its sums, and the others add theirs. The result's rows are contiguous.
 */
SF_OUTLINE void hand_in_sums(const block *b, i32 number, sf_job job) {
  const sf_attention_gradient *own = &b->all->gradients[number];
  for (i32 key = 0; key < b->all->call.keys; key++) {
    f32 *to = (f32 *)sf_row_of(&own->result, job.batch, job.head, key);
    for (i32 column = 0; column < own->width; column += SF_LANES) {
      vf32 sum =
          slab_of(b, number, column / SF_ROWS)[SF_ROWS + key].parts[column / SF_LANES % SF_VECTORS];
      if (column + SF_LANES <= own->width) {
        sf_store_vf32(to + column, job.split ? sum + sf_load_vf32(to + column) : sum);
        continue;
      }
      for (i32 i = column; i < own->width; i++) to[i] = sum[i - column] + (job.split ? to[i] : 0);
    }
  }
}

SF_INLINE void do_job(block *b, i32 ticket) {
  const sf_attention_call *p = &b->all->call;
  const i32 head = ticket / p->splits;
  sf_job job = {head / p->heads, head % p->heads, 0, ticket % p->splits};
  EACH_WANTED(b, number)
  if (gradients[number].form == OVER_QUERIES)
    __builtin_memset(b->sums[number], 0,
                     (char *)slab_of(b, number, slabs_in(b->all->gradients[number].width)) -
                         (char *)b->sums[number]);
  for (i32 tile = job.split; tile < p->query_tiles; tile += p->splits) {
    job.query = tile * p->tile_queries;
    take_rows(b, job);
  }
  /* The job before has a lower ticket, so it is under way. */
  while (job.split && __atomic_load_n(&b->all->turns[head], __ATOMIC_ACQUIRE) < job.split) {
  }
  EACH_WANTED(b, number) if (gradients[number].form == OVER_QUERIES) hand_in_sums(b, number, job);
  if (p->splits > 1) __atomic_store_n(&b->all->turns[head], job.split + 1, __ATOMIC_RELEASE);
}

SF_KERNEL void SF_ATTEND(const void *params, i64 first_block, i64 end_block, void *scratch) {
  const sf_attention_call *p = params;
  block b = {.all = params, .queries = scratch};
  b.terms = b.queries + p->width;
  b.output_gradients = b.terms + SF_KEYS;
  EACH(v, SF_VECTORS) b.ones.parts[v] = SF_F32(1);
  b.products = (line *)(p->partials + first_block * b.all->block_floats);
  b.second_products = b.products + p->keys;
  b.weights = b.second_products + p->keys;
  b.runs = (sf_keys *)(b.weights + p->keys);
  _Static_assert(sizeof(sf_keys) <= 2 * sizeof(line), "a run has the room of two lines");
  line *next = b.weights + p->keys + 2 * p->key_tiles;
  EACH(number, GRADIENTS) {
    const i32 width = b.all->gradients[number].width;
    b.sums[number] = next;
    next = gradients[number].form == OVER_QUERIES ? slab_of(&b, number, slabs_in(width))
                                                  : next + width;
  }
  for (i32 ticket; (ticket = __atomic_fetch_add(p->tickets, 1, __ATOMIC_RELAXED)) < p->jobs;)
    do_job(&b, ticket);
}
