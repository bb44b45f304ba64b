/* detours.h: paths that ordinary calls would seldom or never take. The linker sends the runtime's
 * calls through these. */
#ifndef SF_DIFFERENTIAL_DETOURS_H
#define SF_DIFFERENTIAL_DETOURS_H

#include <stdatomic.h>
#include <stdbool.h>

/* Runs each fused kernel term by term, in place of building it. That checks grouping, layouts,
 * buffer lifetimes and index maps a hundred times as fast. */
void evaluate_terms(bool is_wanted);

/* The variants for 2^31 elements and more, those that stand by after sf_precompile, and those for
 * rows that do not fit a GPU's registers and for levels that blocks share. */
typedef enum { USUAL_VARIANTS, WIDE_VARIANTS, GENERAL_VARIANTS, LONG_VARIANTS } variants;
void choose_variants(variants wanted);

/* How often each main loop has run, on a CPU and on a GPU, and with what. */
enum { MOST_LOOPS = 16, USE_KINDS = 6 };
typedef struct {
  atomic_llong calls[2][MOST_LOOPS][USE_KINDS];
} loop_uses;
/* NULL counts nothing. */
void count_loops(loop_uses *where);
void print_loops(const loop_uses *uses);

#endif
