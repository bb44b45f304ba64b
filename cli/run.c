/* run.c: `shapefuse run`. */
#include "call.h"
#include "files.h"
#include "write.h"

#include <ctype.h>
#include <string.h>

/* The outputs come first, and then the inputs. False if the port has no file. */
static bool file_stem(const call *self, int position, char stem[200]) {
  sf_port port;
  if (!sf_graph_output(self->graph, position, &port) &&
      !(sf_graph_input(self->graph, position - self->output_count, &port) && port.is_updated))
    return false;
  snprintf(stem, 200, "%s", port.name && *port.name ? port.name : "output");
  for (char *at = stem; *at; at++)
    if (!isalnum((unsigned char)*at) && *at != '-' && !(*at & 0x80)) *at = '_';
  return true;
}

/* A name that several ports share gets the position too. */
static sf_status save(const call *self, int position, sf_datum *datum, sf_error *err) {
  char stem[200], other[200], name[240];
  if (!file_stem(self, position, stem)) return SF_OK;
  snprintf(name, sizeof name, "%s.npy", stem);
  for (int i = 0; i < self->output_count + self->input_count; i++)
    if (i != position && file_stem(self, i, other) && !strcasecmp(stem, other))
      snprintf(name, sizeof name, "%s.%d.npy", stem, position);
  sf_tensor number = {.data = &datum->scalar.integer, .dtype = SF_INT64};
  sf_tensor *tensor = datum->kind == SF_DATUM_TENSOR ? &datum->tensor : &number;
  FILE *stream;
  const char *path;
  TRY(bring_home(tensor, err));
  TRY(stage_file(self->asked->output, name, &stream, &path, err));
  write_npy(stream, tensor);
  if (!self->asked->is_quiet) printf("%s: %s\n", path, type_text(tensor));
  return SF_OK;
}

static sf_status run_and_save(call *self, sf_error *err) {
  TRY(run_call(self, err));
  for (int i = 0; i < self->output_count; i++) TRY(save(self, i, &self->results[i], err));
  for (int i = 0; i < self->input_count; i++)
    TRY(save(self, self->output_count + i, &self->arguments[i], err));
  return commit_files(err);
}

sf_status run_command(const request *asked, sf_error *err) {
  return with_call(asked, ABSENT_IS_ERROR, run_and_save, err);
}
