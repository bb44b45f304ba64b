/* The blocks and jobs of a forward pass on Hopper's tensor cores. */
#include "runtime/attention/attention.h"

enum {
  BOX_COLUMNS = 64,
  TILE_KEYS = 64,
  LONG = 768,       /* keys */
  MOST_SPLITS = 16, /* unless it takes more to fill the chip */
  SUMMARY_WARPS = 2,
  BAND_BYTES = 16 << 20, /* of keys and values, which stay in the L2 cache */
  RESERVED_BYTES = 1024  /* of shared memory, for each block */
};

static size_t shared_bytes_of(const sf_score *score, const sf_tiling *tiling) {
  const uint8_t *knobs = tiling->knobs;
  size_t boxes = (size_t)sf_ceildiv(knobs[SF_KNOB_STEPS], 4);
  size_t masks = score->summary_count ? knobs[SF_KNOB_STAGES] * knobs[SF_KNOB_CONSUMERS] : 0;
  return SF_ATTENTION_NOTE_BYTES + masks * tiling->rows * tiling->columns / 8 +
         128 * (boxes * knobs[SF_KNOB_QUERY_STAGES] * knobs[SF_KNOB_CONSUMERS] * tiling->rows +
                (boxes + knobs[SF_KNOB_VALUE_BOXES]) * knobs[SF_KNOB_STAGES] * tiling->columns);
}

/* Consumers that share a block share its keys, but also its pace and its last job. */
static bool is_worth_sharing(const sf_machine *machine, const sf_score *score,
                             const sf_attention_call *p, int tile_heads, int boxes, int consumers) {
  int64_t rows = (int64_t)p->queries * tile_heads;
  int64_t jobs =
      p->batch * (p->heads / tile_heads) * sf_ceildiv(rows, (int64_t)consumers * SF_CONSUMER_ROWS);
  bool is_masked = score->terms[score->live].axes;
  if (rows <= SF_CONSUMER_ROWS || p->keys <= SF_FEW_KEYS) return false;
  if (boxes > 2) return 2 * jobs > machine->processors;
  if (boxes == 1 && score->terms[score->unscaled].kind != SF_SCORE_PRODUCT)
    return false; /* four would lack the registers */
  if (!is_masked && jobs <= machine->processors) return 4 * jobs > 3 * machine->processors;
  if (jobs < 2 * machine->processors) return false;
  if (boxes == 2) return true;
  if (!is_masked) return rows >= 2 * consumers * SF_CONSUMER_ROWS;
  return p->keys >= LONG && rows >= 2 * LONG && (!score->summary_count || tile_heads >= consumers);
}

/* A processor has as many consumers as its registers allow, since they hide each other's waits. */
void sf_choose_forward_tiling(const sf_machine *machine, const sf_score *score,
                              const sf_attention_call *p, int tile_heads, sf_tiling *tiling) {
  uint8_t *knobs = tiling->knobs;
  int widest = (int)sf_max(p->width, p->value_width), boxes = (int)sf_ceildiv(widest, BOX_COLUMNS);
  int consumers = boxes == 1 ? 4 : boxes == 2 ? 3 : 2, resident = 1;
  if (!is_worth_sharing(machine, score, p, tile_heads, boxes, consumers))
    resident = widest <= BOX_COLUMNS / 2 ? consumers : consumers - 1, consumers = 1;
  tiling->loop = SF_ATTEND_BY_WGMMA;
  tiling->rows = SF_CONSUMER_ROWS;
  tiling->columns = TILE_KEYS;
  knobs[SF_KNOB_CONSUMERS] = (uint8_t)consumers;
  knobs[SF_KNOB_RESIDENT] = (uint8_t)resident;
  knobs[SF_KNOB_CONTIGUOUS_KEYS] = sf_has_contiguous_keys(score, p);
  knobs[SF_KNOB_STEPS] = (uint8_t)(2 * sf_ceildiv(p->width, 32));
  knobs[SF_KNOB_VALUE_BOXES] = (uint8_t)sf_ceildiv(p->value_width, BOX_COLUMNS);
  knobs[SF_KNOB_HAS_HALF_BOX] = p->value_width <= BOX_COLUMNS / 2;
  knobs[SF_KNOB_QUERY_STAGES] = 2;
  knobs[SF_KNOB_STAGES] = consumers > 2 ? 8 : 4;
  size_t room = (size_t)(machine->shared_per_block + RESERVED_BYTES) / resident - RESERVED_BYTES;
  while (shared_bytes_of(score, tiling) > room && knobs[SF_KNOB_STAGES] > 2)
    knobs[SF_KNOB_STAGES]--;
  if (shared_bytes_of(score, tiling) > room) knobs[SF_KNOB_QUERY_STAGES] = 1;
}

/* Too few jobs to fill the chip, or to even out their lengths, split the keys among them. */
static void split_keys(const sf_machine *machine, const sf_tiling *tiling, sf_attention_call *p) {
  int places = machine->processors * tiling->knobs[SF_KNOB_RESIDENT];
  int64_t splits = machine->processors / p->jobs,
          most = p->keys / (p->query_tiles == 1 ? SF_FEW_KEYS : LONG);
  if (p->query_tiles == 1)
    splits = sf_max(
        splits, sf_min(sf_max(places / p->jobs, sf_min(sf_ceildiv(4 * places, p->jobs), most / 4)),
                       MOST_SPLITS));
  p->splits = (int)sf_max(sf_min(splits, most), 1);
}

/* Where data makes a few jobs for each block unequal, one cluster summarises it and ranks them.
 * With more, an order that keeps a head's keys in the cache is worth more. */
static bool is_worth_ranking(const sf_score *score, const sf_attention_choice *choice) {
  enum { FEWEST_TILES = 16, MOST_WAVES = 8 };
  const sf_attention_call *p = &choice->call;
  int axes = score->terms[score->live].axes | score->terms[score->clear].axes;
  return choice->has_tickets && choice->summaries && choice->summaries <= 2 * SF_MOST_RANKED &&
         !(axes & SF_ALONG_HEADS) && p->splits == 1 && p->key_tiles >= FEWEST_TILES &&
         p->batch * p->query_jobs <= SF_MOST_RANKED && p->jobs / p->blocks < MOST_WAVES &&
         sf_conditions_of(score).is_separable;
}

void sf_share_out_forward(const sf_machine *machine, const sf_score *score,
                          sf_attention_choice *choice) {
  const sf_tiling *tiling = &choice->class.tiling;
  sf_attention_call *p = &choice->call;
  int places = machine->processors * tiling->knobs[SF_KNOB_RESIDENT];
  int units = p->batch * p->head_tiles;
  split_keys(machine, tiling, p);
  p->jobs *= p->splits;
  p->blocks = (int)sf_min(p->jobs, places);
  int64_t fitting = sf_max(BAND_BYTES / (2 * (int64_t)p->keys * (p->width + p->value_width)), 1);
  p->band = (int)sf_ceildiv(units, sf_ceildiv(units, fitting));
  choice->has_tickets = p->jobs > p->blocks && p->keys > SF_FEW_KEYS;
  /* Masking every score of a few tiles takes less time than a launch. */
  if (p->key_tiles <= 2 && p->jobs <= places) choice->summaries = 0;
  choice->shared_bytes = shared_bytes_of(score, tiling);
  choice->has_ranking =
      machine->max_cluster >= SF_RANKING_BLOCKS && is_worth_ranking(score, choice);
  int64_t rankers = sf_max((int64_t)p->batch * p->query_jobs, sf_ceildiv(choice->summaries, 2));
  p->summary_warps =
      choice->has_ranking ? (int)sf_ceildiv(rankers, SF_RANKING_BLOCKS) : SUMMARY_WARPS;
  if (p->splits > 1) choice->partials = sf_attention_rows(p) * p->splits * sf_part_floats(tiling);
}
