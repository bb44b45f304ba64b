/* sequence.h: launches that are kept as data, and graphs, which make many of them as one. */
#ifndef SF_SEQUENCE_H
#define SF_SEQUENCE_H

#include "base/arena.h"
#include "device/target.h"

typedef struct {
  sf_function *function;
  sf_launch launch; /* without its stream or parameters */
  int params_at;
  uint64_t stamp; /* launches with the same one are equal, which spares comparing them */
} sf_kept_launch;

/* Starts as zeros. Its memory is the heap's. */
typedef struct {
  SF_LIST(sf_kept_launch) launches;
  SF_LIST(char) params;
} sf_sequence;

/* Replaces the launch at a position, or adds one at the end. One of another kernel also removes
 * those after it. */
sf_status sf_keep_launch(sf_sequence *sequence, int position, sf_function *function,
                         const sf_launch *launch, sf_error *err);
sf_launch sf_launch_at(const sf_sequence *sequence, int position, void *stream);
/* Whether one graph can serve both: only their grids and parameters differ. */
bool sf_have_same_kernels(const sf_sequence *a, const sf_sequence *b);
/* One by one. */
sf_status sf_launch_sequence(const sf_sequence *sequence, void *stream, sf_error *err);
void sf_free_sequence(sf_sequence *sequence);

/* For one thread at a time. Its launches wait for one another, so keep it to one stream. */
typedef struct {
  sf_sequence given; /* what the device has */
  void *handle;
} sf_launch_graph;

bool sf_has_graphs(const sf_machine *machine);
/* A stream that its owner is capturing takes only plain launches. */
bool sf_is_capturing(const sf_machine *machine, void *stream);
/* NULL if the device or its memory cannot hold one. */
sf_launch_graph *sf_make_launch_graph(const sf_sequence *sequence);
/* Passes on what differs in a sequence of the same kernels, and launches. Launches that are
 * under way keep their values. */
sf_status sf_replay_graph(sf_launch_graph *graph, const sf_sequence *sequence, void *stream,
                          sf_error *err);
void sf_destroy_launch_graph(sf_launch_graph *graph); /* may be NULL */

#endif
