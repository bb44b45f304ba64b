/* attention_stages.cuh: what the warps of attention on Hopper's tensor cores share.
 *
 * One warp, the planner, takes jobs and judges their tiles of keys. Another, the fetcher, brings in
 * those that are not empty, with a note for each. Two maskers may add the bits that data hides.
 * Each consumer is a warpgroup that keeps the sums of one tile of 64 rows in registers. */

#define BOXES ((SF_STEPS + 3) / 4) /* of 64 columns, in a query or key */
#define QUERY_BOX_BYTES (SF_ROWS * 128)
#define KEY_BOX_BYTES (SF_KEYS * 128)
#define SCORES (SF_KEYS / 2) /* in a thread */
#define SUMS (SF_HAS_HALF_BOX ? 16 : SF_VALUE_BOXES * 32)
#define MASKERS (SF_DATA_IS_SEPARABLE ? 2 : 0)
#define MASK_BYTES (MASKERS ? SF_ROWS * SF_KEYS / 8 : 0)

#if SF_KEYS != 64
#error "a thread has 16 bits of a mask for each row"
#endif

/* A note is a tile's number, these flags, and two bits for each consumer. */
enum { IS_LAST = 1 << 8, NOTE_FLAGS = 1 << 9 };
enum { IS_EMPTY, IS_FULL, MASKED_BY_INDICES, MASKED_BY_DATA };

/* The notes for 32 tiles of a job. A job with a negative batch ends the block. */
typedef struct {
  sf_job job;
  i32 heads[2], is_last; /* of the keys and of the values */
  i32 notes[32];
} plan;

enum { QUERY_MAP, KEY_MAP, VALUE_MAP };

/* Shared memory: the stages of queries, keys, values and masks, then mbarriers and messages. */
#define QUERIES(stage, number) (((stage)*SF_CONSUMERS + (number)) * BOXES * QUERY_BOX_BYTES)
#define KEYS(stage) (QUERIES(SF_QUERY_STAGES, 0) + (stage)*BOXES * KEY_BOX_BYTES)
#define VALUES(stage) (KEYS(SF_STAGES) + (stage)*SF_VALUE_BOXES * KEY_BOX_BYTES)
#define MASK(stage, number) (VALUES(SF_STAGES) + ((stage)*SF_CONSUMERS + (number)) * MASK_BYTES)
#define FULL(map, stage) (MASK(SF_STAGES, 0) + 16 * (3 * (stage) + (map)))
#define EMPTY(map, stage) (FULL(map, stage) + 8)
#define PLAN_FULL FULL(0, SF_STAGES)
#define PLAN_EMPTY (PLAN_FULL + 8)
#define JOB(stage) ((sf_job *)(SF_SHARED_MEMORY + PLAN_FULL + 16) + (stage))
#define PLAN ((plan *)JOB(SF_QUERY_STAGES))
#define NOTE(stage) ((i32 *)(PLAN + 1) + (stage))

typedef struct {
  sf_attention_call call;
  sf_tensor_map maps[3];
} attention_params;

typedef struct {
  u32 stage, parity;
} ring_place;

SF_INLINE void advance(ring_place *ring, u32 stages) {
  if (++ring->stage == stages) ring->stage = 0, ring->parity ^= 1;
}

SF_INLINE void release(u32 mbarrier) {
  if (LANE == 0) sf_mbarrier_arrive(mbarrier);
}

/* Where a warp has itself read or written the stage, every lane arrives. One would do, but
 * racecheck cannot tell that it speaks for the rest. */
#define release_together sf_mbarrier_arrive

SF_INLINE void open_mbarriers(void) {
  SF_EACH(3 * SF_STAGES) {
    sf_mbarrier_init(FULL(k, 0), MASKERS && k % 3 == KEY_MAP ? 1 + 32 : 1);
    sf_mbarrier_init(EMPTY(k, 0), 4 * SF_CONSUMERS * (k % 3 == VALUE_MAP ? 1 : 32));
  }
  sf_mbarrier_init(PLAN_FULL, 32);
  sf_mbarrier_init(PLAN_EMPTY, 32 * (1 + MASKERS));
  sf_publish_mbarriers();
}
