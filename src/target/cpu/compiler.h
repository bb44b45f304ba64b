/* compiler.h: from C source to loaded code, through the system's compiler. */
#ifndef SF_COMPILER_H
#define SF_COMPILER_H

#include "target/backend.h"

#include <limits.h>

/* The program that SHAPEFUSE_CC or CC names, or else the first of cc, gcc and clang. */
sf_status sf_find_compiler(char out_path[PATH_MAX], sf_error *err);

/* `level` is an option such as "-O2". */
sf_status sf_identify_compiler(const char *level, sf_hasher *hasher, sf_error *err);
sf_status sf_compile_c(const char *level, const char *source, sf_blob *out_image, sf_error *err);

/* An sf_backend's `load` and `find`, for a shared object. */
sf_status sf_load_native(const sf_target *target, sf_blob image, void **out_handle, sf_error *err);
sf_status sf_find_native(const sf_module *module, sf_function *function, sf_error *err);

#endif
