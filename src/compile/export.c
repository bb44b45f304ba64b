/* Writing a program as a bundle: see runtime/bundle.h. */
#include "shapefuse/bundle.h"

#include "compile/compilation.h"
#include "compile/pack.h"
#include "runtime/bundle.h"
#include "shapefuse/memory.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { DATA_ALIGNMENT = 64 };

#define IMAGE_TENSOR "shapefuse.image"

typedef struct {
  const sf_weight *given;
  int argument;
  uint64_t bytes;
} weight;

typedef struct {
  sf_arena arena;
  const sf_program *program;
  sf_bundle bundle;
  weight *weights; /* in the order of the file */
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

static sf_status find_input(const sf_binder *binder, const sf_weight *given, weight *out,
                            sf_error *err) {
  if (!given->name || needs_escapes(given->name) || !strcmp(given->name, IMAGE_TENSOR))
    return sf_fail(err, SF_ERR_INVALID,
                   "a weight needs a name of its own, without quotes, backslashes or control "
                   "characters.");
  int at = 0;
  while (at < binder->arguments.count && strcmp(binder->arguments.items[at].name, given->name) != 0)
    at++;
  if (at == binder->arguments.count || !binder->arguments.items[at].is_tensor)
    return sf_fail(err, SF_ERR_INVALID, "the weight '%s' is no tensor input of the program.",
                   given->name);
  const sf_expected *expected = &binder->arguments.items[at];
  if (given->tensor.dtype != expected->dtype || given->tensor.rank != expected->rank)
    return sf_fail(err, SF_ERR_DTYPE, "the weight '%s' must be %s, of rank %d.", given->name,
                   sf_dtype_name(expected->dtype), expected->rank);
  *out = (weight){given, at, (uint64_t)sf_dtype_bytes(expected->dtype)};
  for (int axis = 0; axis < expected->rank; axis++)
    out->bytes *= (uint64_t)given->tensor.sizes[axis];
  return SF_OK;
}

static int by_argument(const void *a, const void *b) {
  return ((const weight *)a)->argument - ((const weight *)b)->argument;
}

/* The format allows no gaps, so those whose length keeps the next one aligned come first. */
static int by_alignment(const void *a, const void *b) {
  int first = __builtin_ctzll(((const weight *)a)->bytes | DATA_ALIGNMENT);
  int second = __builtin_ctzll(((const weight *)b)->bytes | DATA_ALIGNMENT);
  return first == second ? by_argument(a, b) : second - first;
}

static sf_status bind_weights(exporter *self, int count, const sf_weight *given, sf_error *err) {
  weight *all = self->weights = SF_NEW(&self->arena, weight, count);
  for (int i = 0; i < count; i++)
    SF_TRY(find_input(self->program->image->binder, &given[i], &all[i], err));
  qsort(all, (size_t)count, sizeof *all, by_argument);
  self->bundle.weight_count = count;
  self->bundle.weights = SF_NEW(&self->arena, sf_bound_weight, count);
  self->bundle.weight_offsets = SF_NEW(&self->arena, uint64_t, count);
  for (int i = 0; i < count; i++) {
    if (i && all[i].argument == all[i - 1].argument)
      return sf_fail(err, SF_ERR_INVALID, "the weight '%s' is given twice.", all[i].given->name);
    const sf_tensor *from = &all[i].given->tensor;
    sf_tensor *to = &self->bundle.weights[i].tensor;
    self->bundle.weights[i].argument = all[i].argument;
    *to = (sf_tensor){.dtype = from->dtype, .rank = from->rank};
    memcpy(to->sizes, from->sizes, sizeof *to->sizes * (size_t)from->rank);
    SF_TRY(sf_set_row_major(to, err));
    all[i].argument = i; /* from here on, its place in the bundle */
  }
  qsort(all, (size_t)count, sizeof *all, by_alignment);
  return SF_OK;
}

static sf_blob packed_bundle(exporter *self) {
  const sf_bundle *bundle = &self->bundle;
  sf_archive archive = {.arena = &self->arena};
  sf_packed packed = sf_pack_root(&archive, bundle, sizeof *bundle);
  SF_PACK(packed, bundle->weights, bundle->weight_count);
  SF_PACK(packed, bundle->weight_offsets, bundle->weight_count);
  sf_pack_image(SF_PACK(packed, bundle->image, 1));
  return sf_finish_archive(&archive);
}

static void add_tensor(sf_text *header, const char *name, const sf_tensor *tensor, uint64_t begin,
                       uint64_t end) {
  sf_text_add(header, "%s\"%s\":{\"dtype\":\"%s\",\"shape\":[", header->length ? "," : "{", name,
              safetensors_name(tensor->dtype));
  for (int axis = 0; axis < tensor->rank; axis++)
    sf_text_add(header, "%s%" PRId64, axis ? "," : "", tensor->sizes[axis]);
  sf_text_add(header, "],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", begin, end);
}

static sf_status put(const exporter *self, const void *data, size_t bytes, sf_error *err) {
  return sf_write_file(self->file, data, bytes) ? SF_OK
                                                : sf_fail(err, SF_ERR_IO, "%s", strerror(errno));
}

static sf_status put_weight(const exporter *self, const weight *own, sf_error *err) {
  sf_tensor here = self->bundle.weights[own->argument].tensor;
  SF_TRY(sf_allocate(&here, NULL, err));
  sf_status status = sf_copy(&here, &own->given->tensor, NULL, err);
  if (status == SF_OK) status = put(self, here.data, own->bytes, err);
  sf_release(&here);
  if (status != SF_OK) sf_add_context(err, "the weight '%s'", own->given->name);
  return status;
}

static sf_status write_bundle(exporter *self, sf_error *err) {
  sf_text header = {.arena = &self->arena};
  uint64_t end = 0;
  for (const weight *own = self->weights; own < self->weights + self->bundle.weight_count; own++) {
    self->bundle.weight_offsets[own->argument] = end;
    add_tensor(&header, own->given->name, &own->given->tensor, end, end + own->bytes);
    end += own->bytes;
  }
  self->bundle.weight_bytes = end;
  sf_blob archive = packed_bundle(self);
  sf_bundle_trailer trailer = {.archive_bytes = archive.size,
                               .checksum = sf_archive_checksum(archive),
                               .magic = SF_BUNDLE_MAGIC};
  uint64_t last = archive.size + sizeof trailer;
  add_tensor(&header, IMAGE_TENSOR,
             &(sf_tensor){.dtype = SF_UINT8, .rank = 1, .sizes = {(int64_t)last}}, end, end + last);
  sf_text_add(&header, "}%*s", (int)(-(header.length + 1 + sizeof end) % DATA_ALIGNMENT), "");
  uint64_t header_bytes = header.length;
  trailer.file_bytes = sizeof header_bytes + header_bytes + end + last;
  memcpy(trailer.build_id, sf_build_id, sizeof trailer.build_id);

  SF_TRY(put(self, &header_bytes, sizeof header_bytes, err));
  SF_TRY(put(self, header.chars, header.length, err));
  for (int i = 0; i < self->bundle.weight_count; i++)
    SF_TRY(put_weight(self, &self->weights[i], err));
  SF_TRY(put(self, archive.data, archive.size, err));
  SF_TRY(put(self, &trailer, sizeof trailer, err));
  return fsync(self->file) ? sf_fail(err, SF_ERR_IO, "%s", strerror(errno)) : SF_OK;
}

static sf_status export(exporter *self, int count, const sf_weight *weights, sf_error *err) {
  SF_TRY(bind_weights(self, count, weights, err));
  SF_TRY(sf_precompile_with(self->program, count, self->bundle.weights, err));
  return write_bundle(self, err);
}

static sf_status rescued_export(exporter *self, int count, const sf_weight *weights,
                                sf_error *err) {
  sf_status status;
  SF_RESCUED(status, export(self, count, weights, err), sf_out_of_memory(err));
  return status;
}

sf_status sf_export(sf_program *program, int weight_count, const sf_weight *weights,
                    const char *path, sf_error *err) {
  static atomic_uint exports;
  SF_TRY(sf_require_compiled(program, "sf_export", err));
  if (!path || weight_count < 0 || (weight_count && !weights))
    return sf_fail(err, SF_ERR_INVALID, "sf_export got NULL. Pass the weights and a path.");
  char *aside = NULL;
  if (asprintf(&aside, "%s.%d.%u", path, getpid(), ++exports) < 0) return sf_out_of_memory(err);
  exporter self = {.program = program,
                   .bundle = {.image = program->image,
                              .device = program->machine->device.kind,
                              .target = sf_target_digest(program->machine)},
                   .file = open(aside, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)};
  sf_status status = self.file < 0 ? sf_fail(err, SF_ERR_IO, "%s", strerror(errno))
                                   : rescued_export(&self, weight_count, weights, err);
  if (self.file >= 0 && (close(self.file) || (status == SF_OK && rename(aside, path))) &&
      status == SF_OK)
    status = sf_fail(err, SF_ERR_IO, "%s", strerror(errno));
  if (status != SF_OK && self.file >= 0) unlink(aside);
  if (status != SF_OK) sf_add_context(err, "cannot export %s", path);
  sf_arena_free(&self.arena);
  free(aside);
  return status;
}
