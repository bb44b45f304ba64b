/* compiler.h: from C source to a shared object, through the system's compiler. */
#ifndef SF_COMPILER_H
#define SF_COMPILER_H

#include "codegen/toolchain.h"

#include <limits.h>

/* The program that SHAPEFUSE_CC or CC names, or else the first of cc, gcc and clang. */
sf_status sf_find_compiler(char out_path[PATH_MAX], sf_error *err);

/* `level` is an option such as "-O2". */
sf_status sf_compile_c(const char *level, const char *source, sf_blob *out_binary, sf_error *err);

#endif
