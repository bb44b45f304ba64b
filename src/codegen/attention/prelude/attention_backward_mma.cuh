/* attention_backward_mma.cuh: the backward pass on a GPU, with mma.sync, at any width and strides.
 *
 * A block owns a tile of queries or of keys, and takes it past the tiles of the other kind. It
 * gives one slab of columns of one gradient, so nothing is added across blocks. */

#define SLAB SF_BACKWARD_SLAB
#define PITCH (2 * SLAB + 16) /* bytes, so that eight rows share no bank */
#define SCORES (SF_KEYS / 2)  /* in a thread */

/* A thread has two of the rows that the block owns, 8 apart, and two of each 8 columns. */
#define ROW_OF(k) (SF_THREAD_X / 32 * 16 + LANE / 4 + (k) / 2 % 2 * 8)
#define COLUMN_OF(k) ((k) / 4 * 8 + LANE % 4 * 2 + (k) % 2)

/* Shared memory has the block's own rows for each of the two products, and then other rows. */
enum { OF_SCORES, OF_GRADIENTS, OTHERS };
#define PANEL(number) ((number)*SF_ROWS * PITCH)

/* Up to a tile's rows of a matrix. */
typedef struct {
  const sf_operand *first;
  i64 row_stride, stride;
  i32 count, width;
} panel;

SF_INLINE panel panel_of(const sf_attention_tensor *x, i32 batch, i32 head, const i32 *rows,
                         i32 width) {
  const panel made = {(const sf_operand *)sf_row_of(x, batch, head, rows[0]), x->strides[2],
                      x->strides[3], rows[1] + 1 - rows[0], width};
  return made;
}

/* One slab of it, filled up with zeros. */
SF_INLINE void start_copy(u32 place, panel from, i32 first_column) {
  const b8 is_aligned = from.stride == 1 && from.row_stride % 8 == 0 && (u64)from.first % 16 == 0;
  SF_KEEP_LOOP
  for (i32 piece = SF_THREAD_X; piece < SF_ROWS * SLAB / 8; piece += 2 * SF_ROWS) {
    const i32 row = piece / (SLAB / 8), column = first_column + piece % (SLAB / 8) * 8;
    const i32 count =
        row < from.count ? sf_maximum_i32(sf_minimum_i32(from.width - column, 8), 0) : 0;
    const sf_operand *source =
        from.first + (count ? row * from.row_stride + column * from.stride : 0);
    const u32 to = place + row * PITCH + piece % (SLAB / 8) * 16;
    if (is_aligned && count)
      sf_copy_piece(to, (const char *)source, 2 * count);
    else
      SF_EACH(8)
    ((sf_operand *)(SF_SHARED_MEMORY + to))[k] = k < count ? source[k * from.stride] : 0;
  }
}

SF_INLINE void await_copies() {
  sf_end_copy_group();
  SF_AWAIT_COPIES(0);
  sf_barrier();
}

typedef struct {
  const sf_training_call *all;
  sf_tile tile;
  const plan *queries;
  sf_truth is_held[2]; /* the block's own rows for a product are all in shared memory */
} block;

/* The queries times the keys, or the output's gradient times the values. */
SF_INLINE void multiply(block *b, const b8 owns_keys, const i32 which, f32 *products) {
  const sf_attention_call *p = &b->all->call;
  const sf_tile tile = b->tile;
  const i32 width = which ? p->value_width : p->width;
  const panel left = panel_of(which ? &b->all->output_gradient : &p->query, tile.batch, tile.head,
                              tile.queries, width);
  const panel right =
      panel_of(which ? &p->value : &p->key, tile.batch,
               tile.head / (which ? p->value_group : p->key_group), tile.keys, width);
  const u32 own_place = PANEL(which) + (SF_THREAD_X / 32 * 16 + LANE % 16) * PITCH + LANE / 16 * 16;
  const u32 other_place = PANEL(OTHERS) + (LANE / 16 * 8 + LANE % 8) * PITCH + LANE / 8 % 2 * 16;
  SF_EACH(SCORES) products[k] = 0;
  SF_KEEP_LOOP
  for (i32 first = 0; first < width; first += SLAB) {
    sf_barrier();
    if (!b->is_held[which]) start_copy(PANEL(which), owns_keys ? right : left, first);
    start_copy(PANEL(OTHERS), owns_keys ? left : right, first);
    await_copies();
    SF_KEEP_LOOP
    for (i32 depth = 0; depth < sf_minimum_i32(width - first, SLAB); depth += 16) {
      u32 own[4], others[4];
      sf_load_matrices(own, own_place + 2 * depth, 0);
      SF_EACH(SF_KEYS / 16) {
        sf_load_matrices(others, other_place + 16 * k * PITCH + 2 * depth, 0);
        SF_MMA_STEP(products + 8 * k, own, others);
        SF_MMA_STEP(products + 8 * k + 4, own, others + 2);
      }
    }
  }
  b->is_held[which] = width <= SLAB;
}

/* Moves to a tile of the kind that the block does not own. False if that is empty. */
SF_INLINE b8 move_to(block *b, const b8 owns_keys, i32 number) {
  const sf_attention_call *p = &b->all->call;
  const sf_job job = {b->tile.batch, b->tile.head,
                      owns_keys ? number * p->tile_queries : b->tile.queries[0], 0};
  b->tile = sf_tile_at(p, job, owns_keys ? b->tile.key_tile : number);
  b->queries = plan_of(b->all, job.batch * p->heads + job.head, b->tile.query_tile);
  return bits_of(b->queries)[b->tile.key_tile / 32].taken >> b->tile.key_tile % 32 & 1;
}

SF_INLINE block start_block(const sf_training_call *all, i64 head, const b8 owns_keys, i32 number) {
  const sf_attention_call *p = &all->call;
  const sf_job job = {(i32)(head / p->heads), (i32)(head % p->heads),
                      owns_keys ? 0 : number * p->tile_queries, 0};
  const block made = {all, sf_tile_at(p, job, owns_keys ? number : 0)};
  return made;
}

/* One of a thread's scores. Beyond the edges, it has the place of the last. */
typedef struct {
  i32 query, key;
  sf_truth exists;
} point;

SF_INLINE point point_at(const block *b, const b8 owns_keys, i32 k) {
  const i32 query = b->tile.queries[0] + (owns_keys ? COLUMN_OF(k) : ROW_OF(k));
  const i32 key = b->tile.keys[0] + (owns_keys ? ROW_OF(k) : COLUMN_OF(k));
  const point made = {sf_minimum_i32(query, b->tile.queries[1]),
                      sf_minimum_i32(key, b->tile.keys[1]),
                      query <= b->tile.queries[1] && key <= b->tile.keys[1]};
  return made;
}

#define POINT(b, at) &(b)->all->call, (b)->tile.batch, (b)->tile.head, (at).query, (at).key

SF_INLINE f32 term_at(const block *b, const i32 number, point at, f32 product, f32 second_product) {
  f32 figures[FIGURES];
  SF_EACH(FIGURES) figures[k] = b->queries->figures[k][at.query - b->tile.queries[0]];
  const sf_truth is_live = sf_is_live(POINT(b, at));
  const f32 weight = weight_of(&b->all->call, sf_score(POINT(b, at), product), is_live, figures);
  return at.exists ? sf_gradient_term(POINT(b, at), number, 0, is_live, figures[ROW_SUM], product,
                                      second_product, weight)
                   : 0;
}

/* The tile's terms, times a slab of the gradient's matrix. */
SF_INLINE void add_products(const block *b, const b8 owns_keys, const sf_attention_gradient *own,
                            i32 first_column, const f32 *terms, f32 *sums) {
  const sf_tile tile = b->tile;
  const u32 place = PANEL(OTHERS) + LANE % 16 * PITCH + LANE / 16 * 16;
  u32 pairs[SCORES / 2], others[4];
  SF_EACH(SCORES / 2) pairs[k] = SF_PACK_PAIR(terms[2 * k], terms[2 * k + 1]);
  sf_barrier();
  start_copy(PANEL(OTHERS),
             panel_of(&own->matrix, tile.batch, tile.head / own->group,
                      owns_keys ? tile.queries : tile.keys, own->width),
             first_column);
  await_copies();
  SF_UNROLL
  for (i32 column = 0; column < SLAB; column += 16)
    if (first_column + column < own->width) SF_EACH(SF_KEYS / 16) {
        sf_load_matrices(others, place + 16 * k * PITCH + 2 * column, 1);
        SF_MMA_STEP(sums + column / 2, pairs + 4 * k, others);
        SF_MMA_STEP(sums + column / 2 + 4, pairs + 4 * k, others + 2);
      }
}

/* The results have contiguous rows. Takes the first and last row and column. */
SF_INLINE void store(const block *b, const i32 number, const i32 *rows, const i32 *columns,
                     const f32 *values, const i32 count) {
  const sf_attention_tensor *result = &b->all->gradients[number].result;
  const f32 factor =
      number == SF_FOR_QUERY || number == SF_FOR_KEY ? sf_gradient_factor(&b->all->call) : 1;
  SF_EACH(count) {
    const i32 row = rows[0] + ROW_OF(k), column = columns[0] + COLUMN_OF(k);
    if (row > rows[1] || column > columns[1]) continue;
    if (number == SF_FOR_KEY || number == SF_FOR_VALUE)
      ((sf_operand *)sf_row_of(result, b->tile.batch, b->tile.head, row))[column] =
          SF_ROUND(values[k] * factor);
    else
      sf_number_of(result, b->tile.batch, b->tile.head, row)[column] = values[k] * factor;
  }
}

SF_INLINE void give_gradient(const sf_training_call *all, const i32 number, const i32 form,
                             const b8 needs_second, i64 head, i32 tile, i32 first_column) {
  const sf_attention_gradient *own = &all->gradients[number];
  const b8 owns_keys = form == SF_OVER_QUERIES;
  block b = start_block(all, head, owns_keys, tile);
  f32 sums[SLAB / 2] = {0};
  SF_KEEP_LOOP
  for (i32 other = 0; other < (owns_keys ? all->call.query_tiles : all->call.key_tiles); other++) {
    f32 terms[SCORES], seconds[SCORES] = {0};
    if (!move_to(&b, owns_keys, other)) continue;
    multiply(&b, owns_keys, OF_SCORES, terms);
    if (needs_second) multiply(&b, owns_keys, OF_GRADIENTS, seconds);
    SF_EACH(SCORES)
    terms[k] = term_at(&b, number, point_at(&b, owns_keys, k), terms[k], seconds[k]);
    if (form == SF_WHOLE)
      store(&b, number, b.tile.queries, b.tile.keys, terms, SCORES);
    else
      add_products(&b, owns_keys, own, first_column, terms, sums);
  }
  const i32 columns[] = {first_column, own->width - 1};
  if (form != SF_WHOLE)
    store(&b, number, owns_keys ? b.tile.keys : b.tile.queries, columns, sums, SLAB / 2);
}

/* False if the job is one of a later gradient's, and then takes this one's jobs off it. */
SF_INLINE b8 try_gradient(const sf_training_call *all, const i32 number, const i32 form,
                          const b8 needs_second, i64 head, i64 *job) {
  const sf_attention_gradient *own = &all->gradients[number];
  const i32 slabs = (own->width + SLAB - 1) / SLAB;
  const i64 jobs =
      (i64)slabs * (form == SF_OVER_QUERIES ? all->call.key_tiles : all->call.query_tiles);
  if (*job >= jobs) return *job -= jobs, 0;
  if (own->result.data)
    give_gradient(all, number, form, needs_second, head, *job / slabs, *job % slabs * SLAB);
  return 1;
}

SF_KERNEL(2 * SF_ROWS, 1)
void SF_MERGE(const SF_GRID_CONSTANT sf_training_call all, const i64 first_block) {
  const i64 head = (first_block + SF_BLOCK) / all.head_jobs;
  i64 job = (first_block + SF_BLOCK) % all.head_jobs;
#define TRY_GRADIENT(number, form, needs_second, bytes)                                            \
  if (try_gradient(&all, number, form, needs_second, head, &job)) return;
  SF_EACH_GRADIENT(TRY_GRADIENT)
}
