/* kmeans_points.cuh: from points of any strides to the tensor cores' operand registers.
 *
 * A thread has two points, 8 apart, and eight features in each run of 32. */

typedef struct {
  const element *row;
  int *label;
  int problem, left; /* the problem's points from this one on */
} position;

#define OWN_ROW (THREAD / 32 * 16 + THREAD % 32 / 4)

INLINE position position_of(const km_params *p, int problem, i64 first_point) {
  i64 point = first_point + OWN_ROW;
  position at = {point_at(p, problem, point), p->labels + problem * p->points + point, problem,
                 problem < p->problems ? (int)(p->points - point) : 0};
  return at;
}

INLINE position next_position(const km_params *p, position at) {
  if (at.left + OWN_ROW <= BLOCK_POINTS) return position_of(p, at.problem + 1, 0);
  at.row += BLOCK_POINTS * p->point_stride, at.label += BLOCK_POINTS, at.left -= BLOCK_POINTS;
  return at;
}

/* The very first point stands in for those past the end. */
INLINE const element *row_of(const km_params *p, const position *at, int half) {
  return at->left > 8 * half ? at->row + 8 * half * p->point_stride : point_at(p, 0, 0);
}

/* A thread's share of a chunk. The octets are of its two points by turns. */
typedef union {
  octet octets[CHUNK / 16];
  four_words pieces[CHUNK / 16 * PLANES];
} loaded_chunk;

INLINE int first_feature(int chunk, int octet) {
  return chunk * CHUNK + octet / 2 * 32 + THREAD % 4 * 8;
}

INLINE void load_chunk(const km_params *p, const position *at, int chunk, loaded_chunk *out) {
  UNROLL
  for (int i = 0; i < CHUNK / 16; i++)
    out->octets[i] = load_point(p, row_of(p, at, i % 2), first_feature(chunk, i));
}

INLINE void make_fragments(const km_params *p, const position *at, int chunk,
                           const loaded_chunk *loaded, fragments *out) {
  float scale = PLANES == 2 ? (float)p->frames[at->problem].point_scale : 1;
  UNROLL
  for (int i = 0; i < CHUNK / 16; i++) {
    u32 planes[PLANES][4];
    make_operands(p, at->problem, first_feature(chunk, i), loaded->octets + i, scale, planes);
    UNROLL
    for (int j = 0; j < 4 * PLANES; j++)
      out->words[j / 4][i / 2 * 2 + j % 4 / 2][j % 2 * 2 + i % 2] = planes[j / 4][j % 4];
  }
}

#if CHUNKS == 1
/* Narrow points stay in registers. */
typedef loaded_chunk point_queue;

INLINE void open_points(const km_params *p, const position *at, point_queue *queue) {
  load_chunk(p, at, 0, queue);
}

/* Asks L2 for two points. Their four lanes share the lines. */
INLINE void prefetch_points(const km_params *p, const position *at) {
  const char *row = (const char *)row_of(p, at, THREAD % 2) + THREAD % 4 / 2 * 128;
  UNROLL
  for (int line = 0; line < DIMS * ELEMENT_BYTES; line += 256)
    if (ALIGNMENT && line + THREAD % 4 / 2 * 128 < DIMS * ELEMENT_BYTES) prefetch(row + line);
}
#else
/* Wide points are read again for each tile of centroids. They come through SLOTS places in shared
 * memory that are the thread's own, so the queue needs no barrier. */
typedef struct {
  position at; /* with `tile` and `stage`, of the chunk to request next */
  int tile, stage, slot;
} point_queue;

#define PIECES (CHUNK / 16 * PLANES)

INLINE four_words *piece_at(const point_queue *queue, int piece) {
  return (four_words *)SF_SHARED_MEMORY + (queue->slot * PIECES + piece) * 128 * WARPGROUPS +
         THREAD;
}

INLINE void request_chunk(const km_params *p, point_queue *queue) {
  int chunk = chunk_of(queue->tile, queue->stage);
#if ALIGNMENT
  UNROLL
  for (int at = 0; at < 16 * PIECES; at += ALIGNMENT) {
    int octet = at / (8 * ELEMENT_BYTES);
    int feature = first_feature(chunk, octet) + at / ELEMENT_BYTES % 8;
    bool exists = DIMS % CHUNK == 0 || feature < DIMS;
    START_COPY((char *)piece_at(queue, at / 16) + at % 16,
               row_of(p, &queue->at, octet % 2) + (exists ? feature : 0), ALIGNMENT, exists,
               ALIGNMENT < 8 * ELEMENT_BYTES);
  }
#else
  loaded_chunk loaded;
  load_chunk(p, &queue->at, chunk, &loaded);
  UNROLL
  for (int i = 0; i < PIECES; i++) *piece_at(queue, i) = loaded.pieces[i];
#endif
  group_copies();
  queue->slot = queue->slot == SLOTS - 1 ? 0 : queue->slot + 1;
  if (++queue->stage < CHUNKS) return;
  queue->stage = 0;
  if (++queue->tile < centroid_tiles(p)) return;
  queue->tile = 0, queue->at = next_position(p, queue->at);
}

INLINE void open_points(const km_params *p, const position *at, point_queue *queue) {
  queue->at = *at, queue->tile = queue->stage = queue->slot = 0;
  NO_UNROLL
  for (int i = 0; i < SLOTS; i++) request_chunk(p, queue);
}

/* The oldest chunk, whose place the next request takes. */
INLINE void take_chunk(const point_queue *queue, loaded_chunk *out) {
  AWAIT_COPIES(SLOTS - 1);
  UNROLL
  for (int i = 0; i < PIECES; i++) out->pieces[i] = *piece_at(queue, i);
}
#endif
