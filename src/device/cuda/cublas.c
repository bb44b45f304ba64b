/* cublas.c: cuBLASLt. It is column-major, so it is asked for the transposed product b' a'. */
#include "base/process.h"
#include "base/symbols.h"
#include "device/cuda/driver.h"
#include "device/cuda/locate.h"
#include "device/gemm.h"
#include "device/optional.h"

#include <pthread.h>

typedef struct {
  uint64_t algorithm[8];
  size_t workspace_bytes;
  int state;
  float waves;
  int reserved[4];
} heuristic;

/* clang-format off */
#define CUBLAS_FUNCTIONS(X)                                                                        \
  X(int, cublasLtCreate, (void **handle))                                                          \
  X(const char *, cublasLtGetStatusString, (int status))                                           \
  X(int, cublasLtMatmulDescCreate, (void **operation, int compute_type, int scale_type))           \
  X(int, cublasLtMatmulDescSetAttribute, (void *operation, int key, const void *, size_t bytes))   \
  X(int, cublasLtMatmulDescDestroy, (void *operation))                                             \
  X(int, cublasLtMatrixLayoutCreate,                                                               \
    (void **layout, int type, uint64_t rows, uint64_t columns, int64_t leading))                   \
  X(int, cublasLtMatrixLayoutSetAttribute, (void *layout, int key, const void *, size_t bytes))    \
  X(int, cublasLtMatrixLayoutDestroy, (void *layout))                                              \
  X(int, cublasLtMatmulPreferenceCreate, (void **wishes))                                          \
  X(int, cublasLtMatmulPreferenceSetAttribute, (void *wishes, int key, const void *, size_t bytes))\
  X(int, cublasLtMatmulPreferenceDestroy, (void *wishes))                                          \
  X(int, cublasLtMatmulAlgoGetHeuristic,                                                           \
    (void *handle, void *operation, void *a, void *b, void *c, void *d, void *wishes, int wanted,  \
     heuristic *found, int *found_count))                                                          \
  X(int, cublasLtMatmul,                                                                           \
    (void *handle, void *operation, const void *alpha, const void *a, void *a_layout,              \
     const void *b, void *b_layout, const void *beta, const void *c, void *c_layout, void *d,      \
     void *d_layout, const void *algorithm, void *workspace, size_t bytes, void *stream))
/* clang-format on */

enum {
  NOT_SUPPORTED = 15,
  REAL_32 = 0,
  REAL_64 = 1,
  REAL_16 = 2,
  REAL_BRAIN_16 = 14,
  COMPUTE_32 = 68, /* not TF32 */
  COMPUTE_64 = 70,
  OPERATION_TRANSPOSES = 3, /* of the first operand; the second follows */
  LAYOUT_BATCH = 5,
  LAYOUT_BATCH_STRIDE = 6,
  WISH_WORKSPACE = 1,
  WISH_REDUCTIONS = 3,
  WISH_ALIGNMENTS = 5, /* of the first matrix; the other three follow */
  REDUCE_IN_COMPUTE_TYPE = 2,
  ALIGNMENT = 256,
  MOST_GPUS = 64
};

static struct { CUBLAS_FUNCTIONS(SF_SYMBOL_FIELD) } api;
static sf_optional library;
static void *handles[MOST_GPUS]; /* under sf_lock */

static void *search(void) {
  int version = 0, gpus;
  sf_driver_version(&version, &gpus, NULL);
  return sf_locate_cuda_library("cublasLt", "cublas", version / 1000);
}

static void open_library(void) {
  library = sf_open_optional("SHAPEFUSE_CUBLASLT", search, CUBLAS_FUNCTIONS(SF_SYMBOL_NAME), &api);
}

sf_status sf_cublas_open(const char **out_file, sf_error *err) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_library);
  return sf_optional_file(&library, out_file, err);
}

/* What one product asks cuBLASLt to allocate. */
typedef struct {
  void *operation, *wishes, *layouts[3];
} descriptors;

/* Gives up on the first status that is not success. */
#define STEP(call)                                                                                 \
  do {                                                                                             \
    int stepped = (call);                                                                          \
    if (stepped) return stepped;                                                                   \
  } while (0)
#define SET(kind, object, key, value)                                                              \
  STEP(api.cublasLt##kind##SetAttribute(object, key, &(value), sizeof(value)))

static int type_of(sf_dtype dtype) {
  if (sf_is_half(dtype)) return dtype == SF_FLOAT16 ? REAL_16 : REAL_BRAIN_16;
  return dtype == SF_FLOAT32 ? REAL_32 : REAL_64;
}

static int describe_matrix(descriptors *made, const sf_gemm *gemm, int which, sf_matrix matrix,
                           int64_t rows, int64_t columns) {
  int32_t batch = (int32_t)gemm->batch, transposes = matrix.is_transposed;
  STEP(api.cublasLtMatrixLayoutCreate(
      &made->layouts[which], type_of(which < 2 ? gemm->dtype : gemm->result_dtype),
      transposes ? rows : columns, transposes ? columns : rows, matrix.leading));
  SET(MatrixLayout, made->layouts[which], LAYOUT_BATCH, batch);
  SET(MatrixLayout, made->layouts[which], LAYOUT_BATCH_STRIDE, matrix.batch_stride);
  uint32_t alignment = 1U << __builtin_ctzll((uintptr_t)matrix.data | ALIGNMENT);
  SET(MatmulPreference, made->wishes, WISH_ALIGNMENTS + which, alignment);
  if (which < 2)
    SET(MatmulDesc, made->operation, OPERATION_TRANSPOSES + which, transposes);
  else
    SET(MatmulPreference, made->wishes, WISH_ALIGNMENTS + 3, alignment);
  return 0;
}

static int multiply(void *handle, descriptors *made, void *stream, const sf_gemm *gemm,
                    char *workspace) {
  bool is_double = gemm->dtype == SF_FLOAT64;
  uint64_t room = SF_CUBLAS_WORKSPACE_BYTES - ALIGNMENT;
  uint32_t reductions = REDUCE_IN_COMPUTE_TYPE; /* the others round partial sums to 16 bits */
  STEP(api.cublasLtMatmulDescCreate(&made->operation, is_double ? COMPUTE_64 : COMPUTE_32,
                                    is_double ? REAL_64 : REAL_32));
  STEP(api.cublasLtMatmulPreferenceCreate(&made->wishes));
  SET(MatmulPreference, made->wishes, WISH_WORKSPACE, room);
  SET(MatmulPreference, made->wishes, WISH_REDUCTIONS, reductions);
  STEP(describe_matrix(made, gemm, 0, gemm->b, gemm->k, gemm->n));
  STEP(describe_matrix(made, gemm, 1, gemm->a, gemm->m, gemm->k));
  STEP(describe_matrix(made, gemm, 2, gemm->c, gemm->m, gemm->n));

  void *const *layouts = made->layouts;
  heuristic best;
  int count = 0;
  STEP(api.cublasLtMatmulAlgoGetHeuristic(handle, made->operation, layouts[0], layouts[1],
                                          layouts[2], layouts[2], made->wishes, 1, &best, &count));
  if (!count) return NOT_SUPPORTED;
  static const float single_one = 1;
  static const double double_one = 1, zero = 0;
  return api.cublasLtMatmul(
      handle, made->operation, is_double ? (const void *)&double_one : &single_one, gemm->b.data,
      layouts[0], gemm->a.data, layouts[1], &zero, gemm->c.data, layouts[2], gemm->c.data,
      layouts[2], best.algorithm, workspace + -(uintptr_t)workspace % ALIGNMENT, room, stream);
}

static int in_context(int gpu, void *stream, const sf_gemm *gemm, void *workspace) {
  sf_lock();
  int result = handles[gpu] ? 0 : api.cublasLtCreate(&handles[gpu]);
  void *handle = handles[gpu];
  sf_unlock();
  descriptors made = {0};
  if (!result) result = multiply(handle, &made, stream, gemm, workspace);
  for (int i = 0; i < SF_COUNT(made.layouts); i++)
    if (made.layouts[i]) api.cublasLtMatrixLayoutDestroy(made.layouts[i]);
  if (made.wishes) api.cublasLtMatmulPreferenceDestroy(made.wishes);
  if (made.operation) api.cublasLtMatmulDescDestroy(made.operation);
  return result;
}

sf_status sf_cublas_gemm(sf_device device, void *stream, const sf_gemm *gemm, void *workspace,
                         sf_error *err) {
  const sf_target *target;
  bool pushed;
  SF_TRY(sf_open_cuda(device.index, &target, err));
  SF_TRY(sf_gpu_enter(target, &pushed, err));
  int result =
      device.index < MOST_GPUS ? in_context(device.index, stream, gemm, workspace) : NOT_SUPPORTED;
  sf_gpu_leave(pushed);
  if (!result) return SF_OK;
  return sf_fail(err, SF_ERR_DEVICE,
                 "cuBLASLt failed: %s. SHAPEFUSE_CUBLASLT=none uses a generated kernel instead.",
                 api.cublasLtGetStatusString(result));
}
