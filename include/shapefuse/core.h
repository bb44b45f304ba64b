/* core.h: errors, element types, devices and tensors. */
#ifndef SHAPEFUSE_CORE_H
#define SHAPEFUSE_CORE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define SF_API extern "C" __attribute__((visibility("default")))
#else
#define SF_API __attribute__((visibility("default")))
#endif

#define SF_MAX_RANK 16

/* A struct that may grow has a field `size`, for its sizeof in the caller's headers, and later
 * releases add fields only after it. Where `size` is the last field, 0 stands for that. */

typedef enum {
  SF_OK,
  SF_ERR_MEMORY,      /* an allocation failed */
  SF_ERR_INVALID,     /* a malformed program or argument */
  SF_ERR_SHAPE,       /* a wrong rank, size or stride, or a failed check */
  SF_ERR_DTYPE,       /* a wrong element type */
  SF_ERR_DEVICE,      /* a wrong, missing or failing device */
  SF_ERR_GUARD,       /* the call is valid, but this program assumed other sizes */
  SF_ERR_INDEX,       /* a gather or scatter index out of range */
  SF_ERR_SCHEDULE,    /* an illegal schedule */
  SF_ERR_TOOLCHAIN,   /* the C compiler or NVRTC is missing or failed */
  SF_ERR_IO,          /* a file could not be read or written */
  SF_ERR_LIMIT,       /* a stated limit was passed */
  SF_ERR_HOST,        /* a callback failed */
  SF_ERR_INTERRUPTED, /* a callback asked to stop */
  SF_ERR_INTERNAL,    /* a bug in Shapefuse */
  SF_ERR_DOMAIN       /* a value that fails an sf_checked */
} sf_status;

/* Written only on failure. Every `sf_error *` parameter may be NULL. */
typedef struct {
  sf_status status;
  char message[2048];
} sf_error;

/*  id       name        short   bytes  kind */
#define SF_DTYPES(X)                                                                               \
  X(BOOL, "bool", "b8", 1, SF_KIND_BOOL)                                                           \
  X(UINT8, "uint8", "u8", 1, SF_KIND_UNSIGNED)                                                     \
  X(INT8, "int8", "i8", 1, SF_KIND_SIGNED)                                                         \
  X(INT16, "int16", "i16", 2, SF_KIND_SIGNED)                                                      \
  X(INT32, "int32", "i32", 4, SF_KIND_SIGNED)                                                      \
  X(INT64, "int64", "i64", 8, SF_KIND_SIGNED)                                                      \
  X(FLOAT16, "float16", "f16", 2, SF_KIND_FLOAT)                                                   \
  X(BFLOAT16, "bfloat16", "bf16", 2, SF_KIND_FLOAT)                                                \
  X(FLOAT32, "float32", "f32", 4, SF_KIND_FLOAT)                                                   \
  X(FLOAT64, "float64", "f64", 8, SF_KIND_FLOAT)                                                   \
  X(FLOAT8_E4M3FN, "float8_e4m3fn", "f8e4m3", 1, SF_KIND_FLOAT)                                    \
  X(FLOAT8_E5M2, "float8_e5m2", "f8e5m2", 1, SF_KIND_FLOAT)

typedef enum {
  SF_KIND_BOOL = 1,
  SF_KIND_UNSIGNED = 2,
  SF_KIND_SIGNED = 4,
  SF_KIND_FLOAT = 8,
  SF_KIND_INTEGER = SF_KIND_UNSIGNED | SF_KIND_SIGNED,
  SF_KIND_BITS = SF_KIND_INTEGER | SF_KIND_BOOL,
  SF_KIND_NUMBER = SF_KIND_INTEGER | SF_KIND_FLOAT,
  SF_KIND_ANY = SF_KIND_NUMBER | SF_KIND_BOOL
} sf_kind;

#define SF_DTYPE_ENUM(id, ...) SF_##id,
typedef enum { SF_DTYPES(SF_DTYPE_ENUM) SF_DTYPE_COUNT } sf_dtype;

SF_API const char *sf_dtype_name(sf_dtype dtype);
SF_API int sf_dtype_bytes(sf_dtype dtype);
SF_API sf_kind sf_dtype_kind(sf_dtype dtype);

/* One element: `real` for the float types, `integer` for the others. */
typedef union {
  int64_t integer;
  double real;
} sf_scalar;

typedef enum { SF_DEVICE_CPU, SF_DEVICE_CUDA } sf_device_kind;

typedef struct {
  sf_device_kind kind;
  int index;
} sf_device;

/* A description of memory that someone else owns. Strides count elements. */
typedef struct {
  void *data;  /* the element at index 0 on every axis */
  void *owner; /* the host's handle, never inspected */
  sf_dtype dtype;
  sf_device device;
  int rank;
  int64_t sizes[SF_MAX_RANK];
  int64_t strides[SF_MAX_RANK];
} sf_tensor;

/* Counts for the whole process. */
typedef struct {
  int64_t builds;     /* modules that went through NVRTC or the C compiler */
  int64_t cache_hits; /* modules loaded from disk */
  int64_t launches;   /* kernels that were run */
  int64_t replays;    /* times that several of them were one launch */
} sf_stats;

SF_API sf_stats sf_get_stats(void);
SF_API void sf_reset_stats(void);

#endif
