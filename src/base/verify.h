/* verify.h: what the verifiers of the graph and of each IR share. */
#ifndef SF_VERIFY_H
#define SF_VERIFY_H

#include "base/base.h"
#include "shapefuse/ops.h"

/* A broken invariant is the compiler's fault, never the user's. */
#define SF_ENSURE(err, condition, ...)                                                             \
  do {                                                                                             \
    if (!(condition)) return sf_fail(err, SF_ERR_INTERNAL, __VA_ARGS__);                           \
  } while (0)

/* As SF_TRY, and says where the failure lies. */
#define SF_TRY_AT(err, call, ...)                                                                  \
  do {                                                                                             \
    sf_status tried = (call);                                                                      \
    if (tried != SF_OK) return sf_add_context(err, __VA_ARGS__), tried;                            \
  } while (0)

/* Whether SHAPEFUSE_VERIFY asks for the verifiers. */
bool sf_is_verifying(void);

/* That `op` is pointwise, takes `count` operands of these types, and gives `dtype`. */
sf_status sf_verify_pointwise(sf_op op, sf_dtype dtype, int count, const sf_dtype *operands,
                              sf_error *err);

#endif
