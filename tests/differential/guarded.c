#include "guarded.h"

#include "graph/evaluate.h"
#include "graph/products/products.h"
#include "shapefuse/memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* As a float of any width this byte is large, and as a bool it is neither value. */
enum { GARBAGE = 0x7b, ALIGNMENT = 16, GPU_MARGIN = 256 };

typedef struct {
  sf_tensor whole; /* bytes: a margin, the data and another margin */
  int64_t start, size;
  int references;
} region;

static sf_tensor vector_of_bytes(void *data, int64_t size) {
  return (sf_tensor){data, .dtype = SF_UINT8, .rank = 1, .sizes = {size}, .strides = {1}};
}

static void require(sf_status status, const sf_error *err) {
  if (status == SF_OK) return;
  fprintf(stderr, "%s\n", err->message);
  abort();
}

static void transfer(const region *place, int64_t start, int64_t size, void *here, bool uploads) {
  sf_tensor near = vector_of_bytes(here, size), far = near;
  far.data = (char *)place->whole.data + start;
  far.device = place->whole.device;
  sf_error err;
  require(sf_copy(uploads ? &far : &near, uploads ? &near : &far, NULL, &err), &err);
}

/* The data touches the page before it and the page after it in turn. */
static void map_region(region *made, bool is_at_end) {
  int64_t page = getpagesize(), size = sf_ceildiv(made->size + 1, page) * page;
  char *mapping = mmap(NULL, size + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED || mprotect(mapping + page, size, PROT_READ | PROT_WRITE)) abort();
  made->whole = vector_of_bytes(memset(mapping + page, GARBAGE, size), size);
  made->start = is_at_end ? (size - made->size) / ALIGNMENT * ALIGNMENT : 0;
}

static region *make_region(guarded_memory *memory, int64_t size) {
  region *made = SF_NEW(memory->arena, region, 1);
  *made = (region){vector_of_bytes(NULL, size + 2 * GPU_MARGIN), GPU_MARGIN, size, 1};
  memory->live++;
  if (memory->device.kind == SF_DEVICE_CPU) return map_region(made, ++memory->allocated % 4), made;
  sf_error err;
  made->whole.device = memory->device;
  require(sf_allocate(&made->whole, NULL, &err), &err);
  int64_t bytes = made->whole.sizes[0];
  transfer(made, 0, bytes, memset(sf_arena_alloc(memory->arena, bytes), GARBAGE, bytes), true);
  return made;
}

static char *data_of(const region *place) { return (char *)place->whole.data + place->start; }

static sf_status allocate(void *context, sf_tensor *tensor, sf_error *err) {
  int64_t reach = count_elements(tensor) > 0;
  for (int axis = 0; reach && axis < tensor->rank; axis++)
    reach += (tensor->sizes[axis] - 1) * tensor->strides[axis];
  if (reach < 0 || reach > 64LL * MOST_ELEMENTS)
    return sf_fail(err, SF_ERR_MEMORY, "a buffer of %" PRId64 " elements was asked for", reach);
  tensor->owner = make_region(context, reach * sf_dtype_bytes(tensor->dtype));
  tensor->data = data_of(tensor->owner);
  return SF_OK;
}

static void check_margin(guarded_memory *memory, const region *place, int64_t start, int64_t end) {
  char *margin = sf_arena_alloc(memory->arena, end - start);
  transfer(place, start, end - start, margin, false);
  for (int64_t i = 0; i < end - start; i++) memory->is_damaged |= margin[i] != GARBAGE;
}

static void release(void *context, void *owner) {
  guarded_memory *memory = context;
  region *place = owner;
  memory->is_damaged |= place->references < 1;
  if (--place->references) return;
  memory->live--;
  check_margin(memory, place, 0, place->start);
  check_margin(memory, place, place->start + place->size, place->whole.sizes[0]);
  int64_t page = getpagesize();
  if (place->whole.owner)
    sf_release(&place->whole);
  else
    munmap((char *)place->whole.data - page, place->whole.sizes[0] + 2 * page);
}

static sf_status view(void *context, const sf_tensor *base, sf_tensor *window, sf_error *err) {
  (void)context, (void)err;
  region *place = window->owner = base->owner;
  place->references++;
  return SF_OK;
}

sf_tensor upload_block(guarded_memory *memory, const block *source) {
  region *place = make_region(memory, source->size);
  transfer(place, place->start, source->size, source->bytes, true);
  sf_tensor bytes = vector_of_bytes(data_of(place), source->size);
  bytes.owner = place;
  return bytes;
}

sf_tensor download_tensor(guarded_memory *memory, const sf_tensor *tensor) {
  const region *place = tensor->owner;
  block copy = {sf_arena_alloc(memory->arena, place->size), place->size, tensor->dtype, false};
  transfer(place, place->start, place->size, copy.bytes, false);
  sf_tensor here = *tensor;
  here.device = (sf_device){SF_DEVICE_CPU, 0};
  here.owner = SF_COPY(memory->arena, &copy, 1);
  here.data = copy.bytes;
  if (!count_elements(tensor)) return here;
  int64_t first = (char *)tensor->data - data_of(place), lowest = first, highest = first;
  for (int axis = 0; axis < tensor->rank; axis++) {
    int64_t step = (tensor->sizes[axis] - 1) * tensor->strides[axis];
    *(step < 0 ? &lowest : &highest) += step * sf_dtype_bytes(tensor->dtype);
  }
  if (lowest >= 0 && highest < place->size)
    here.data = copy.bytes + first;
  else
    require(SF_ERR_INTERNAL, &(sf_error){.message = "a tensor lies outside its owner's memory"});
  return here;
}

static sf_status call(void *context, int64_t token, int operand_count, const sf_tensor *operands,
                      int size_count, const int64_t *sizes, int result_count, sf_tensor *results,
                      sf_error *err) {
  (void)token, (void)operand_count, (void)size_count, (void)sizes;
  for (sf_tensor *result = results; result < results + result_count; result++) {
    int64_t stride = 1; /* where the strides are the host's to choose, they are column-major */
    for (int axis = 0; axis < result->rank; stride *= sf_max(result->sizes[axis++], 1))
      if (result->strides[axis] < 0) result->strides[axis] = stride;
    SF_TRY(allocate(context, result, err));
    sf_tensor from = download_tensor(context, operands), to = download_tensor(context, result);
    sf_copy_elements(&to, &from);
    const region *place = result->owner;
    transfer(place, place->start, place->size, to.data, true);
  }
  return SF_OK;
}

static sf_status product(void *context, const sf_product *wanted, const sf_tensor *operands,
                         sf_tensor *result, sf_error *err) {
  guarded_memory *memory = context;
  sf_tensor here[SF_MAX_PRODUCT_OPERANDS];
  for (int i = 0; i < __builtin_popcount(wanted->operands); i++)
    here[i] = download_tensor(memory, &operands[i]);
  SF_TRY(allocate(memory, result, err));
  sf_tensor to = download_tensor(memory, result);
  sf_evaluate_product(memory->arena, wanted, here, &to);
  const region *place = result->owner;
  transfer(place, place->start, place->size, to.data, true);
  return SF_OK;
}

sf_host guarded_host(guarded_memory *memory) {
  return (sf_host){memory,       .allocate = allocate, .release = release,     .view = view,
                   .call = call, .product = product,   .size = sizeof(sf_host)};
}
