/* Cutting a sort into launches: one sorts pieces of each row, and the others join their runs. */
#include "runtime/sorting/sorting.h"

#include "runtime/buffers.h"
#include "runtime/replay.h"

enum {
  TILE = SF_SORT_THREADS * SF_SORT_ITEMS,
  LEAST_SHRINKING = 8, /* for a GPU to sort runs again, in place of merging them */
  LEAST_CPU_SHARE = 1 << 14,
  LEAST_CPU_ROOM = 12
};

static int64_t size_of(const sf_running *run, const sf_tensor_slots *x, int axis) {
  return run->slots[x->sizes[axis]];
}

static int64_t item_bytes(const sf_image_step *step) {
  return sf_dtype_bytes(step->operands->dtype) == 8 ? 16 : 8;
}

void sf_sort_class(const sf_image_step *step, sf_class *out_class) {
  memset(out_class, 0, offsetof(sf_class, forms));
  out_class->tiling.operand_dtype = (uint8_t)step->operands->dtype;
}

static void cut(sf_sort_params *p, int64_t span) {
  p->span = span;
  p->pieces = sf_ceildiv(p->length, span);
  p->run = sf_min(p->count, span);
  p->next_length = (p->pieces - 1) * p->run + sf_min(p->run, p->length - (p->pieces - 1) * span);
}

/* `p` holds what the launch before made. */
static sf_sort_launch plan_for_gpu(const sf_image_step *step, sf_sort_params p) {
  bool merges = p.run * LEAST_SHRINKING > TILE;
  if (merges) {
    cut(&p, 2 * p.run);
    p.parts = sf_ceildiv(sf_min(p.run, p.length), TILE);
    p.blocks = p.rows * p.pieces * p.parts;
  } else {
    /* Only a block with one piece can drop most of it unsorted. */
    bool drops = p.count * LEAST_SHRINKING <= p.length && p.length > TILE / 4;
    int64_t least = drops ? TILE : sf_max(sf_min(p.length, TILE), SF_SORT_ITEMS);
    p.span_bits = 64 - __builtin_clzll((uint64_t)least - 1);
    cut(&p, INT64_C(1) << p.span_bits);
    p.blocks = sf_ceildiv(p.rows, TILE / p.span) * p.pieces;
  }
  size_t shared_bytes = (size_t)((TILE + TILE / 16 + SF_SORT_THREADS / 32 + 1) * item_bytes(step));
  return (sf_sort_launch){merges ? SF_MERGE_PIECES : SF_SORT_PIECES,
                          {.blocks = p.blocks,
                           .threads = {SF_SORT_THREADS, 1, 1},
                           .follows = true,
                           .shared_bytes = shared_bytes},
                          p};
}

/* A row is cut only where there are too few for the threads. */
static sf_sort_launch plan_for_cpu(int workers, sf_sort_params p) {
  bool merges = p.run > 0;
  int64_t threads = sf_max(sf_min(workers, p.rows * p.length / LEAST_CPU_SHARE), 1);
  if (merges) {
    cut(&p, 2 * p.run);
    p.parts = sf_ceildiv(threads, p.rows * p.pieces);
  } else {
    cut(&p, sf_ceildiv(p.length, sf_max(threads / p.rows, 1)));
    p.spare_items = sf_min(p.span, 3 * p.count + LEAST_CPU_ROOM);
  }
  p.blocks = sf_min(threads, p.rows * p.pieces * p.parts);
  return (sf_sort_launch){merges ? SF_MERGE_PIECES : SF_SORT_PIECES,
                          {.blocks = p.blocks, .threads = {(int)p.blocks}},
                          p};
}

int sf_plan_sort(const sf_running *run, const sf_image_step *step, sf_sort_launch *out_launches) {
  const sf_tensor_slots *x = step->operands;
  sf_sort_params p = {.row_stride = run->slots[x->strides[0]],
                      .step = run->slots[x->strides[1]],
                      .rows = size_of(run, x, 0),
                      .length = size_of(run, x, 1),
                      .count = size_of(run, step->results, 1),
                      .parts = 1,
                      .is_descending = step->product.product.sort.is_descending};
  int count = 0;
  while (p.rows && p.count && p.length <= INT32_MAX && p.pieces != 1) {
    out_launches[count] =
        run->program->machine->is_cuda ? plan_for_gpu(step, p) : plan_for_cpu(run->workers, p);
    p = out_launches[count++].params;
    p.length = p.next_length;
  }
  return count;
}

/* A library's radix sort makes a pass for each byte, where merging makes one for each doubling.
 * Times are picoseconds on an H200. */
bool sf_generates_sort(const sf_running *run, const sf_image_step *step) {
  enum { TILE_SORT = 16, MERGE = 7, LAUNCH = 5000000, LIBRARY_CALL = 60000000 };
  enum { RADIX_PASS = 12, SELECTING_PASS = 6, KEEPING_ROWS_APART = 26 };
  if (step->product.library == SF_LIBRARY_NONE) return true;
  int64_t length = size_of(run, step->operands, 1), count = size_of(run, step->results, 1);
  if (length > INT32_MAX) return false;
  if (count <= SF_SORT_THREADS) return true;
  sf_sort_launch launches[SF_MOST_SORT_LAUNCHES];
  double rows = (double)size_of(run, step->operands, 0), own = 0;
  double bytes = sf_dtype_bytes(step->operands->dtype), words = (double)item_bytes(step) / 8;
  for (int i = sf_plan_sort(run, step, launches) - 1; i >= 0; i--)
    own += LAUNCH + rows * (double)launches[i].params.length * words * (i ? MERGE : TILE_SORT);
  double sorting = (double)count * (bytes * RADIX_PASS + (rows > 1 ? KEEPING_ROWS_APART : 0));
  double selecting = count < length ? (double)length * bytes * SELECTING_PASS : 0;
  return length <= TILE || own <= LIBRARY_CALL + 1.2 * rows * (sorting + selecting);
}

static void *result_data(const sf_running *run, const sf_image_step *step, int slot) {
  int position = sf_slot_position(step->product.product.results, slot);
  int buffer = position < 0 ? 0 : step->results[position].buffer;
  return buffer ? run->blocks[buffer].data : NULL;
}

/* The launches write to the two halves of the scratch in turn. The first borrows the second. */
static sf_status launch_all(const sf_running *run, const sf_image_step *step,
                            const sf_variant *variant, sf_sort_launch *launches, int count,
                            char *const halves[2], sf_error *err) {
  sf_tensor x;
  sf_locate_tensor(run, step->operands, &x);
  for (int i = 0; i < count; i++) {
    sf_sort_params *p = &launches[i].params;
    p->x = x.data;
    p->from = i ? halves[(i - 1) % 2] : NULL;
    p->to = i < count - 1 ? halves[i % 2] : NULL;
    p->spare = halves[1];
    p->values = result_data(run, step, SF_SORTED_VALUES);
    p->places = result_data(run, step, SF_SORTED_PLACES);
    sf_launch *launch = &launches[i].launch;
    launch->may_start_early = i && launch->follows;
    launch->stream = run->host->stream;
    launch->params = p;
    launch->params_bytes = sizeof *p;
    SF_TRY(sf_submit(run->piece, variant->entries[launches[i].entry].function, launch, err));
  }
  return SF_OK;
}

sf_status sf_run_sort(const sf_running *run, int number, sf_error *err) {
  const sf_image_step *step = &run->image->steps.items[number];
  if (size_of(run, step->operands, 1) > INT32_MAX)
    return sf_fail(err, SF_ERR_LIMIT, "sort has rows of over %d elements. Sort them in parts.",
                   INT32_MAX);
  sf_sort_launch launches[SF_MOST_SORT_LAUNCHES];
  int count = sf_plan_sort(run, step, launches);
  if (!count) return SF_OK;
  const sf_family *family = sf_family_of(run->image, step);
  sf_class class;
  sf_sort_class(step, &class);
  sf_variant *variant = sf_find_variant(family, &class);
  if (!variant || !variant->module)
    SF_TRY(sf_obtain_variant(run, number, family, &class, &variant, err));

  const sf_sort_params *first = &launches->params;
  int64_t runs = first->rows * first->next_length;
  int64_t even = count > 1 ? runs : 0;
  int64_t odd = sf_max(count > 2 ? runs : 0, 2 * first->spare_items * first->blocks);
  sf_memory_block scratch = {0};
  if (even + odd) SF_TRY(sf_take_scratch(run, (even + odd) * item_bytes(step), &scratch, err));
  char *const halves[] = {scratch.data,
                          even ? scratch.data + even * item_bytes(step) : scratch.data};
  bool blocks = run->program->machine->device.kind == SF_DEVICE_CPU && !sf_is_open(run->piece);
  if (blocks) sf_set_blocking(run, true);
  sf_status status = launch_all(run, step, variant, launches, count, halves, err);
  if (blocks) sf_set_blocking(run, false);
  if (scratch.is_held) run->host->release(run->host->context, scratch.owner);
  return status;
}
