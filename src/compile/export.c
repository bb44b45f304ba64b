/* Writing a graph as a bundle: see runtime/bundle.h. */
#include "compile/compilation.h"
#include "compile/pack.h"
#include "device/named.h"
#include "shapefuse/memory.h"
#include "shapefuse/text.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define LAST_TENSOR "shapefuse.program"

typedef struct weight {
  const sf_weight *given;
  sf_stored_weight stored;
  const struct weight *original; /* an earlier one with the same memory, or NULL */
  int case_number;
  sf_stored_weight *entry; /* in its case's table */
} weight;

/* Something in the last tensor, and the span that leads to it. */
typedef struct {
  const void *data;
  sf_stored_span *span;
} part;

typedef struct {
  sf_arena arena;
  sf_export_options options;
  int target_count;
  const sf_machine **machines;
  char *text;          /* of the case being built */
  sf_program *program; /* for the target being built */
  SF_LIST(weight *) weights;
  SF_LIST(part) parts;
  sf_stored_trailer trailer;
  int file;
} exporter;

static const char *safetensors_name(sf_dtype dtype) {
  static const char *const names[SF_DTYPE_COUNT] = {[SF_BOOL] = "BOOL",
                                                    [SF_UINT8] = "U8",
                                                    [SF_INT8] = "I8",
                                                    [SF_INT16] = "I16",
                                                    [SF_INT32] = "I32",
                                                    [SF_INT64] = "I64",
                                                    [SF_FLOAT16] = "F16",
                                                    [SF_BFLOAT16] = "BF16",
                                                    [SF_FLOAT32] = "F32",
                                                    [SF_FLOAT64] = "F64",
                                                    [SF_FLOAT8_E4M3FN] = "F8_E4M3",
                                                    [SF_FLOAT8_E5M2] = "F8_E5M2"};
  return names[dtype];
}

static bool needs_escapes(const char *name) {
  for (; *name; name++)
    if ((unsigned char)*name < ' ' || *name == '"' || *name == '\\') return true;
  return false;
}

static sf_status failed_io(sf_error *err) { return sf_fail(err, SF_ERR_IO, "%s", strerror(errno)); }

static sf_status describe_weight(const sf_graph *graph, const sf_weight *given, weight *out,
                                 sf_error *err) {
  if (!given->name || needs_escapes(given->name) || !strcmp(given->name, LAST_TENSOR) ||
      !strcmp(given->name, "__metadata__"))
    return sf_fail(err, SF_ERR_INVALID,
                   "a weight needs a name of its own, without quotes, backslashes or control "
                   "characters.");
  int at = 0;
  sf_port port;
  while (sf_graph_input(graph, at, &port) && strcmp(port.name, given->name) != 0) at++;
  if (at == sf_graph_input_count(graph) || port.kind != SF_PORT_TENSOR)
    return sf_fail(err, SF_ERR_INVALID, "the weight '%s' is no tensor input of the program.",
                   given->name);
  const sf_tensor *tensor = &given->tensor;
  if (tensor->dtype != port.dtype || tensor->rank != port.rank)
    return sf_fail(err, SF_ERR_DTYPE, "the weight '%s' must be %s, of rank %d.", given->name,
                   sf_dtype_name(port.dtype), port.rank);
  *out = (weight){
      given, .stored = {.input = (uint64_t)at, .dtype = port.dtype, .rank = (uint32_t)port.rank}};
  memcpy(out->stored.sizes, tensor->sizes, sizeof *tensor->sizes * (size_t)port.rank);
  memcpy(out->stored.strides, tensor->strides, sizeof *tensor->strides * (size_t)port.rank);
  int64_t extent = sf_weight_extent(&out->stored);
  if (extent < 0)
    return sf_fail(err, SF_ERR_SHAPE, "the weight '%s' has a negative size or stride. Pass a copy.",
                   given->name);
  out->stored.data.bytes = (uint64_t)extent * (uint64_t)sf_dtype_bytes(port.dtype);
  return SF_OK;
}

static int by_input(const void *a, const void *b) {
  return (int)((const weight *)a)->stored.input - (int)((const weight *)b)->stored.input;
}

static void add_weight(exporter *self, weight *own) {
  const sf_tensor *tensor = &own->given->tensor;
  for (int i = 0; i < self->weights.count && !own->original; i++) {
    const weight *other = self->weights.items[i];
    if (other->given->tensor.data == tensor->data && other->stored.dtype == own->stored.dtype &&
        other->stored.data.bytes == own->stored.data.bytes)
      own->original = other;
  }
  SF_PUSH(&self->arena, self->weights, own);
}

static sf_status describe_weights(const sf_case *given, weight *all, sf_error *err) {
  for (int i = 0; i < given->weight_count; i++)
    SF_TRY(describe_weight(given->graph, &given->weights[i], &all[i], err));
  qsort(all, (size_t)given->weight_count, sizeof *all, by_input);
  for (int i = 1; i < given->weight_count; i++)
    if (!by_input(&all[i], &all[i - 1]))
      return sf_fail(err, SF_ERR_INVALID, "the weight '%s' is given twice.", all[i].given->name);
  return SF_OK;
}

static void add_part(exporter *self, sf_stored_span *span, const void *data, size_t bytes) {
  span->bytes = bytes;
  SF_PUSH(&self->arena, self->parts, (part){data, span});
}

static sf_status refuse_calls(const sf_image *image, sf_error *err) {
  for (int i = 0; i < image->steps.count; i++)
    if (image->steps.items[i].kind == SF_RUN_CALL)
      return sf_fail(err, SF_ERR_INVALID,
                     "the call \"%s\" needs its host, which a bundle lacks. Compute it outside.",
                     image->steps.items[i].name);
  return SF_OK;
}

/* It is built from the stored text, as a later release would build it. */
static sf_status add_image(exporter *self, const sf_machine *machine, int count,
                           const sf_bound_weight *bound, sf_stored_image *out, sf_error *err) {
  sf_program *program;
  SF_TRY(sf_compile_stored(self->text, &self->trailer, machine, &program, err));
  self->program = program;
  const sf_image *image = program->image;
  SF_TRY(refuse_calls(image, err));
  SF_TRY(sf_precompile_with(self->program, count, bound, err));
  sf_archive archive = {.arena = &self->arena};
  sf_pack_image(sf_pack_root(&archive, image, sizeof *image));
  sf_blob packed = sf_finish_archive(&archive);
  add_part(self, &out->archive, packed.data, packed.size);
  snprintf(out->target, sizeof out->target, "%s", machine->name);
  sf_program_destroy(self->program);
  self->program = NULL;
  return SF_OK;
}

static sf_status open_machines(exporter *self, sf_error *err) {
  self->target_count = (int)sf_max(self->options.target_count, 1);
  const sf_machine **machines = self->machines =
      SF_NEW(&self->arena, const sf_machine *, self->target_count);
  for (int i = 0; i < self->options.target_count; i++)
    SF_TRY(sf_open_named_machine(self->options.targets[i], &machines[i], err));
  if (self->options.target_count) return SF_OK;
  SF_TRY(sf_open_real_machine(self->options.device, machines, err));
  return sf_open_named_machine(sf_target_name(*machines, 0), machines, err);
}

/* A table is added after the parts whose spans it holds, which are settled first. */
static sf_status add_case(exporter *self, const sf_case *given, int number, sf_stored_case *out,
                          sf_error *err) {
  sf_arena *arena = &self->arena;
  int count = given->weight_count;
  weight *weights = SF_NEW(arena, weight, count);
  sf_stored_weight *table = SF_NEW(arena, sf_stored_weight, count);
  sf_bound_weight *bound = SF_NEW(arena, sf_bound_weight, count);
  free(self->text);
  self->text = NULL;
  SF_TRY(sf_graph_print(given->graph, &self->text, err));
  SF_TRY(describe_weights(given, weights, err));
  for (int i = 0; i < count; i++) {
    weights[i].case_number = number;
    weights[i].entry = &table[i];
    bound[i] = (sf_bound_weight){(int)weights[i].stored.input, weights[i].given->tensor};
    add_weight(self, &weights[i]);
  }
  add_part(self, &out->graph, sf_arena_string(arena, self->text), strlen(self->text) + 1);
  add_part(self, &out->weights, table, sizeof *table * (size_t)count);
  sf_stored_image *images = SF_NEW(arena, sf_stored_image, self->target_count);
  for (int i = 0; i < self->target_count; i++)
    SF_TRY(add_image(self, self->machines[i], count, bound, &images[i], err));
  add_part(self, &out->images, images, sizeof *images * (size_t)self->target_count);
  return SF_OK;
}

/* What is not row-major is shown as the vector of its memory. */
static void add_tensor(sf_text *header, const char *name, sf_stored_weight tensor) {
  int64_t inner = 1;
  bool is_row_major = true;
  for (int axis = (int)tensor.rank - 1; axis >= 0; inner *= tensor.sizes[axis--])
    is_row_major &= tensor.sizes[axis] == 1 || tensor.strides[axis] == inner;
  if (!is_row_major) tensor.sizes[0] = sf_weight_extent(&tensor), tensor.rank = 1;
  sf_text_add(header, ",\"%s\":{\"dtype\":\"%s\",\"shape\":[", name,
              safetensors_name((sf_dtype)tensor.dtype));
  for (uint32_t axis = 0; axis < tensor.rank; axis++)
    sf_text_add(header, "%s%" PRId64, axis ? "," : "", tensor.sizes[axis]);
  sf_text_add(header, "],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", tensor.data.offset,
              tensor.data.offset + tensor.data.bytes);
}

/* Gives every span its offset from the end of the header, and returns their total. */
static uint64_t lay_out(exporter *self, sf_text *header) {
  uint64_t end = 0;
  sf_text_add(header, SF_BUNDLE_START);
  /* The format allows no gaps, so those whose length keeps the next one aligned come first. */
  for (uint64_t alignment = SF_BUNDLE_ALIGNMENT; alignment; alignment /= 2)
    for (int i = 0; i < self->weights.count; i++) {
      weight *own = self->weights.items[i];
      uint64_t bits = own->stored.data.bytes | SF_BUNDLE_ALIGNMENT;
      if (own->original || (bits & -bits) != alignment) continue;
      own->stored.data.offset = end;
      end += own->stored.data.bytes;
      const char *name = own->given->name;
      add_tensor(header,
                 own->case_number ? sf_format(&self->arena, "%s@%d", name, own->case_number) : name,
                 own->stored);
    }
  sf_stored_weight last = {.data.offset = end, .dtype = SF_UINT8, .rank = 1, .strides = {1}};
  for (int i = 0; i < self->parts.count; i++) {
    self->parts.items[i].span->offset = end += -end % 8;
    end += self->parts.items[i].span->bytes;
  }
  end += -end % 8 + sizeof self->trailer;
  last.sizes[0] = (int64_t)(last.data.bytes = end - last.data.offset);
  add_tensor(header, LAST_TENSOR, last);
  sf_text_add(header, "}%*s", (int)(-(header->length + 1 + sizeof end) % SF_BUNDLE_ALIGNMENT), "");
  return end;
}

static sf_status put(const exporter *self, uint64_t offset, const void *data, size_t bytes,
                     sf_error *err) {
  bool is_put =
      lseek(self->file, (off_t)offset, SEEK_SET) >= 0 && sf_write_file(self->file, data, bytes);
  return is_put ? SF_OK : failed_io(err);
}

static sf_status put_weight(const exporter *self, const sf_tensor *given, sf_stored_span span,
                            sf_error *err) {
  if (given->device.kind == SF_DEVICE_CPU)
    return put(self, span.offset, given->data, span.bytes, err);
  sf_tensor here = {.dtype = SF_UINT8, .rank = 1, .sizes = {(int64_t)span.bytes}, .strides = {1}};
  sf_tensor there = here;
  there.data = given->data, there.device = given->device;
  SF_TRY(sf_allocate(&here, NULL, err));
  sf_status status = sf_copy(&here, &there, NULL, err);
  if (status == SF_OK) status = put(self, span.offset, here.data, span.bytes, err);
  sf_release(&here);
  return status;
}

static sf_status seal(exporter *self, uint64_t size, sf_error *err) {
  uint64_t last = size - sizeof self->trailer;
  SF_TRY(put(self, last, &self->trailer, sizeof self->trailer, err));
  char *written = mmap(NULL, size, PROT_READ, MAP_SHARED, self->file, 0);
  if (written == MAP_FAILED) return failed_io(err);
  self->trailer.checksum = sf_bundle_checksum((sf_blob){written, size});
  munmap(written, size);
  SF_TRY(put(self, last, &self->trailer, sizeof self->trailer, err));
  return fsync(self->file) ? failed_io(err) : SF_OK;
}

static sf_status write_file(exporter *self, sf_error *err) {
  sf_text header = {.arena = &self->arena};
  uint64_t data_bytes = lay_out(self, &header), length = header.length;
  uint64_t start = sizeof length + length;
  SF_TRY(put(self, 0, &length, sizeof length, err));
  SF_TRY(put(self, sizeof length, header.chars, length, err));
  for (int i = 0; i < self->weights.count; i++) {
    const weight *own = self->weights.items[i];
    *own->entry = own->stored;
    own->entry->data.offset = start + (own->original ? own->original : own)->stored.data.offset;
    if (!own->original) SF_TRY(put_weight(self, &own->given->tensor, own->entry->data, err));
  }
  for (const part *own = self->parts.items; own < self->parts.items + self->parts.count; own++)
    SF_TRY(put(self, own->span->offset += start, own->data, own->span->bytes, err));
  return seal(self, start + data_bytes, err);
}

static sf_status export(exporter *self, int count, const sf_case *cases, sf_error *err) {
  sf_stored_trailer *trailer = &self->trailer;
  const char *notes = self->options.notes ? self->options.notes : "";
  trailer->version = SF_BUNDLE_VERSION;
  trailer->is_deterministic = self->options.is_deterministic;
  trailer->allows_tf32 = self->options.allows_tf32;
  memcpy(trailer->build_id, sf_build_id, sizeof trailer->build_id);
  memcpy(trailer->magic, SF_BUNDLE_MAGIC, sizeof trailer->magic);
  SF_TRY(open_machines(self, err));
  sf_stored_case *table = SF_NEW(&self->arena, sf_stored_case, count);
  for (int i = 0; i < count; i++) SF_TRY(add_case(self, &cases[i], i, &table[i], err));
  add_part(self, &trailer->cases, table, sizeof *table * (size_t)count);
  add_part(self, &trailer->notes, notes, strlen(notes) + 1);
  return write_file(self, err);
}

static sf_status rescued_export(exporter *self, int count, const sf_case *cases, sf_error *err) {
  sf_status status;
  SF_RESCUED(status, export(self, count, cases, err), sf_out_of_memory(err));
  return status;
}

static int count_arguments(const sf_case *own) {
  return sf_graph_input_count(own->graph) - own->weight_count;
}

static sf_status check_cases(int count, const sf_case *cases, sf_error *err) {
  if (!cases || count < 1 || count > SF_MOST_CASES)
    return sf_fail(err, SF_ERR_INVALID, "sf_export takes 1 to %d cases.", SF_MOST_CASES);
  for (const sf_case *own = cases; own < cases + count; own++) {
    if (!own->graph || own->weight_count < 0 || (own->weight_count && !own->weights))
      return sf_fail(err, SF_ERR_INVALID, "sf_export got NULL. Give a case its graph and weights.");
    if (count_arguments(own) != count_arguments(cases) ||
        sf_graph_output_count(own->graph) != sf_graph_output_count(cases->graph))
      return sf_fail(err, SF_ERR_INVALID, "the cases must have the same arguments and results.");
  }
  return SF_OK;
}

sf_status sf_export(int case_count, const sf_case *cases, const sf_export_options *options,
                    const char *path, sf_error *err) {
  static atomic_uint exports;
  if (options) SF_TRY(SF_CHECK_SIZE(sf_export_options, options, err));
  sf_export_options asked = options ? *options : (sf_export_options){0};
  SF_TRY(check_cases(case_count, cases, err));
  if (!path || asked.target_count < 0 || (asked.target_count && !asked.targets))
    return sf_fail(err, SF_ERR_INVALID, "sf_export got NULL. Pass a path, and the targets' names.");
  struct timespec now; /* a process that was killed may have had the same number */
  clock_gettime(CLOCK_REALTIME, &now);
  char *aside = NULL;
  if (asprintf(&aside, "%s.%d.%u.%ld", path, getpid(), ++exports, now.tv_nsec) < 0)
    return sf_out_of_memory(err);
  exporter self = {.options = asked,
                   .file = open(aside, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666)};
  sf_status status = self.file < 0 ? failed_io(err) : rescued_export(&self, case_count, cases, err);
  if (self.file >= 0 && (close(self.file) || (status == SF_OK && rename(aside, path))) &&
      status == SF_OK)
    status = failed_io(err);
  if (status != SF_OK && self.file >= 0) unlink(aside);
  if (status != SF_OK) sf_add_context(err, "cannot export %s", path);
  sf_program_destroy(self.program);
  sf_arena_free(&self.arena);
  free(self.text);
  free(aside);
  return status;
}
