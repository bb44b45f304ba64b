/* attention_params.h: attention as its kernels see it. Both the host and the kernels compile this.
 *
 * A tile's rows are `tile_queries` queries for each of `tile_heads` heads that share their keys and
 * values. A job takes those rows past every `splits`th tile of keys. */
#ifndef SF_ATTENTION_PARAMS_H
#define SF_ATTENTION_PARAMS_H

/* The strides count elements, and are 0 along an axis of size 1. */
typedef struct {
  char *data;
  long long strides[4];
} sf_attention_tensor;

/* For keys or values in a cache, whose first axis then counts pages. */
typedef struct {
  const int *table;
  long long strides[2];
  int count, rows; /* the cache's pages, and the keys in each; 0 if there are none */
} sf_attention_pages;

typedef struct {
  long long low, high;
} sf_bounds;

/* For numbers below 2^31, a quotient is (number * factor) >> shift. */
typedef struct {
  unsigned factor, shift;
} sf_attention_divisor;

/* The rows of one job for each head, and the tiles of keys outside which they see nothing. */
typedef struct __attribute__((aligned(16))) {
  int batch, query, first, end;
} sf_span;

typedef struct {
  sf_span span;
  int notes[32]; /* for its first tiles */
} sf_ranked_rows;

#define SF_MOST_RANKED 256
#define SF_RANKING_BLOCKS 8
/* Of shared memory: two mailboxes, the summaries and the marks. */
#define SF_RANKING_BYTES (16 + (2 * 16 + 4) * SF_MOST_RANKED)

typedef union {
  long long integer;
  double wide;
  float real; /* also for halves */
} sf_attention_number;

typedef struct {
  sf_attention_tensor query, key, value, output, operands[8];
  sf_attention_pages pages[2];
  sf_attention_number numbers[16];
  /* The tables lie end to end. Each has an entry for each tile, along the axes of its term. */
  sf_bounds *summaries;
  long long summary_starts[5];
  sf_ranked_rows *ranking; /* the order of the jobs, or null */
  int *tickets;            /* counts the jobs that blocks have taken after their first; or null */
  float *partials; /* for each row and split: its sums, its largest score and its total weight */
  float factor;    /* of the scores, if that is left to the exponential; otherwise 1 */
  int batch, heads, queries, keys, width, value_width;
  int key_group, value_group; /* the heads that share one */
  int tile_heads, tile_queries, query_tiles, key_tiles;
  int splits, jobs, blocks;
  int band; /* the tiles along the heads and the batch that are worked on together */
  int stores_vectors;
  int summary_warps;          /* in a block of that launch */
  int warps, prefetches;      /* in decoding: a block's, and whether they do before they wait */
  int head_tiles, query_jobs; /* along the heads, and along the queries */
  /* A GPU's warp takes longer over a division than over a tile's products. */
  struct {
    sf_attention_divisor splits, head_tiles, tile_queries, band_jobs, bands[2], groups[2];
  } by; /* the second of the bands is the last, which may be narrower */
  /* Further results, unless their `data` is null. On a GPU the second may take the logarithm of the
   * total out of the first, where a huge score would swallow it. */
  sf_attention_tensor log_sum_exp, log_total;
  float blind_log_sum_exp; /* for a query that sees no key */
} sf_attention_call;

/* The bytes of shared memory that hold mbarriers and notes. */
#define SF_ATTENTION_NOTE_BYTES 768
#define SF_DECODING_NOTE_BYTES 80

#endif
