/* gemm.h: matrix products by a library that is opened at run time: CBLAS or cuBLASLt. */
#ifndef SF_GEMM_H
#define SF_GEMM_H

#include "device/target.h"

/* Row-major, or column-major if `is_transposed`. Strides count elements. */
typedef struct {
  void *data;
  bool is_transposed;
  int64_t leading, batch_stride;
} sf_matrix;

/* c[batch, m, n] = a[batch, m, k] b[batch, k, n]. No figure is 0 or above INT32_MAX, but for the
 * batch strides, and c is row-major. */
typedef struct {
  sf_dtype dtype, result_dtype; /* the same, or on a GPU float32 from 16-bit floats */
  int64_t batch, m, n, k;
  sf_matrix a, b, c;
} sf_gemm;

/* The library's file, or NULL if none was found or its setting is "none". It is an error if the
 * setting names a file that cannot be used. */
sf_status sf_cblas_open(const char **out_file, sf_error *err);
sf_status sf_cublas_open(const char **out_file, sf_error *err);
static inline sf_status sf_gemm_open(sf_device device, const char **out_file, sf_error *err) {
  return (device.kind == SF_DEVICE_CUDA ? sf_cublas_open : sf_cblas_open)(out_file, err);
}

/* For float32 and float64, once the library is open. */
void sf_cblas_gemm(const sf_gemm *gemm);

enum { SF_CUBLAS_WORKSPACE_BYTES = 32 << 20 };

/* Once the library is open. */
sf_status sf_cublas_gemm(sf_device device, void *stream, const sf_gemm *gemm, void *workspace,
                         sf_error *err);

#endif
