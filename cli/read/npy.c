/* npy.c: NumPy's format, versions 1 to 3: a dict that describes the array, then its bytes. */
#include "array.h"

#include <stdlib.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "little-endian files are used in place");

enum { MAGIC_BYTES = 6, LONGEST_HEADER = 65535 };

typedef struct {
  char order, kind;
  int bytes;
  bool is_fortran;
} description;

bool is_npy(const char *bytes, size_t size) {
  return size >= MAGIC_BYTES && !memcmp(bytes, "\x93NUMPY", MAGIC_BYTES);
}

static const char *after_blanks(const char *at) { return at + strspn(at, " \t\n"); }

/* The text of a key's value, or "" if the key is missing. */
static const char *value_of(const char *header, const char *key) {
  const char *at = strstr(header, key);
  if (!at || !at[strlen(key)]) return "";
  at = after_blanks(at + strlen(key) + 1);
  return *at == ':' ? after_blanks(at + 1) : "";
}

static sf_status damaged(const char *part, sf_error *err) {
  return fail(err, SF_ERR_INVALID, "the .npy header's %s is damaged. Save the array again.", part);
}

static sf_status read_type(const char *at, description *type, sf_error *err) {
  if (*at == '[')
    return fail(err, SF_ERR_DTYPE,
                "the array has named fields. Save its numbers as a plain array.");
  if (*at != '\'' && *at != '"') return damaged("descr", err);
  const char *name = ++at;
  type->order = *at && strchr("<>|=", *at) ? *at++ : '=';
  type->kind = *at;
  type->bytes = *at && at[1] && at[2] == name[-1] ? at[1] - '0' : 0;
  bool is_whole = type->kind == 'i' || type->kind == 'u';
  if (type->bytes == 1 ? is_whole || type->kind == 'b'
                       : (is_whole || type->kind == 'f') &&
                             (type->bytes == 2 || type->bytes == 4 || type->bytes == 8))
    return SF_OK;
  int length = (int)strcspn(name, "'\"");
  return fail(err, SF_ERR_DTYPE,
              "the array has dtype '%.*s'. Save bools, integers or floats of up to 64 bits.",
              length < 20 ? length : 20, name);
}

static sf_status read_shape(const char *at, sf_tensor *tensor, sf_error *err) {
  if (*at != '(') return damaged("shape", err);
  for (at = after_blanks(at + 1); *at != ')'; at = after_blanks(at + (*at == ','))) {
    size_t digits = strspn(at, "0123456789");
    if (!digits || digits > 18) return damaged("shape", err);
    if (tensor->rank == SF_MAX_RANK)
      return fail(err, SF_ERR_LIMIT, "the array has over %d axes. Merge some.", SF_MAX_RANK);
    tensor->sizes[tensor->rank++] = strtoll(at, NULL, 10);
    at = after_blanks(at + digits + (at[digits] == 'L')); /* as Python 2 wrote them */
    if (*at != ',' && *at != ')') return damaged("shape", err);
  }
  return SF_OK;
}

static sf_status read_header(const char *bytes, size_t size, size_t *out_start, description *type,
                             sf_tensor *tensor, sf_error *err) {
  if (!is_npy(bytes, size) || size < 12)
    return fail(err, SF_ERR_INVALID, "this is not a .npy file. Write it with numpy.save.");
  if (bytes[6] < 1 || bytes[6] > 3)
    return fail(err, SF_ERR_INVALID, ".npy version %d is unknown. Save version 1, 2 or 3.",
                bytes[6]);
  size_t length = 0, first = bytes[6] == 1 ? 10 : 12;
  memcpy(&length, bytes + 8, first - 8);
  if (length > size - first || length > LONGEST_HEADER) return damaged("length", err);
  char header[LONGEST_HEADER + 1];
  memcpy(header, bytes + first, length);
  header[length] = '\0';
  *out_start = first + length;
  TRY(read_type(value_of(header, "descr"), type, err));
  const char *order = value_of(header, "fortran_order");
  type->is_fortran = !strncmp(order, "True", 4);
  if (!type->is_fortran && strncmp(order, "False", 5) != 0) return damaged("fortran_order", err);
  return read_shape(value_of(header, "shape"), tensor, err);
}

/* Unsigned types that the library lacks become int64. */
static sf_dtype dtype_of(description type) {
  if (type.kind == 'b') return SF_BOOL;
  if (type.kind == 'u') return type.bytes == 1 ? SF_UINT8 : SF_INT64;
  if (type.kind == 'f')
    return type.bytes == 2 ? SF_FLOAT16 : type.bytes == 4 ? SF_FLOAT32 : SF_FLOAT64;
  return type.bytes == 1   ? SF_INT8
         : type.bytes == 2 ? SF_INT16
         : type.bytes == 4 ? SF_INT32
                           : SF_INT64;
}

static sf_status copy_elements(const char *from, int64_t count, description type, array *out,
                               sf_error *err) {
  size_t width = (size_t)sf_dtype_bytes(out->tensor.dtype);
  char *to = out->tensor.data = out->copy = malloc((size_t)count * width + 1);
  if (!to) return out_of_memory(err);
  for (int64_t i = 0; i < count; i++, from += type.bytes, to += width) {
    uint64_t bits = 0;
    memcpy(&bits, from, (size_t)type.bytes);
    if (type.order == '>') bits = __builtin_bswap64(bits) >> (64 - 8 * type.bytes);
    if (type.kind == 'b') bits = bits != 0;
    if (type.kind == 'u' && bits > INT64_MAX)
      return fail(err, SF_ERR_DTYPE, "element %" PRId64 " is above 2^63 - 1. Save floats.", i);
    memcpy(to, &bits, width);
  }
  return SF_OK;
}

sf_status read_npy(const char *bytes, size_t size, array *out, sf_error *err) {
  description type = {0};
  size_t start = 0;
  sf_tensor *tensor = &out->tensor;
  TRY(read_header(bytes, size, &start, &type, tensor, err));
  tensor->dtype = dtype_of(type);
  int64_t stride = 1, count = 1;
  for (int i = 0; i < tensor->rank; i++) {
    int axis = type.is_fortran ? i : tensor->rank - 1 - i;
    tensor->strides[axis] = stride;
    if (__builtin_mul_overflow(stride, tensor->sizes[axis] ? tensor->sizes[axis] : 1, &stride))
      return damaged("shape", err);
    count *= tensor->sizes[axis];
  }
  if ((size_t)count > (size - start) / (size_t)type.bytes)
    return fail(err, SF_ERR_INVALID,
                "the file is cut short: it holds %zu of its %" PRId64 " elements. Copy it again.",
                (size - start) / (size_t)type.bytes, count);
  tensor->data = (void *)(bytes + start);
  bool is_native = type.order != '>' && type.kind != 'b' && start % (size_t)type.bytes == 0 &&
                   type.bytes == sf_dtype_bytes(tensor->dtype);
  return is_native ? SF_OK : copy_elements(bytes + start, count, type, out, err);
}
