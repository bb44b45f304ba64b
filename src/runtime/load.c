/* A program from a file. Each kernel is loaded by the first call that needs it. */
#include "base/archive.h"
#include "device/named.h"
#include "runtime/bundle.h"
#include "shapefuse/memory.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* One case. The first owns the file and the others. */
typedef struct {
  sf_program program;
  sf_bundle_info info;
  sf_blob file; /* mapped */
  sf_bundle bundle;
  sf_program *rebuilt; /* owns the image, unless that was unpacked */
  sf_bound_weight *weights;
  sf_bundle_argument *arguments;
} loaded;

static loaded *next_case(const loaded *self) { return (loaded *)self->program.otherwise; }

static void destroy(sf_program *program) {
  loaded *self = (loaded *)program;
  sf_program_destroy(program->otherwise);
  for (int i = 0; i < program->weight_count; i++) sf_release(&self->weights[i].tensor);
  if (!self->rebuilt) free(program->image);
  sf_program_destroy(self->rebuilt);
  free(self->weights);
  free(self->arguments);
  if (self->file.data) munmap(self->file.data, self->file.size);
  free(self);
}

/* Anything but a regular file counts as empty. */
static sf_status map_file(const char *path, sf_blob *out_file, sf_error *err) {
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  struct stat about;
  if (file < 0) return sf_fail(err, SF_ERR_IO, "%s", strerror(errno));
  size_t size = !fstat(file, &about) && S_ISREG(about.st_mode) ? (size_t)about.st_size : 0;
  void *data = size ? mmap(NULL, size, PROT_READ, MAP_PRIVATE | MAP_POPULATE, file, 0) : NULL;
  int cause = errno;
  close(file);
  if (data == MAP_FAILED) return sf_fail(err, SF_ERR_IO, "%s", strerror(cause));
  *out_file = (sf_blob){data, size};
  return SF_OK;
}

static bool has_images_for(const sf_bundle *bundle, sf_device_kind kind) {
  for (int i = 0; i < bundle->image_count; i++)
    if (sf_target_kind(bundle->images[i].target) == kind) return true;
  return false;
}

/* The best that the machine runs, or NULL. */
static const sf_stored_image *image_for(const sf_bundle *bundle, const sf_machine *machine) {
  const char *name;
  for (int choice = 0; (name = sf_target_name(machine, choice)); choice++)
    for (int i = 0; i < bundle->image_count; i++)
      if (!strcmp(bundle->images[i].target, name)) return &bundle->images[i];
  return NULL;
}

static sf_status open_device(const sf_bundle *bundle, const sf_device *device,
                             const sf_machine **out_machine, sf_error *err) {
  if (!device && has_images_for(bundle, SF_DEVICE_CUDA)) {
    sf_status status = sf_open_real_machine((sf_device){SF_DEVICE_CUDA, 0}, out_machine, err);
    if (!has_images_for(bundle, SF_DEVICE_CPU)) return status;
    if (status == SF_OK && image_for(bundle, *out_machine)) return SF_OK;
  }
  sf_device chosen = device ? *device : (sf_device){SF_DEVICE_CPU, 0};
  if (has_images_for(bundle, chosen.kind)) return sf_open_real_machine(chosen, out_machine, err);
  return sf_fail(err, SF_ERR_DEVICE, "none is a %s. Load it elsewhere, or add a target.",
                 chosen.kind == SF_DEVICE_CUDA ? "GPU" : "CPU");
}

static sf_status name_targets(const sf_bundle *bundle, sf_status status, sf_error *err) {
  char list[256] = "";
  for (int i = 0; i < bundle->image_count; i++)
    snprintf(list + strlen(list), sizeof list - strlen(list), "%s%s", i ? ", " : "",
             bundle->images[i].target);
  sf_add_context(err, "its targets are %s", list);
  return status;
}

static sf_status unpack(loaded *self, const sf_stored_image *stored, sf_error *err) {
  sf_blob archive = {sf_heap_alloc_bulk(stored->archive.bytes), stored->archive.bytes};
  if (!archive.data) return sf_out_of_memory(err);
  self->program.image =
      memcpy(archive.data, self->bundle.file.data + stored->archive.offset, archive.size);
  self->info.target = stored->target;
  if (!sf_unpack(archive)) return sf_fail(err, SF_ERR_INVALID, "its image is damaged.");
  if (self->program.machine->is_cuda) return SF_OK;
  return sf_open_named_machine(stored->target, &self->program.machine, err);
}

static sf_status find_image(loaded *self, sf_rebuilder *rebuild, sf_error *err) {
  const sf_bundle *bundle = &self->bundle;
  const sf_machine *machine = self->program.machine;
  const sf_stored_image *stored = image_for(bundle, machine);
  if (stored && !memcmp(bundle->trailer->build_id, sf_build_id, sizeof bundle->trailer->build_id))
    return unpack(self, stored, err);
  sf_error cause = {.message = "libshapefuse_rt holds no compiler."};
  if (rebuild && rebuild(bundle, machine, &self->rebuilt, &cause) == SF_OK) {
    self->program.image = self->rebuilt->image;
    self->program.add_variants = self->rebuilt->add_variants;
    return SF_OK;
  }
  if (cause.status == SF_ERR_MEMORY) return sf_out_of_memory(err);
  if (stored)
    return sf_fail(err, SF_ERR_INVALID,
                   "its kernels are another release's. Export it again with this one. It cannot be "
                   "built again here: %s",
                   cause.message);
  const char *own = sf_target_name(machine, 0);
  sf_status status = sf_fail(
      err, SF_ERR_DEVICE,
      "this %s is %s. Export it for that target. It cannot be built again here: %s",
      machine->is_cuda ? "GPU" : "processor", own ? own : "of no known kind", cause.message);
  return name_targets(bundle, status, err);
}

/* A weight's memory as a vector: in the file, or at `data` on the program's device. */
static sf_tensor memory_of(const loaded *self, int weight, void *data) {
  sf_stored_span span = self->bundle.weights[weight].data;
  return (sf_tensor){.data = data ? data : self->bundle.file.data + span.offset,
                     .dtype = SF_UINT8,
                     .device = data ? self->info.device : (sf_device){SF_DEVICE_CPU, 0},
                     .rank = 1,
                     .sizes = {(int64_t)span.bytes},
                     .strides = {1}};
}

/* Whether any case updates the weight that has this memory. */
static bool is_state(const loaded *first, sf_stored_span data) {
  for (const loaded *each = first; each; each = next_case(each))
    for (int i = 0; i < each->bundle.weight_count; i++)
      if (each->bundle.weights[i].data.offset == data.offset &&
          each->program.image->binder->arguments.items[each->weights[i].argument].is_updated)
        return true;
  return false;
}

/* Where an earlier weight with this memory was placed, or NULL. */
static void *place_of(const loaded *first, sf_stored_span data) {
  for (const loaded *each = first; each; each = next_case(each))
    for (int i = 0; i < each->bundle.weight_count; i++)
      if (each->weights[i].tensor.data &&
          !memcmp(&each->bundle.weights[i].data, &data, sizeof data))
        return each->weights[i].tensor.data;
  return NULL;
}

static sf_status fill_weight(const loaded *self, int weight, void *stream, sf_error *err) {
  sf_tensor from = memory_of(self, weight, NULL);
  sf_tensor to = memory_of(self, weight, self->weights[weight].tensor.data);
  return sf_copy(&to, &from, stream, err);
}

/* On a CPU, only state is copied. */
static sf_status place_weight(loaded *first, loaded *self, int weight, sf_error *err) {
  const sf_stored_weight *stored = &self->bundle.weights[weight];
  sf_tensor *tensor = &self->weights[weight].tensor;
  void *known = place_of(first, stored->data);
  bool is_updated = is_state(first, stored->data);
  first->info.has_state |= is_updated;
  *tensor = memory_of(self, weight, known);
  tensor->device = self->info.device;
  bool is_copied = !known && (tensor->device.kind != SF_DEVICE_CPU || is_updated);
  if (is_copied) SF_TRY(sf_allocate(tensor, NULL, err));
  tensor->dtype = (sf_dtype)stored->dtype;
  tensor->rank = (int)stored->rank;
  memcpy(tensor->sizes, stored->sizes, sizeof stored->sizes);
  memcpy(tensor->strides, stored->strides, sizeof stored->strides);
  return is_copied ? fill_weight(self, weight, NULL, err) : SF_OK;
}

static sf_status sort_inputs(loaded *self, sf_error *err) {
  const sf_bundle *bundle = &self->bundle;
  const sf_binder *binder = self->program.image->binder;
  sf_bundle_info *info = &self->info;
  self->program.weights = self->weights =
      sf_heap_alloc(sizeof *self->weights * (size_t)bundle->weight_count);
  info->arguments = self->arguments =
      sf_heap_alloc(sizeof *self->arguments * (size_t)binder->arguments.count);
  if (!self->weights || !self->arguments) return sf_out_of_memory(err);
  for (int i = 0, *found = &self->program.weight_count; i < binder->arguments.count; i++) {
    const sf_expected *input = &binder->arguments.items[i];
    if (*found < bundle->weight_count && bundle->weights[*found].input == (uint64_t)i)
      self->weights[(*found)++].argument = i;
    else
      self->arguments[info->argument_count++] =
          (sf_bundle_argument){input->name, i, input->is_updated};
  }
  if (self->program.weight_count == bundle->weight_count) return SF_OK;
  return sf_fail(err, SF_ERR_INVALID, "it has a weight that its graph lacks. Export it again.");
}

static sf_status open_case(loaded *self, sf_rebuilder *rebuild, sf_error *err) {
  SF_TRY(find_image(self, rebuild, err));
  self->info.graph = self->bundle.graph;
  self->info.notes = self->bundle.notes;
  self->info.device = self->program.machine->device;
  self->info.result_count = self->program.image->outputs.count;
  return sort_inputs(self, err);
}

static sf_status open_cases(loaded *first, sf_rebuilder *rebuild, sf_error *err) {
  const sf_machine *machine = first->program.machine;
  SF_TRY(open_case(first, rebuild, err));
  loaded *last = first;
  for (int position = 1; position < first->bundle.case_count; position++) {
    loaded *next = sf_heap_alloc(sizeof *next);
    if (!next) return sf_out_of_memory(err);
    *next = (loaded){{.machine = machine, .destroy = destroy}, .bundle = first->bundle};
    last->program.otherwise = &next->program;
    last = next;
    sf_select_case(&next->bundle, position);
    SF_TRY(open_case(next, rebuild, err));
    if (next->info.argument_count != first->info.argument_count ||
        next->info.result_count != first->info.result_count)
      return sf_fail(err, SF_ERR_INVALID, "its cases differ in their arguments or results.");
    for (int i = 0; i < first->info.argument_count; i++)
      first->arguments[i].is_updated |= next->arguments[i].is_updated;
  }
  return SF_OK;
}

static sf_status load(loaded *self, const char *path, const sf_device *device,
                      sf_rebuilder *rebuild, sf_error *err) {
  SF_TRY(map_file(path, &self->file, err));
  SF_TRY(sf_read_bundle(self->file, &self->bundle, err));
  sf_status status = open_device(&self->bundle, device, &self->program.machine, err);
  if (status != SF_OK) return name_targets(&self->bundle, status, err);
  SF_TRY(open_cases(self, rebuild, err));
  for (loaded *each = self; each; each = next_case(each))
    for (int i = 0; i < each->bundle.weight_count; i++) SF_TRY(place_weight(self, each, i, err));
  return SF_OK;
}

sf_status sf_load_bundle(const char *path, const sf_device *device, sf_rebuilder *rebuild,
                         sf_program **out_program, sf_error *err) {
  if (!path || !out_program)
    return sf_fail(err, SF_ERR_INVALID,
                   "sf_load got NULL. Pass a path, and a place for the program.");
  *out_program = NULL;
  loaded *self = sf_heap_alloc(sizeof *self);
  if (!self) return sf_out_of_memory(err);
  self->program.destroy = destroy;
  sf_status status = load(self, path, device, rebuild, err);
  if (status == SF_OK) return *out_program = &self->program, SF_OK;
  destroy(&self->program);
  sf_add_context(err, "cannot load %s", path);
  return status;
}

const sf_bundle_info *sf_describe_bundle(const sf_program *program) {
  return program && program->destroy == destroy ? &((const loaded *)program)->info : NULL;
}

sf_status sf_reset_state(sf_program *program, void *stream, sf_error *err) {
  if (!sf_describe_bundle(program))
    return sf_fail(err, SF_ERR_INVALID, "sf_reset_state needs a program from sf_load.");
  const loaded *first = (const loaded *)program;
  for (const loaded *each = first; each; each = next_case(each))
    for (int i = 0; i < each->bundle.weight_count; i++)
      if (each->weights[i].tensor.owner && is_state(first, each->bundle.weights[i].data))
        SF_TRY(fill_weight(each, i, stream, err));
  return SF_OK;
}
