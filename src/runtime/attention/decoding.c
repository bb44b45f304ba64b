/* The clusters of the loop for a few rows, which starts and ends sooner than the one on wgmma. */
#include "runtime/attention/attention.h"

enum {
  MOST_ROWS = 8,
  WIDEST = 128,
  BOX_COLUMNS = 64,
  LONGEST_PITCH = 1 << 24,
  FEWEST_WARPS = 4,
  MOST_WARPS = 8,
  MOST_SPLITS = 8,
  MOST_KEYS = 8192,
  MOST_JOBS = 16, /* this and the next are for each processor */
  MOST_WIDE_KEYS = 2048,
  TURNS = 4 /* the tiles that a warp should take, if the cache is full */
};

static bool is_narrow(const sf_attention_call *p) {
  return sf_max(p->width, p->value_width) <= BOX_COLUMNS;
}

/* The copy engine streams a long call, or a great many short jobs, a little faster. */
bool sf_suits_decoding(const sf_machine *machine, const sf_attention_call *p, int tile_heads) {
  int64_t jobs = (int64_t)p->batch * p->heads / tile_heads;
  return (int64_t)p->queries * tile_heads <= MOST_ROWS && p->width <= WIDEST && p->value_width &&
         p->value_width <= WIDEST && p->width % 8 == 0 && p->value_width % 8 == 0 &&
         sf_max(p->key.strides[2], p->value.strides[2]) < LONGEST_PITCH && p->keys <= MOST_KEYS &&
         jobs <= (int64_t)MOST_JOBS * machine->processors &&
         (is_narrow(p) || jobs * p->keys <= (int64_t)MOST_WIDE_KEYS * machine->processors);
}

void sf_choose_decoding_tiling(const sf_attention_call *p, sf_tiling *tiling) {
  uint8_t *knobs = tiling->knobs;
  tiling->loop = SF_ATTEND_IN_CLUSTERS;
  tiling->rows = MOST_ROWS;
  tiling->columns = is_narrow(p) ? 32 : 16;
  knobs[SF_KNOB_RESIDENT] = is_narrow(p) ? 2 : 1;
  knobs[SF_KNOB_CONSUMERS] = knobs[SF_KNOB_STAGES] = knobs[SF_KNOB_QUERY_STAGES] = 0;
  knobs[SF_KNOB_HAS_HALF_BOX] = 0;
}

/* Short turns even out sequences of different lengths, and a few jobs spread over the chip. */
void sf_share_out_decoding(const sf_machine *machine, sf_attention_choice *choice) {
  const sf_tiling *tiling = &choice->class.tiling;
  sf_attention_call *p = &choice->call;
  int64_t resident = (int64_t)machine->processors * (is_narrow(p) ? 16 : 12);
  int64_t team = sf_max(p->key_tiles / TURNS, sf_min(p->key_tiles, resident / p->jobs));
  while (2 * p->splits <= sf_min(machine->max_cluster, MOST_SPLITS) &&
         2 * p->splits * FEWEST_WARPS <= team)
    p->splits *= 2;
  p->blocks = p->jobs * p->splits;
  bool is_long = p->key_tiles > p->splits * FEWEST_WARPS * TURNS;
  p->warps = is_long && p->blocks <= machine->processors ? MOST_WARPS : FEWEST_WARPS;
  p->prefetches = (int64_t)p->blocks * p->warps <= resident;
  int rows = p->tile_heads * p->queries;
  int64_t parts = (int64_t)rows * p->warps + sf_ceildiv(rows, p->splits) * p->splits;
  choice->summaries = 0;
  choice->shared_bytes =
      SF_DECODING_NOTE_BYTES + sizeof(float) * (size_t)(parts * sf_part_floats(tiling));
}
