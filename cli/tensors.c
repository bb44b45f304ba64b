#include "tensors.h"

#include <math.h>
#include <string.h>

int64_t element_count(const sf_tensor *tensor) {
  int64_t count = 1;
  for (int axis = 0; axis < tensor->rank; axis++) count *= tensor->sizes[axis];
  return count;
}

double real_at(const sf_tensor *tensor, int64_t offset) {
  if (tensor->dtype == SF_FLOAT64) return ((const double *)tensor->data)[offset];
  if (tensor->dtype == SF_FLOAT32) return ((const float *)tensor->data)[offset];
  int bits = ((const uint16_t *)tensor->data)[offset], exponent = bits >> 10 & 31,
      fraction = bits & 1023;
  double size = exponent ? (1024 + fraction) * 0x1p-25 * (1U << exponent) : fraction * 0x1p-24;
  if (exponent == 31) size = fraction ? NAN : INFINITY;
  return bits >> 15 ? -size : size;
}

const char *type_text(const sf_tensor *tensor) {
  static char text[16 + 22 * SF_MAX_RANK];
  int length = sprintf(text, "%s[", sf_dtype_name(tensor->dtype));
  for (int axis = 0; axis < tensor->rank; axis++)
    length += sprintf(text + length, "%s%" PRId64, axis ? ", " : "", tensor->sizes[axis]);
  sprintf(text + length, "]");
  return text;
}

void set_row_major(sf_tensor *tensor) {
  uint64_t stride = 1; /* sizes that overflow it are refused by whatever takes the tensor */
  for (int axis = tensor->rank - 1; axis >= 0; axis--) {
    tensor->strides[axis] = (int64_t)stride;
    stride *= tensor->sizes[axis] ? (uint64_t)tensor->sizes[axis] : 1;
  }
}

static void build_conversion(sf_graph *graph, const sf_tensor *from, const sf_tensor *to) {
  sf_env *env = sf_graph_env(graph);
  sf_sym sizes[SF_MAX_RANK], strides[SF_MAX_RANK];
  for (int axis = 0; axis < to->rank; axis++) {
    sizes[axis] = sf_sym_int(env, to->sizes[axis]);
    strides[axis] = sf_sym_int(env, to->strides[axis]);
  }
  sf_output(graph,
            sf_cast(graph, sf_input(graph, "x", from->dtype, from->rank, sizes, NULL), to->dtype),
            strides);
}

/* The interpreter starts at once, and needs no compiler. A kernel is faster on much data. */
static sf_status run_conversion(const sf_graph *graph, const sf_tensor *from, sf_datum *out_result,
                                sf_error *err) {
  enum { MOST_INTERPRETED = 1 << 20 };
  sf_datum argument = {.tensor = *from};
  bool on_cpu = from->device.kind == SF_DEVICE_CPU;
  if (!on_cpu || element_count(from) > MOST_INTERPRETED) {
    sf_options options = sf_default_options(from->device);
    sf_program *program = NULL;
    sf_status status = sf_compile(graph, &options, &program, err);
    if (status == SF_OK) status = sf_run(program, NULL, 1, &argument, out_result, err);
    sf_program_destroy(program);
    if (!on_cpu || status != SF_ERR_TOOLCHAIN) return status;
  }
  return sf_interpret(graph, NULL, 1, &argument, out_result, err);
}

sf_status convert(sf_tensor *tensor, sf_dtype dtype, const int64_t *strides, sf_error *err) {
  sf_tensor wanted = *tensor;
  wanted.dtype = dtype;
  set_row_major(&wanted);
  bool differs = dtype != tensor->dtype;
  for (int axis = 0; axis < tensor->rank; axis++) {
    if (strides) wanted.strides[axis] = strides[axis];
    differs |= tensor->sizes[axis] > 1 && tensor->strides[axis] != wanted.strides[axis];
  }
  if (!differs) return SF_OK;
  sf_env *env = sf_env_create();
  sf_graph *graph = env ? sf_graph_create(env) : NULL;
  sf_env_release(env);
  if (!graph) return out_of_memory(err);
  build_conversion(graph, tensor, &wanted);
  sf_datum result;
  sf_status status = run_conversion(graph, tensor, &result, err);
  sf_graph_destroy(graph);
  TRY(status);
  sf_release(tensor);
  *tensor = result.tensor;
  return SF_OK;
}

sf_status move_to(sf_tensor *tensor, sf_device device, sf_error *err) {
  TRY(convert(tensor, tensor->dtype, NULL, err));
  if (tensor->device.kind == device.kind) return SF_OK;
  sf_tensor from = *tensor, to = from;
  to.device = device;
  TRY(sf_allocate(&to, NULL, err));
  *tensor = to;
  sf_status status = sf_copy(&to, &from, NULL, err);
  sf_release(&from);
  return status;
}

sf_status bring_home(sf_tensor *tensor, sf_error *err) {
  TRY(move_to(tensor, (sf_device){SF_DEVICE_CPU, 0}, err));
  return convert(tensor, tensor->dtype == SF_BFLOAT16 ? SF_FLOAT32 : tensor->dtype, NULL, err);
}
