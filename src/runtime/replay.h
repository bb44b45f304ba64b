/* replay.h: making many steps one launch.
 *
 * A piece is a run of steps that only launch kernels. Its launches are held back until it ends, and
 * so is the release of its memory. A record keeps them for one stream and one set of sizes, with
 * the addresses that each step saw. A later run works out again only the steps whose addresses
 * have changed. Records with the same kernels can take over one another's graph. */
#ifndef SF_REPLAY_H
#define SF_REPLAY_H

#include "runtime/program.h"

/* What a piece may allocate, and so keep from the host for longer than plain launches would. */
enum { SF_MOST_PIECE_BYTES = 128 << 20, SF_LEAST_SCRATCH = 64 << 10, SF_MOST_SCRATCHES = 12 };

/* One step, or those that ran as one with it. */
typedef struct {
  int steps;
  unsigned stored; /* a bit for each whose optional buffer is allocated */
  int64_t scratch_bytes;
  char *scratch;
  int launches;
  int finished; /* how many of the first steps are sure to have ended when the next launch starts */
} sf_recorded_step;

typedef struct sf_record sf_record;

struct sf_piece {
  sf_records *records;
  const sf_image_step *steps;
  sf_record *record; /* NULL between pieces */
  sf_record *spare;
  bool is_known;                  /* it has taken an earlier run's record */
  int first, end;                 /* the steps that it has so far */
  int noted, launches, addresses; /* its places in the record */
  sf_recorded_step current;
  double bytes;          /* allocated since it began */
  const void *workspace; /* the latest */
  uint64_t inputs;       /* a hash of the arguments' addresses */
  int scratch_count;     /* its steps share the last, which is the largest */
  int64_t scratch_bytes;
  sf_memory_block scratches[SF_MOST_SCRATCHES];
};

/* The program's, which are made at its first run. NULL if it does not replay. */
sf_status sf_find_records(sf_program *program, sf_records **out_records, sf_error *err);
void sf_destroy_records(sf_records *records);

sf_status sf_open_piece(const sf_running *run, int first, sf_error *err);
/* How the next step ran last time, or NULL. */
const sf_recorded_step *sf_recall_step(const sf_piece *piece);
/* Takes that step as it is, unless an address has changed. Its buffers have their memory. */
bool sf_repeat_step(const sf_running *run);
/* Ends the current step, which was worked out. */
sf_status sf_note_step(const sf_running *run, int steps, unsigned stored, sf_error *err);
/* Launches all that was held back. Releasing is left to the caller. */
sf_status sf_launch_piece(const sf_running *run, sf_error *err);
void sf_discard_record(sf_record *record); /* may be NULL */

/* Launches now, or holds back if a piece is open. */
sf_status sf_submit(sf_piece *piece, sf_function *function, const sf_launch *launch, sf_error *err);

static inline bool sf_is_open(const sf_piece *piece) { return piece && piece->record; }

#endif
