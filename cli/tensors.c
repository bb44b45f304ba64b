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

double overflow_threshold(sf_dtype dtype) {
  return dtype == SF_FLOAT16         ? 65520
         : dtype == SF_BFLOAT16      ? 0x1.ffp127
         : dtype == SF_FLOAT8_E4M3FN ? 0x1.d00001p8 /* 464 itself rounds down */
         : dtype == SF_FLOAT8_E5M2   ? 61440
         : dtype == SF_FLOAT32       ? 0x1.ffffffp127
                                     : INFINITY;
}

static long double number_at(const sf_tensor *tensor, int64_t offset) {
  switch (tensor->dtype) {
  case SF_BOOL:
  case SF_UINT8: return ((const uint8_t *)tensor->data)[offset];
  case SF_INT8: return ((const int8_t *)tensor->data)[offset];
  case SF_INT16: return ((const int16_t *)tensor->data)[offset];
  case SF_INT32: return ((const int32_t *)tensor->data)[offset];
  case SF_INT64: return ((const int64_t *)tensor->data)[offset];
  default: return real_at(tensor, offset);
  }
}

static sf_status does_not_fit(const sf_tensor *tensor, const int64_t *at, long double value,
                              sf_dtype dtype, sf_error *err) {
  char place[24 * SF_MAX_RANK] = "";
  for (int axis = 0, length = 0; axis < tensor->rank; axis++)
    length += sprintf(place + length, "%s%" PRId64, axis ? ", " : " at [", at[axis]);
  return fail(err, SF_ERR_DTYPE,
              "%.*Lg%s%s does not fit %s. Correct it, or give the input another type.",
              sf_dtype_kind(tensor->dtype) == SF_KIND_FLOAT ? 15 : 19, value, place,
              *place ? "]" : "", sf_dtype_name(dtype));
}

sf_status check_fit(const sf_tensor *tensor, sf_dtype dtype, sf_error *err) {
  if (dtype == tensor->dtype || dtype == SF_FLOAT64) return SF_OK;
  sf_kind kind = sf_dtype_kind(dtype);
  int bits = kind == SF_KIND_BOOL ? 1 : 8 * sf_dtype_bytes(dtype) - (kind != SF_KIND_UNSIGNED);
  long double end = kind == SF_KIND_FLOAT ? overflow_threshold(dtype) : (long double)(1ULL << bits);
  long double least = kind == SF_KIND_SIGNED ? -end : 0;
  int64_t at[SF_MAX_RANK] = {0}, offset = 0;
  for (int64_t left = element_count(tensor); left > 0; left--) {
    long double value = number_at(tensor, offset);
    if (kind == SF_KIND_FLOAT ? fabsl(value) >= end && isfinite(value)
                              : !(value >= least && value < end && (int64_t)value == value))
      return does_not_fit(tensor, at, value, dtype, err);
    for (int axis = tensor->rank - 1; axis >= 0; at[axis--] = 0) {
      offset += tensor->strides[axis];
      if (++at[axis] < tensor->sizes[axis]) break;
      offset -= tensor->sizes[axis] * tensor->strides[axis];
    }
  }
  return SF_OK;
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

sf_status prepare_to_save(sf_tensor *tensor, sf_error *err) {
  TRY(move_to(tensor, (sf_device){SF_DEVICE_CPU, 0}, err));
  bool numpy_lacks_it = tensor->dtype == SF_BFLOAT16 || tensor->dtype == SF_FLOAT8_E4M3FN ||
                        tensor->dtype == SF_FLOAT8_E5M2;
  return convert(tensor, numpy_lacks_it ? SF_FLOAT32 : tensor->dtype, NULL, err);
}
