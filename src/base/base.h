/* base.h: errors and small helpers that every layer uses. */
#ifndef SF_BASE_H
#define SF_BASE_H

#include "shapefuse/core.h"

#include <inttypes.h>
#include <string.h>

#define SF_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define SF_PRINTF(format_at, first_at) __attribute__((format(printf, format_at, first_at)))

#define SF_TRY(call)                                                                               \
  do {                                                                                             \
    sf_status tried = (call);                                                                      \
    if (tried != SF_OK) return tried;                                                              \
  } while (0)

/* Visits the positions of a mask's set bits, lowest first. */
#define SF_EACH_BIT(bit, mask)                                                                     \
  for (int(bit) = sf_next_bit(mask, 0); (bit) < 64; (bit) = sf_next_bit(mask, (bit) + 1))

void sf_describe_error(sf_error *err, sf_status status, const char *format, ...) SF_PRINTF(3, 4);

/* Fills `err` and gives `status`. The message names the place, the cause and the remedy. */
#define sf_fail(err, status, ...) (sf_describe_error(err, status, __VA_ARGS__), (sf_status)(status))
#define sf_out_of_memory(err) sf_fail(err, SF_ERR_MEMORY, "out of host memory")

/* Puts "context: " before the message of a failure on its way up. */
void sf_add_context(sf_error *err, const char *format, ...) SF_PRINTF(2, 3);

/* Fails for a public struct from later headers, whose new fields would be ignored. */
sf_status sf_refuse_size(const char *name, size_t given, size_t known, sf_error *err);
#define SF_CHECK_SIZE(type, given, err)                                                            \
  ((given)->size <= sizeof(type) ? SF_OK : sf_refuse_size(#type, (given)->size, sizeof(type), err))

/* The name in generated code and in .sf text, such as "f32". */
const char *sf_dtype_short_name(sf_dtype dtype);

static inline bool sf_is_float(sf_dtype dtype) { return sf_dtype_kind(dtype) == SF_KIND_FLOAT; }
static inline bool sf_is_half(sf_dtype dtype) {
  return dtype == SF_FLOAT16 || dtype == SF_BFLOAT16;
}
static inline bool sf_is_float8(sf_dtype dtype) {
  return dtype == SF_FLOAT8_E4M3FN || dtype == SF_FLOAT8_E5M2;
}
/* Such a float is only storage: arithmetic goes through float32. */
static inline bool sf_is_narrow_float(sf_dtype dtype) {
  return sf_is_half(dtype) || sf_is_float8(dtype);
}

static inline int64_t sf_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t sf_max(int64_t a, int64_t b) { return a > b ? a : b; }
/* For a >= 0 and b > 0. Cannot overflow. */
static inline int64_t sf_ceildiv(int64_t a, int64_t b) { return a / b + (a % b > 0); }

static inline int sf_next_bit(uint64_t mask, int from) {
  return from < 64 && mask >> from ? from + __builtin_ctzll(mask >> from) : 64;
}

#endif
