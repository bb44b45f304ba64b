/* A program from a file. Each kernel is loaded by the first call that needs it. */
#include "shapefuse/bundle.h"

#include "base/archive.h"
#include "runtime/bundle.h"
#include "shapefuse/memory.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
  sf_program program;
  sf_blob file; /* mapped */
  sf_bundle *bundle;
  size_t weights_end; /* in the file */
} loaded;

static void destroy(sf_program *program) {
  loaded *self = (loaded *)program;
  for (int i = 0; i < program->weight_count; i++) sf_release(&self->bundle->weights[i].tensor);
  free(self->bundle);
  if (self->file.data) munmap(self->file.data, self->file.size);
  free(self);
}

static sf_status not_a_bundle(sf_error *err) {
  return sf_fail(err, SF_ERR_INVALID,
                 "it is cut short, or was not written by sf_export. Copy or export it again.");
}

/* The mapping is private, so a weight that the program updates never reaches the file. */
static sf_status map_file(const char *path, sf_blob *out_file, sf_error *err) {
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  struct stat about;
  if (file < 0) return sf_fail(err, SF_ERR_IO, "%s", strerror(errno));
  bool is_long_enough = !fstat(file, &about) && S_ISREG(about.st_mode) &&
                        (size_t)about.st_size >= sizeof(sf_bundle_trailer);
  void *data = is_long_enough
                   ? mmap(NULL, (size_t)about.st_size, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0)
                   : NULL;
  int cause = errno;
  close(file);
  if (!is_long_enough) return not_a_bundle(err);
  if (data == MAP_FAILED) return sf_fail(err, SF_ERR_IO, "%s", strerror(cause));
  *out_file = (sf_blob){data, (size_t)about.st_size};
  return SF_OK;
}

static sf_status unpack(loaded *self, sf_error *err) {
  sf_bundle_trailer trailer;
  size_t end = self->file.size - sizeof trailer;
  memcpy(&trailer, self->file.data + end, sizeof trailer);
  if (memcmp(trailer.magic, SF_BUNDLE_MAGIC, sizeof trailer.magic) != 0 ||
      trailer.file_bytes != self->file.size || trailer.archive_bytes > end)
    return not_a_bundle(err);
  if (memcmp(trailer.build_id, sf_build_id, sizeof trailer.build_id) != 0)
    return sf_fail(err, SF_ERR_INVALID,
                   "another version of Shapefuse wrote it. Export it again with this one.");
  sf_blob archive = {sf_heap_alloc(trailer.archive_bytes), trailer.archive_bytes};
  if (!archive.data) return sf_out_of_memory(err);
  self->weights_end = end - archive.size;
  self->bundle = memcpy(archive.data, self->file.data + self->weights_end, archive.size);
  sf_digest checksum = sf_archive_checksum(archive);
  if (sf_same_digest(&checksum, &trailer.checksum) && sf_unpack(archive)) return SF_OK;
  return sf_fail(err, SF_ERR_INVALID, "it is damaged. Copy or export it again.");
}

static sf_status open_machine(loaded *self, const sf_device *device, sf_error *err) {
  sf_device chosen = device ? *device : (sf_device){self->bundle->device, 0};
  if (chosen.kind != self->bundle->device)
    return sf_fail(err, SF_ERR_DEVICE, "it was exported for a %s. Load it there.",
                   self->bundle->device == SF_DEVICE_CUDA ? "GPU" : "CPU");
  SF_TRY(sf_machine_open(chosen, &self->program.machine, err));
  sf_digest here = sf_target_digest(self->program.machine);
  if (sf_same_digest(&here, &self->bundle->target)) return SF_OK;
  return sf_fail(err, SF_ERR_DEVICE,
                 "its kernels are for another kind of %s. Export it on a machine like this one.",
                 chosen.kind == SF_DEVICE_CUDA ? "GPU" : "processor");
}

static sf_status place_weights(loaded *self, sf_error *err) {
  sf_bundle *bundle = self->bundle;
  sf_device device = self->program.machine->device;
  self->program.weights = bundle->weights;
  self->program.weight_count = bundle->weight_count;
  for (int i = 0; i < bundle->weight_count; i++) {
    sf_tensor *weight = &bundle->weights[i].tensor;
    weight->data =
        self->file.data + self->weights_end - bundle->weight_bytes + bundle->weight_offsets[i];
    if (device.kind == SF_DEVICE_CPU) continue;
    sf_tensor mapped = *weight;
    weight->device = device;
    SF_TRY(sf_allocate(weight, NULL, err));
    SF_TRY(sf_copy(weight, &mapped, NULL, err));
  }
  return SF_OK;
}

static sf_status load(loaded *self, const char *path, const sf_device *device, sf_error *err) {
  SF_TRY(map_file(path, &self->file, err));
  SF_TRY(unpack(self, err));
  SF_TRY(open_machine(self, device, err));
  self->program.image = self->bundle->image;
  return place_weights(self, err);
}

sf_status sf_load(const char *path, const sf_device *device, sf_program **out_program,
                  sf_error *err) {
  if (!path || !out_program)
    return sf_fail(err, SF_ERR_INVALID,
                   "sf_load got NULL. Pass a path, and a place for the program.");
  *out_program = NULL;
  loaded *self = sf_heap_alloc(sizeof *self);
  if (!self) return sf_out_of_memory(err);
  self->program.destroy = destroy;
  sf_status status = load(self, path, device, err);
  if (status == SF_OK) return *out_program = &self->program, SF_OK;
  destroy(&self->program);
  sf_add_context(err, "cannot load %s", path);
  return status;
}
