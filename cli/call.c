#include "call.h"

#include "options.h"

#include <stdlib.h>
#include <string.h>

enum { USUAL_SIZE = 1024, LONGEST_NAME = 255 };

bool input_port(const call *self, int position, sf_port *out_port) {
  const sf_bundle_info *bundle = sf_describe_bundle(self->program);
  if (position < 0 || position >= self->input_count) return false;
  return sf_graph_input(self->graph, bundle ? bundle->arguments[position].position : position,
                        out_port);
}

/* The text after the last NAME= among the operands, or NULL. */
static const char *given(const call *self, const char *name) {
  for (int i = self->asked->operand_count - 1; i > 0; i--) {
    const char *word = self->asked->operands[i];
    if (!strncmp(word, name, strlen(name)) && word[strlen(name)] == '=')
      return word + strlen(name) + 1;
  }
  return NULL;
}

static bool is_known(const call *self, sf_sym symbol) {
  for (int i = 0; i < self->known_count; i++)
    if (self->known[i].id == symbol.id) return true;
  return false;
}

/* Keeps the first value of a bare symbol. The run itself compares any other. */
static sf_status learn(call *self, sf_sym size, int64_t value, sf_error *err) {
  sf_env *env = sf_graph_env(self->graph);
  if (sf_sym_find(env, sf_sym_text(env, size)).id != size.id || is_known(self, size)) return SF_OK;
  size_t count = (size_t)self->known_count + 1;
  sf_sym *known = realloc(self->known, count * sizeof *known);
  if (known) self->known = known;
  int64_t *values = realloc(self->values, count * sizeof *values);
  if (values) self->values = values;
  if (!known || !values) return out_of_memory(err);
  known[self->known_count] = size;
  values[self->known_count++] = value;
  return SF_OK;
}

static sf_status value_of(const call *self, sf_sym size, int64_t *out_value, sf_error *err) {
  return sf_sym_evaluate(sf_graph_env(self->graph), size, self->known_count, self->known,
                         self->values, out_value, err);
}

/* As value_of. A symbol without a value takes its hint, or else a usual size within its bounds. */
static sf_status chosen_value_of(call *self, sf_sym size, int64_t *out_value, sf_error *err) {
  static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
  sf_env *env = sf_graph_env(self->graph);
  for (const char *at = sf_sym_text(env, size); *(at += strcspn(at, letters));
       at += strspn(at, letters)) {
    char name[LONGEST_NAME + 1];
    snprintf(name, sizeof name, "%.*s", (int)strspn(at, letters), at);
    sf_sym symbol = sf_sym_find(env, name);
    int64_t min, max, value;
    if (!sf_sym_bounds(env, symbol, &min, &max)) continue;
    if (!sf_sym_hint(env, symbol, &value))
      value = USUAL_SIZE < min ? min : USUAL_SIZE > max ? max : USUAL_SIZE;
    TRY(learn(self, symbol, value, err));
  }
  return value_of(self, size, out_value, err);
}

static sf_status unknown_name(const call *self, const char *name, sf_error *err) {
  char list[1024] = "";
  sf_port port;
  for (int i = 0; input_port(self, i, &port); i++)
    snprintf(list + strlen(list), sizeof list - strlen(list), "%s%s", i ? ", " : "", port.name);
  return fail(err, SF_ERR_INVALID,
              "the program has no input or size named '%s'. Its inputs are: %s", name,
              *list ? list : "none");
}

static sf_status read_sizes(call *self, sf_error *err) {
  for (int i = 1; i < self->asked->operand_count; i++) {
    const char *word = self->asked->operands[i];
    char name[LONGEST_NAME + 1];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(word, "="), word);
    sf_port port;
    bool is_input = false;
    for (int k = 0; !is_input && input_port(self, k, &port); k++)
      is_input = !strcmp(port.name, name);
    if (is_input) continue;
    sf_sym symbol = sf_sym_find(sf_graph_env(self->graph), name);
    int64_t value;
    if (!symbol.id) return unknown_name(self, name, err);
    if (!parse_integer(given(self, name), &value))
      return fail(err, SF_ERR_INVALID, "%s is a size. Give it a whole number, not '%s'.", name,
                  given(self, name));
    TRY(learn(self, symbol, value, err));
  }
  return SF_OK;
}

static sf_status read_scalar(call *self, sf_port port, const char *text, sf_datum *out,
                             sf_error *err) {
  bool is_real = port.kind == SF_PORT_SCALAR && sf_dtype_kind(port.dtype) == SF_KIND_FLOAT;
  if (!is_real && (!strcmp(text, "true") || !strcmp(text, "false")))
    text = *text == 't' ? "1" : "0";
  out->kind = is_real ? SF_DATUM_REAL : SF_DATUM_INTEGER;
  if (!(is_real ? parse_real(text, &out->scalar.real) : parse_integer(text, &out->scalar.integer)))
    return fail(err, SF_ERR_INVALID, "input '%s' takes a %snumber, not '%s'. It must fit %s.",
                port.name, is_real ? "" : "whole ", text,
                sf_dtype_name(port.kind == SF_PORT_SIZE ? SF_INT64 : port.dtype));
  if (port.kind == SF_PORT_SIZE) return learn(self, port.size, out->scalar.integer, err);
  sf_tensor number = {.data = &out->scalar, .dtype = is_real ? SF_FLOAT64 : SF_INT64};
  return in_context(check_fit(&number, port.dtype, err), port.name, err);
}

static sf_status read_tensor(call *self, int position, sf_port port, const char *path,
                             sf_error *err) {
  array *file = &self->files[position];
  sf_tensor *tensor = &self->arguments[position].tensor;
  bool is_text;
  csv_options options = self->asked->csv;
  options.wants_integers = sf_dtype_kind(port.dtype) != SF_KIND_FLOAT;
  TRY(load_array(path, &options, file, &is_text, err));
  if (!self->asked->is_quiet) print_notes(path, file);
  *tensor = file->tensor;
  if (is_text && port.rank < 2 && (tensor->sizes[0] > 1) + (tensor->sizes[1] > 1) <= port.rank)
    *tensor = (sf_tensor){.data = tensor->data,
                          .dtype = tensor->dtype,
                          .rank = port.rank,
                          .sizes = {element_count(tensor)},
                          .strides = {1}};
  if (tensor->rank != port.rank)
    return fail(err, SF_ERR_INVALID,
                "%s holds %s, but input '%s' takes %s of rank %d. Save it as that.", path,
                type_text(tensor), port.name, sf_dtype_name(port.dtype), port.rank);
  TRY(in_context(check_fit(tensor, port.dtype, err), path, err));
  for (int axis = 0; axis < port.rank; axis++) {
    int64_t value = tensor->sizes[axis];
    const char *name = sf_sym_text(sf_graph_env(self->graph), port.sizes[axis]),
               *asked = given(self, name);
    if (asked && parse_integer(asked, &value) && value != tensor->sizes[axis])
      return fail(err, SF_ERR_SHAPE, "%s holds %s, which contradicts %s=%s.", path,
                  type_text(tensor), name, asked);
    TRY(learn(self, port.sizes[axis], tensor->sizes[axis], err));
  }
  return SF_OK;
}

/* Floats lie between 0 and 1. Integers are 0, which is a valid index. */
static sf_status make_up(sf_tensor *tensor, sf_error *err) {
  bool is_real = sf_dtype_kind(tensor->dtype) == SF_KIND_FLOAT;
  if (is_real) tensor->dtype = SF_FLOAT32;
  TRY(sf_allocate(tensor, NULL, err));
  int64_t count = element_count(tensor);
  memset(tensor->data, 0, (size_t)count * (size_t)sf_dtype_bytes(tensor->dtype));
  uint32_t state = 1;
  for (int64_t i = 0; is_real && i < count; i++) {
    state = state * 1664525 + 1013904223;
    ((float *)tensor->data)[i] = (float)((state >> 8) + 1) * 0x1p-24F;
  }
  return SF_OK;
}

static sf_status stand_in(call *self, sf_port port, absence absent, sf_datum *out, sf_error *err) {
  if (port.kind == SF_PORT_SIZE) {
    out->kind = SF_DATUM_INTEGER;
    if (absent != ABSENT_IS_ERROR)
      return chosen_value_of(self, port.size, &out->scalar.integer, err);
    if (value_of(self, port.size, &out->scalar.integer, err) == SF_OK) return SF_OK;
  }
  if (absent == ABSENT_IS_ERROR)
    return fail(err, SF_ERR_INVALID, "input '%s' is missing. Pass %s=%s.", port.name, port.name,
                port.kind == SF_PORT_TENSOR ? "FILE.npy" : "NUMBER");
  if (port.kind == SF_PORT_SCALAR) return read_scalar(self, port, "1", out, err);
  out->tensor = (sf_tensor){.dtype = port.dtype, .rank = port.rank};
  for (int axis = 0; axis < port.rank; axis++)
    TRY(chosen_value_of(self, port.sizes[axis], &out->tensor.sizes[axis], err));
  return absent == ABSENT_IS_MADE_UP ? make_up(&out->tensor, err) : SF_OK;
}

/* A stride that the program leaves open is that of row-major order. */
static sf_status lay_out(call *self, sf_port port, absence absent, sf_tensor *tensor,
                         sf_error *err) {
  sf_tensor wanted = *tensor;
  set_row_major(&wanted);
  for (int axis = 0; axis < port.rank; axis++) {
    int64_t stride;
    if (value_of(self, port.strides[axis], &stride, err) == SF_OK) wanted.strides[axis] = stride;
  }
  if (absent == ABSENT_IS_DESCRIBED) {
    *tensor = wanted;
    tensor->dtype = port.dtype;
    tensor->device = self->asked->device;
    tensor->data = NULL;
    return SF_OK;
  }
  if (self->asked->device.kind != SF_DEVICE_CPU) TRY(move_to(tensor, self->asked->device, err));
  return convert(tensor, port.dtype, wanted.strides, err);
}

/* A report needs the compiler's plan, so for that a bundle's graph is compiled again. */
static sf_status open_program(call *self, absence absent, sf_error *err) {
  const char *path = self->asked->operands[0];
  sf_options options = sf_default_options(self->asked->device);
  if (sf_is_bundle(path)) {
    TRY(sf_load(path, &options.device, &self->program, err));
    const sf_bundle_info *bundle = sf_describe_bundle(self->program);
    TRY(sf_graph_parse(bundle->graph, strlen(bundle->graph), path, &self->graph, err));
    self->input_count = bundle->argument_count;
    if (absent != ABSENT_IS_DESCRIBED) return SF_OK;
    sf_program_destroy(self->program);
    self->program = NULL;
    options.library = SF_LIBRARY_NONE;
  } else {
    TRY(sf_graph_load(path, &self->graph, err));
  }
  self->input_count = sf_graph_input_count(self->graph);
  return sf_compile(self->graph, &options, &self->program, err);
}

static sf_status prepare(call *self, absence absent, sf_error *err) {
  TRY(open_program(self, absent, err));
  self->output_count = sf_graph_output_count(self->graph);
  self->arguments = calloc((size_t)self->input_count + 1, sizeof *self->arguments);
  self->results = calloc((size_t)self->output_count + 1, sizeof *self->results);
  self->files = calloc((size_t)self->input_count + 1, sizeof *self->files);
  if (!self->arguments || !self->results || !self->files) return out_of_memory(err);
  TRY(read_sizes(self, err));
  sf_port port;
  for (int i = 0; input_port(self, i, &port); i++) {
    const char *text = given(self, port.name);
    if (text && port.kind == SF_PORT_TENSOR) TRY(read_tensor(self, i, port, text, err));
    if (text && port.kind != SF_PORT_TENSOR)
      TRY(read_scalar(self, port, text, &self->arguments[i], err));
  }
  for (int i = 0; input_port(self, i, &port); i++)
    if (!given(self, port.name)) TRY(stand_in(self, port, absent, &self->arguments[i], err));
  for (int i = 0; input_port(self, i, &port); i++)
    if (port.kind == SF_PORT_TENSOR)
      TRY(lay_out(self, port, absent, &self->arguments[i].tensor, err));
  return SF_OK;
}

static void release_all(sf_datum *data, int count) {
  for (int i = 0; data && i < count; i++)
    if (data[i].kind == SF_DATUM_TENSOR) sf_release(&data[i].tensor);
}

sf_status run_call(call *self, sf_error *err) {
  release_all(self->results, self->output_count);
  sf_status status =
      sf_run(self->program, NULL, self->input_count, self->arguments, self->results, err);
  if (status != SF_OK) memset(self->results, 0, sizeof *self->results * (size_t)self->output_count);
  return status;
}

sf_status with_call(const request *asked, absence absent, sf_status (*use)(call *, sf_error *),
                    sf_error *err) {
  call self = {.asked = asked};
  sf_status status = prepare(&self, absent, err);
  if (status == SF_OK) status = use(&self, err);
  release_all(self.results, self.output_count);
  release_all(self.arguments, self.input_count);
  for (int i = 0; self.files && i < self.input_count; i++) free_array(&self.files[i]);
  sf_program_destroy(self.program);
  sf_graph_destroy(self.graph);
  free(self.arguments);
  free(self.results);
  free(self.files);
  free(self.known);
  free(self.values);
  return status;
}
