/* run.c: `shapefuse run`. */
#include "call.h"
#include "files.h"
#include "write.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

/* The outputs come first, and then the inputs. False if the port has no file. */
static bool file_stem(const call *self, int position, char stem[200]) {
  sf_port port;
  if (!sf_graph_output(self->graph, position, &port) &&
      !(input_port(self, position - self->output_count, &port) && port.is_updated))
    return false;
  snprintf(stem, 200, "%s", port.name && *port.name ? port.name : "output");
  for (char *at = stem; *at; at++)
    if (!isalnum((unsigned char)*at) && *at != '-' && !(*at & 0x80)) *at = '_';
  return true;
}

typedef struct {
  FILE *stream; /* NULL if the port has no file */
  const char *path;
  sf_tensor saved;
} port_file;

/* A name that several ports share gets the position too. */
static sf_status stage(const call *self, int position, port_file *file, sf_error *err) {
  char stem[200], other[200], name[240];
  if (!file_stem(self, position, stem)) return SF_OK;
  snprintf(name, sizeof name, "%s.npy", stem);
  for (int i = 0; i < self->output_count + self->input_count; i++)
    if (i != position && file_stem(self, i, other) && !strcasecmp(stem, other))
      snprintf(name, sizeof name, "%s.%d.npy", stem, position);
  return stage_file(self->asked->output, name, &file->stream, &file->path, err);
}

static sf_status save(sf_datum *datum, port_file *file, sf_error *err) {
  if (!file->stream) return SF_OK;
  sf_tensor number = {.data = &datum->scalar.integer, .dtype = SF_INT64};
  sf_tensor *tensor = datum->kind == SF_DATUM_TENSOR ? &datum->tensor : &number;
  TRY(prepare_to_save(tensor, err));
  write_npy(file->stream, tensor);
  file->saved = *tensor;
  return SF_OK;
}

static sf_status run_into(call *self, port_file *files, sf_error *err) {
  int outputs = self->output_count, count = outputs + self->input_count;
  for (int i = 0; i < count; i++) TRY(stage(self, i, &files[i], err));
  TRY(run_call(self, err));
  for (int i = 0; i < count; i++)
    TRY(save(i < outputs ? &self->results[i] : &self->arguments[i - outputs], &files[i], err));
  TRY(commit_files(err));
  for (int i = 0; i < count && !self->asked->is_quiet; i++)
    if (files[i].path) printf("%s: %s\n", files[i].path, type_text(&files[i].saved));
  return SF_OK;
}

static sf_status run_and_save(call *self, sf_error *err) {
  port_file *files =
      calloc((size_t)self->output_count + (size_t)self->input_count + 1, sizeof *files);
  sf_status status = files ? run_into(self, files, err) : out_of_memory(err);
  free(files);
  return status;
}

sf_status run_command(const request *asked, sf_error *err) {
  return with_call(asked, ABSENT_IS_ERROR, run_and_save, err);
}
