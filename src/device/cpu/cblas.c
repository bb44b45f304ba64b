#include "base/symbols.h"
#include "device/gemm.h"
#include "device/optional.h"

#include <dlfcn.h>
#include <pthread.h>

#define GEMM_PARAMETERS(real)                                                                      \
  (int order, int transpose_a, int transpose_b, int m, int n, int k, real alpha, const void *a,    \
   int leading_a, const void *b, int leading_b, real beta, void *c, int leading_c)

#define CBLAS_FUNCTIONS(X)                                                                         \
  X(void, cblas_sgemm, GEMM_PARAMETERS(float))                                                     \
  X(void, cblas_dgemm, GEMM_PARAMETERS(double))

enum { ROW_MAJOR = 101, AS_GIVEN = 111, TRANSPOSED = 112 };

static struct { CBLAS_FUNCTIONS(SF_SYMBOL_FIELD) } api;
static sf_optional library;

/* All take 32-bit integers. libblas.so.3 is left out: unless it is one of these under another name,
 * it is the reference BLAS, which is slower than the generated kernel. */
static void *search(void) {
  static const char *const names[] = {"libopenblas.so.0", "libblis.so.4", "libflexiblas.so.3",
                                      "libmkl_rt.so.2"};
  void *opened = NULL;
  for (int i = 0; i < SF_COUNT(names) && !opened; i++)
    opened = dlopen(names[i], RTLD_NOW | RTLD_LOCAL);
  return opened;
}

static void open_library(void) {
  library = sf_open_optional("SHAPEFUSE_BLAS", search, CBLAS_FUNCTIONS(SF_SYMBOL_NAME), &api);
}

sf_status sf_cblas_open(const char **out_file, sf_error *err) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_library);
  return sf_optional_file(&library, out_file, err);
}

static void *in_batch(const sf_gemm *gemm, sf_matrix matrix, int64_t index) {
  return (char *)matrix.data + index * matrix.batch_stride * sf_dtype_bytes(gemm->dtype);
}

void sf_cblas_gemm(const sf_gemm *gemm) {
  int left = gemm->a.is_transposed ? TRANSPOSED : AS_GIVEN;
  int right = gemm->b.is_transposed ? TRANSPOSED : AS_GIVEN;
  for (int64_t i = 0; i < gemm->batch; i++) {
    void *a = in_batch(gemm, gemm->a, i), *b = in_batch(gemm, gemm->b, i);
    void *c = in_batch(gemm, gemm->c, i);
    if (gemm->dtype == SF_FLOAT32)
      api.cblas_sgemm(ROW_MAJOR, left, right, gemm->m, gemm->n, gemm->k, 1, a, gemm->a.leading, b,
                      gemm->b.leading, 0, c, gemm->c.leading);
    else
      api.cblas_dgemm(ROW_MAJOR, left, right, gemm->m, gemm->n, gemm->k, 1, a, gemm->a.leading, b,
                      gemm->b.leading, 0, c, gemm->c.leading);
  }
}
