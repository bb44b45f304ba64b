/* kmeans.c: `shapefuse kmeans`, with scikit-learn's rules. */
#include "shapefuse/kmeans.h"
#include "clock.h"
#include "command.h"
#include "files.h"
#include "tensors.h"
#include "write.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
  sf_tensor centers, labels;
  int64_t iterations;
  double inertia;
} outcome;

typedef struct {
  const request *asked;
  array file, start_file;
  bool is_text;
  sf_tensor points, start; /* with a leading axis of size 1, like the outcomes' tensors */
  double variance;         /* the mean over the columns */
  outcome best, latest;
  int64_t attempt;
  bool is_seeding, is_shown;
  double shown_at;
} job;

/* One line that is rewritten on a terminal, and a line every few seconds in a log. */
static bool show_progress(void *context, const sf_kmeans_progress *progress) {
  job *self = context;
  bool is_live = isatty(STDERR_FILENO);
  if (!progress->step || now() - self->shown_at < (is_live ? 0.1 : 2)) return true;
  self->shown_at = now();
  self->is_shown = is_live;
  fputs(is_live ? "\r\033[K" : "", stderr);
  if (self->asked->starts > 1)
    fprintf(stderr, "start %" PRId64 " of %" PRId64 ", ", self->attempt + 1, self->asked->starts);
  if (self->is_seeding)
    fprintf(stderr, "seeding: %" PRId64 " of %" PRId64 " centres", progress->step,
            self->asked->clusters);
  else
    fprintf(stderr, "iteration %" PRId64 ": centres moved up to %.3g", progress->step,
            progress->shift);
  fputs(is_live ? "" : "\n", stderr);
  return true;
}

/* Gives floats of shape [1, rows, columns]. A vector is one column. */
static sf_status as_rows(const char *path, const array *file, sf_tensor *out, sf_error *err) {
  const sf_tensor *read = &file->tensor;
  if ((read->rank != 1 && read->rank != 2) || !element_count(read))
    return fail(err, SF_ERR_SHAPE,
                "%s holds %s. Save an array of [points, features] that is not empty.", path,
                type_text(read));
  *out = (sf_tensor){.data = read->data,
                     .dtype = read->dtype,
                     .rank = 3,
                     .sizes = {1, read->sizes[0], read->rank == 2 ? read->sizes[1] : 1},
                     .strides = {0, read->strides[0], read->rank == 2 ? read->strides[1] : 1}};
  if (sf_dtype_kind(out->dtype) == SF_KIND_FLOAT) return SF_OK;
  return convert(out, sf_dtype_bytes(out->dtype) <= 2 ? SF_FLOAT32 : SF_FLOAT64, NULL, err);
}

/* Refuses what the work's type cannot hold, and finds the variance, in one pass in file order. */
static sf_status survey(const char *path, const sf_tensor *rows, sf_dtype dtype,
                        double *out_variance, sf_error *err) {
  /* From there on, the value itself or a squared distance would overflow. */
  double largest = fmin(overflow_threshold(dtype), 1e140), squares = 0;
  int64_t count = rows->sizes[1], width = rows->sizes[2], at[3] = {0};
  double *sums = calloc(2 * (size_t)width, sizeof *sums), *origin = sums + width;
  if (!sums) return out_of_memory(err);
  for (int64_t i = 0; i < width; i++) origin[i] = real_at(rows, i * rows->strides[2]);
  int inner = rows->strides[1] < rows->strides[2] ? 1 : 2, outer = 3 - inner;
  for (at[outer] = 0; at[outer] < rows->sizes[outer]; at[outer]++)
    for (at[inner] = 0; at[inner] < rows->sizes[inner]; at[inner]++) {
      double value = real_at(rows, at[1] * rows->strides[1] + at[2] * rows->strides[2]);
      if (!(fabs(value) < largest)) {
        free(sums);
        return fail(err, SF_ERR_INVALID, "%s: row %" PRId64 ", column %" PRId64 " is %g%s%s. %s",
                    path, at[1] + 1, at[2] + 1, value,
                    isfinite(value) ? ", too large to cluster in " : "",
                    isfinite(value) ? sf_dtype_name(dtype) : "",
                    isfinite(value) ? "Scale the data, or pass a wider --dtype."
                                    : "Fill it in, or remove the row.");
      }
      value -= origin[at[2]];
      sums[at[2]] += value;
      squares += value * value;
    }
  for (int64_t i = 0; i < width; i++) squares -= sums[i] / (double)count * sums[i];
  *out_variance = fmax(squares, 0) / (double)(count * width);
  free(sums);
  return SF_OK;
}

static sf_status load_start(job *self, sf_dtype dtype, sf_error *err) {
  const char *path = self->asked->start_file;
  bool is_text;
  double variance;
  TRY(load_array(path, &(csv_options){.has_known_shape = true}, &self->start_file, &is_text, err));
  if (!self->asked->is_quiet) print_notes(path, &self->start_file);
  TRY(as_rows(path, &self->start_file, &self->start, err));
  if (self->start.sizes[1] != self->asked->clusters ||
      self->start.sizes[2] != self->points.sizes[2])
    return fail(err, SF_ERR_SHAPE,
                "%s holds %s. --init needs %" PRId64 " rows of %" PRId64 " numbers.", path,
                type_text(&self->start_file.tensor), self->asked->clusters, self->points.sizes[2]);
  TRY(survey(path, &self->start, dtype, &variance, err));
  TRY(convert(&self->start, dtype, NULL, err));
  return move_to(&self->start, self->asked->device, err);
}

static sf_status load(job *self, sf_error *err) {
  const request *asked = self->asked;
  const char *path = asked->operands[0];
  TRY(load_array(path, &asked->csv, &self->file, &self->is_text, err));
  if (!asked->is_quiet) print_notes(path, &self->file);
  TRY(as_rows(path, &self->file, &self->points, err));
  int64_t count = self->points.sizes[1], width = self->points.sizes[2];
  if (asked->clusters > count)
    return fail(err, SF_ERR_SHAPE,
                "%s has %" PRId64 " points, too few for %" PRId64 " clusters. Lower -k.", path,
                count, asked->clusters);
  sf_dtype dtype = asked->dtype == SF_DTYPE_COUNT ? self->points.dtype : asked->dtype;
  /* On a CPU float16 is no faster, and would round the centres. */
  if (asked->dtype == SF_DTYPE_COUNT && dtype == SF_FLOAT16 && asked->device.kind == SF_DEVICE_CPU)
    dtype = SF_FLOAT32;
  TRY(survey(path, &self->points, dtype, &self->variance, err));
  if (asked->start_file) return load_start(self, dtype, err);
  self->start = (sf_tensor){
      .dtype = dtype, .device = asked->device, .rank = 3, .sizes = {1, asked->clusters, width}};
  return sf_allocate(&self->start, NULL, err);
}

static sf_status allocate_outcome(const job *self, outcome *made, sf_error *err) {
  made->centers = self->start;
  made->centers.owner = NULL;
  made->labels = (sf_tensor){.dtype = SF_INT32,
                             .device = self->start.device,
                             .rank = 2,
                             .sizes = {1, self->points.sizes[1]}};
  TRY(sf_allocate(&made->centers, NULL, err));
  return sf_allocate(&made->labels, NULL, err);
}

/* How much of the points can stay on a GPU, with room to spare for the work. */
static int64_t resident_bytes(const job *self) {
  enum { SPARE = 1 << 30 };
  if (self->start.device.kind == SF_DEVICE_CPU) return 0;
  int64_t bytes = element_count(&self->points) * sf_dtype_bytes(self->start.dtype) + SPARE;
  for (; bytes >= SPARE; bytes -= bytes / 4) {
    sf_tensor probe = {.dtype = SF_UINT8,
                       .device = self->start.device,
                       .rank = 1,
                       .sizes = {bytes + bytes / 4 + SPARE}};
    if (sf_allocate(&probe, NULL, NULL) != SF_OK) continue;
    sf_release(&probe);
    return bytes;
  }
  return 0;
}

static sf_status cluster(job *self, sf_error *err) {
  const request *asked = self->asked;
  sf_kmeans_data data = {.points = &self->points,
                         .resident_bytes = resident_bytes(self),
                         .context = self,
                         .progress = asked->is_quiet ? NULL : show_progress,
                         .report_every_step = !asked->is_quiet};
  sf_kmeans_stop stop = {SF_KMEANS_SKLEARN, asked->iterations, asked->tolerance * self->variance};
  for (; self->attempt < (asked->start_file ? 1 : asked->starts); self->attempt++) {
    outcome *latest = &self->latest;
    if (!latest->labels.owner) TRY(allocate_outcome(self, latest, err));
    self->is_seeding = true;
    if (!asked->start_file)
      TRY(sf_kmeans_seed(&data, (uint64_t)asked->seed + ((uint64_t)self->attempt << 32),
                         &self->start, err));
    self->is_seeding = false;
    TRY(sf_kmeans_fit(&data, &stop, &self->start, &latest->centers, &latest->labels,
                      &latest->iterations, &latest->inertia, err));
    if (self->attempt && latest->inertia >= self->best.inertia) continue;
    outcome beaten = self->best;
    self->best = *latest;
    *latest = beaten;
  }
  return SF_OK;
}

static bool writes_csv(const job *self) {
  return self->asked->format == FORMAT_AS_INPUT ? self->is_text : self->asked->format == FORMAT_CSV;
}

static sf_status stage(const job *self, const char *part, FILE **out_stream, const char **out_path,
                       sf_error *err) {
  const char *path = self->asked->operands[0], *slash = strrchr(path, '/');
  const char *stem = !strcmp(path, "-") ? "data"
                     : slash            ? slash + 1
                                        : path,
             *dot = strrchr(stem, '.');
  size_t length = dot && dot != stem ? (size_t)(dot - stem) : strlen(stem);
  char name[256];
  snprintf(name, sizeof name, "%.*s.%s.%s", (int)(length < 240 ? length : 240), stem, part,
           writes_csv(self) ? "csv" : "npy");
  return stage_file(self->asked->output, name, out_stream, out_path, err);
}

static sf_status save(const job *self, sf_tensor *batch, FILE *to, sf_error *err) {
  TRY(prepare_to_save(batch, err));
  sf_tensor only = {.data = batch->data,
                    .dtype = batch->dtype,
                    .rank = batch->rank - 1,
                    .sizes = {batch->sizes[1], batch->sizes[2]}};
  (writes_csv(self) ? write_csv : write_npy)(to, &only);
  return SF_OK;
}

static sf_status perform(job *self, sf_error *err) {
  FILE *labels, *centers;
  const char *labels_path, *centers_path;
  TRY(load(self, err));
  /* A folder that cannot be written to fails now, and not after the work. */
  TRY(stage(self, "labels", &labels, &labels_path, err));
  TRY(stage(self, "centers", &centers, &centers_path, err));
  sf_status status = cluster(self, err);
  if (self->is_shown) fputs("\r\033[K", stderr);
  TRY(status);
  TRY(save(self, &self->best.labels, labels, err));
  TRY(save(self, &self->best.centers, centers, err));
  TRY(commit_files(err));
  printf("points      %" PRId64 "\nfeatures    %" PRId64 "\niterations  %" PRId64
         "\ninertia     %.9g\nlabels      %s\ncenters     %s\n",
         self->points.sizes[1], self->points.sizes[2], self->best.iterations, self->best.inertia,
         labels_path, centers_path);
  return SF_OK;
}

sf_status kmeans_command(const request *asked, sf_error *err) {
  job self = {.asked = asked, .shown_at = now()};
  sf_status status = perform(&self, err);
  sf_tensor *held[] = {&self.points,      &self.start,          &self.best.centers,
                       &self.best.labels, &self.latest.centers, &self.latest.labels};
  for (int i = 0; i < COUNT(held); i++) sf_release(held[i]);
  free_array(&self.file);
  free_array(&self.start_file);
  return status;
}
