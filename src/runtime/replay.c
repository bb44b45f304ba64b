#include "runtime/replay.h"

#include "base/process.h"
#include "device/sequence.h"

#include <stdlib.h>

enum {
  FEWEST_LAUNCHES = 4, /* fewer are cheaper one by one */
  MOST_RECORDS = 32,   /* that start at one step */
  MOST_ALIKE = 4,
  GRAPH_PRICE = 32 /* in runs: on average, at most one run in so many makes a graph */
};

struct sf_record {
  sf_record *next;
  void *stream;
  const void *workspace;
  volatile int64_t *faults; /* where its kernels report; on the emulator, each run has its own */
  uint64_t inputs;
  SF_LIST(int64_t) values; /* of the symbols, then the scalar arguments */
  SF_LIST(sf_recorded_step) steps;
  SF_LIST(const void *) addresses;
  sf_sequence sequence;
  sf_launch_graph *graph; /* may be NULL */
};

/* The records that start at one step, the latest first. One that is in use is off it. */
typedef struct {
  _Atomic(sf_record *) records;
  _Atomic int debt; /* each graph adds its price, and each run takes off one */
} record_list;

/* The lists and the links are under sf_lock. */
struct sf_records {
  sf_records *next, **link;
  SF_LIST(int) scalars; /* the arguments that are */
  int list_count;
  record_list lists[];
};

static sf_records *every_program;
static sf_records no_records;

void sf_discard_record(sf_record *record) {
  for (sf_record *next = NULL; record; record = next) {
    next = record->next;
    sf_destroy_launch_graph(record->graph);
    sf_free_sequence(&record->sequence);
    free(record->values.items);
    free(record->steps.items);
    free(record->addresses.items);
    free(record);
  }
}

static sf_record *unlink_record(_Atomic(sf_record *) *first, sf_record *before) {
  sf_record *record = before ? before->next : *first;
  if (before)
    before->next = record->next;
  else
    *first = record->next;
  record->next = NULL;
  return record;
}

/* Adds a program's records to a list, to be discarded outside the lock. */
static void take_all(sf_records *records, sf_record **list) {
  for (int i = 0; i < records->list_count; i++) {
    records->lists[i].debt = 0;
    while (records->lists[i].records) {
      sf_record *record = unlink_record(&records->lists[i].records, NULL);
      record->next = *list;
      *list = record;
    }
  }
}

void sf_release_records(void) {
  sf_record *list = NULL;
  sf_lock();
  for (sf_records *records = every_program; records; records = records->next)
    take_all(records, &list);
  sf_unlock();
  sf_discard_record(list);
}

void sf_destroy_records(sf_records *records) {
  if (!records || records == &no_records) return;
  sf_record *list = NULL;
  sf_lock();
  take_all(records, &list);
  if (records->link) *records->link = records->next;
  if (records->next) records->next->link = records->link;
  sf_unlock();
  sf_discard_record(list);
  free(records->scalars.items);
  free(records);
}

static sf_status make_records(const sf_program *program, sf_records **out_records, sf_error *err) {
  const sf_image *image = program->image;
  double is_on;
  SF_TRY(sf_number_setting("SHAPEFUSE_REPLAY", 1, &is_on, err));
  *out_records = &no_records;
  if (!is_on || image->steps.count < FEWEST_LAUNCHES || !sf_has_graphs(program->machine))
    return SF_OK;
  sf_records *records =
      sf_heap_alloc(sizeof *records + sizeof(record_list) * (size_t)image->steps.count);
  if (!records || !SF_RESIZE(records->scalars, image->binder->arguments.count))
    return free(records), sf_out_of_memory(err);
  records->list_count = image->steps.count;
  records->scalars.count = 0;
  for (int i = 0; i < image->binder->arguments.count; i++)
    if (!image->binder->arguments.items[i].is_tensor)
      records->scalars.items[records->scalars.count++] = i;
  sf_lock();
  records->next = every_program;
  records->link = &every_program;
  if (every_program) every_program->link = &records->next;
  *out_records = every_program = records;
  sf_unlock();
  return SF_OK;
}

sf_status sf_find_records(sf_program *program, sf_records **out_records, sf_error *err) {
  if (!program->records) {
    sf_records *made, *none = NULL;
    SF_TRY(make_records(program, &made, err));
    if (!atomic_compare_exchange_strong(&program->records, &none, made)) sf_destroy_records(made);
  }
  *out_records = program->records == &no_records ? NULL : program->records;
  return SF_OK;
}

static int64_t scalar_bits(const sf_running *run, int number) {
  int argument = run->piece->records->scalars.items[number];
  return sf_scalar_argument(&run->arguments[argument],
                            run->image->binder->arguments.items[argument].dtype)
      .integer;
}

static bool serves(const sf_record *record, const sf_running *run) {
  int symbols = run->image->binder->symbols.count;
  bool is_same = record->stream == run->host->stream && record->faults == run->faults &&
                 record->workspace == run->piece->workspace &&
                 !memcmp(record->values.items, run->slots, sizeof(int64_t) * (size_t)symbols);
  for (int i = symbols; is_same && i < record->values.count; i++)
    is_same = record->values.items[i] == scalar_bits(run, i - symbols);
  return is_same;
}

/* An allocator tends to give a loop's inputs a few addresses in turn, so a few records may differ
 * only in those. Beyond that, the oldest of them is brought up to date. */
static sf_record *take_known(const sf_running *run, record_list *own) {
  if (!own->records) return NULL;
  sf_lock();
  sf_record *before = NULL, *before_oldest = NULL, *record = own->records;
  int alike = 0;
  for (; record; before = record, record = record->next) {
    if (!serves(record, run)) continue;
    if (record->inputs == run->piece->inputs) break;
    before_oldest = before;
    alike++;
  }
  if (record || alike >= MOST_ALIKE)
    record = unlink_record(&own->records, record ? before : before_oldest);
  sf_unlock();
  return record;
}

sf_status sf_open_piece(const sf_running *run, int first, sf_error *err) {
  sf_piece *piece = run->piece;
  piece->first = piece->end = first;
  piece->noted = piece->launches = piece->addresses = 0;
  piece->current = (sf_recorded_step){0};
  piece->record = take_known(run, &piece->records->lists[first]);
  piece->is_known = piece->record;
  if (piece->record) return SF_OK;
  int symbols = run->image->binder->symbols.count, scalars = piece->records->scalars.count;
  if (!piece->spare) piece->spare = sf_heap_alloc(sizeof *piece->spare);
  sf_record *record = piece->spare;
  if (!record || !SF_RESIZE(record->values, symbols + scalars)) return sf_out_of_memory(err);
  memcpy(record->values.items, run->slots, sizeof(int64_t) * (size_t)symbols);
  for (int i = 0; i < scalars; i++) record->values.items[symbols + i] = scalar_bits(run, i);
  record->stream = run->host->stream;
  record->workspace = piece->workspace;
  record->faults = run->faults;
  record->steps.count = record->sequence.launches.count = 0;
  piece->record = record;
  piece->spare = NULL;
  return SF_OK;
}

sf_status sf_submit(sf_piece *piece, sf_function *function, const sf_launch *launch,
                    sf_error *err) {
  if (!sf_is_open(piece)) return sf_launch_function(function, launch, err);
  if (!launch->blocks) return SF_OK;
  sf_record *record = piece->record;
  int position = piece->launches + piece->current.launches++;
  sf_launch ordered = *launch;
  ordered.may_start_early |= launch->follows && position;
  ordered.is_independent = launch->follows && position && position == piece->launches &&
                           launch->blocks <= INT32_MAX && !piece->current.scratch &&
                           piece->steps[piece->end].awaited <= piece->current.finished;
  if (!ordered.is_independent) piece->current.finished = launch->follows ? piece->end : -1;
  sf_status status = sf_keep_launch(&record->sequence, position, function, &ordered, err);
  /* If this is now the last launch, later steps may have lost theirs. */
  if (status != SF_OK || record->sequence.launches.count == position + 1)
    record->steps.count = piece->noted;
  return status;
}

const sf_recorded_step *sf_recall_step(const sf_piece *piece) {
  bool has_it = piece->record && piece->noted < piece->record->steps.count;
  return has_it ? &piece->record->steps.items[piece->noted] : NULL;
}

static void move_past(sf_piece *piece, const sf_recorded_step *step, int addresses) {
  piece->end += step->steps;
  piece->launches += step->launches;
  piece->addresses = addresses;
  piece->noted++;
  piece->current = (sf_recorded_step){.finished = step->finished};
}

bool sf_repeat_step(const sf_running *run) {
  sf_piece *piece = run->piece;
  const sf_recorded_step *known = sf_recall_step(piece);
  if (!known || known->scratch != piece->current.scratch) return false;
  const sf_image_step *first = &run->image->steps.items[piece->end];
  int at = piece->addresses;
  for (const sf_image_step *step = first; step < first + known->steps; step++)
    for (int i = 0; i < step->used.count; i++)
      if (piece->record->addresses.items[at++] != run->blocks[step->used.items[i]].data)
        return false;
  move_past(piece, known, at);
  return true;
}

sf_status sf_note_step(const sf_running *run, int steps, unsigned stored, sf_error *err) {
  sf_piece *piece = run->piece;
  sf_record *record = piece->record;
  piece->current.steps = steps;
  piece->current.stored = stored;
  const sf_recorded_step *known = sf_recall_step(piece), *now = &piece->current;
  const sf_image_step *first = &run->image->steps.items[piece->end];
  int at = piece->addresses, end = at;
  for (int i = 0; i < now->steps; i++) end += first[i].used.count;
  if (!known || known->steps != now->steps || known->launches != now->launches ||
      known->finished != now->finished) {
    record->steps.count = piece->noted;
    if (!SF_RESIZE(record->addresses, end) || !SF_RESIZE(record->steps, piece->noted + 1))
      return sf_out_of_memory(err);
  }
  for (const sf_image_step *step = first; step < first + now->steps; step++)
    for (int i = 0; i < step->used.count; i++)
      record->addresses.items[at++] = run->blocks[step->used.items[i]].data;
  record->steps.items[piece->noted] = *now;
  move_past(piece, now, end);
  return SF_OK;
}

/* The graph of the oldest record that has the same kernels, which loses it. */
static sf_launch_graph *borrow_graph(record_list *own, const sf_record *record) {
  sf_record *lender = NULL;
  sf_lock();
  for (sf_record *other = own->records; other; other = other->next)
    if (other->graph && other->stream == record->stream &&
        sf_have_same_kernels(&other->sequence, &record->sequence))
      lender = other;
  sf_launch_graph *graph = lender ? lender->graph : NULL;
  if (lender) lender->graph = NULL;
  sf_unlock();
  return graph;
}

static bool make_graph_if_affordable(record_list *own, sf_record *record, int most_owed) {
  if (own->debt >= most_owed * GRAPH_PRICE) return false;
  own->debt += GRAPH_PRICE;
  record->graph = sf_make_launch_graph(&record->sequence);
  return record->graph;
}

/* A call that has come again gets a graph of its own. A new one updates that of another. */
static void find_graph(record_list *own, sf_record *record, bool is_known) {
  if (own->debt > 0) own->debt--;
  if (record->graph || (is_known && make_graph_if_affordable(own, record, MOST_RECORDS / 2)))
    return;
  record->graph = borrow_graph(own, record);
  if (!record->graph) make_graph_if_affordable(own, record, MOST_RECORDS);
}

/* Returns the record that had to make room, or NULL: the oldest, or better one with no graph. */
static sf_record *keep_record(record_list *own, sf_record *record) {
  sf_lock();
  record->next = own->records;
  own->records = record;
  int count = 1;
  sf_record *before_oldest = NULL, *before_bare = NULL;
  for (sf_record *before = record; before->next; before = before->next, count++) {
    before_oldest = before;
    if (!before->next->graph && count >= MOST_RECORDS / 2) before_bare = before;
  }
  sf_record *removed = count > MOST_RECORDS
                           ? unlink_record(&own->records, before_bare ? before_bare : before_oldest)
                           : NULL;
  sf_unlock();
  return removed;
}

sf_status sf_launch_piece(const sf_running *run, sf_error *err) {
  sf_piece *piece = run->piece;
  sf_record *record = piece->record;
  record_list *own = &piece->records->lists[piece->first];
  void *stream = run->host->stream;
  piece->record = NULL;
  record->inputs = piece->inputs;
  record->steps.count = piece->noted;
  record->sequence.launches.count = piece->launches;
  if (record->graph && !sf_have_same_kernels(&record->graph->given, &record->sequence)) {
    sf_destroy_launch_graph(record->graph);
    record->graph = NULL;
  }
  bool is_long = piece->launches >= FEWEST_LAUNCHES;
  bool may_replay = is_long && !sf_is_capturing(run->program->machine, stream);
  if (may_replay) find_graph(own, record, piece->is_known);
  sf_status status = may_replay && record->graph
                         ? sf_replay_graph(record->graph, &record->sequence, stream, err)
                         : sf_launch_sequence(&record->sequence, stream, err);
  if (is_long) record = keep_record(own, record);
  if (record && !record->graph && !piece->spare)
    piece->spare = record;
  else
    sf_discard_record(record);
  return status;
}
