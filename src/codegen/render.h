/* render.h: the loop IR as source text. */
#ifndef SF_RENDER_H
#define SF_RENDER_H

#include "lower/lower.h"

/* A launch has one entry point, and an epilogue those of its main loop. */
int sf_entries_of(const sf_ir *ir);
/* A whole source, prelude and all, whose entry points have these names. `prologue` may be NULL.
 * Gives the position at which the prelude ends. */
const char *sf_render_source(sf_arena *arena, const sf_lowered *lowered, const sf_ir *prologue,
                             const char *const *names, size_t *out_prelude_length);

/* The rest is for the targets' own halves. */

typedef struct sf_renderer sf_renderer;

typedef struct {
  const char *shared_memory; /* a char pointer */
  const char *loop_hints[SF_AS_COMPILER_LIKES + 1];
  void (*prelude)(sf_text *text, int lanes);
  /* Writes the entry point around sf_render_body, defining `p` and `block`. */
  void (*entry)(sf_renderer *r, const char *name);
  /* The same for an epilogue or a prologue, with the parameters that tile_params.h gives them. */
  void (*function)(sf_renderer *r);
  /* Returns false to leave an instruction to the common code, which knows only scalars. */
  bool (*instruction)(sf_renderer *r, int id, const sf_instruction *at);
} sf_dialect;

extern const sf_dialect sf_cuda_dialect, sf_cpu_dialect;

struct sf_renderer {
  sf_text *text;
  const sf_ir *ir;
  const sf_dialect *dialect;
  int depth;
};

void sf_line(sf_renderer *r, const char *format, ...) SF_PRINTF(2, 3);
#define SF_SAY(r, ...) sf_format((r)->text->arena, __VA_ARGS__)
void sf_render_body(sf_renderer *r);

/* A variable's name, or a literal. */
const char *sf_name_of(sf_renderer *r, int id);
const char *sf_type_name(const sf_renderer *r, int id);
/* The prelude's function for a pointwise instruction; `kind` is "v" for a CPU's vectors. */
const char *sf_function_name(sf_renderer *r, const sf_instruction *at, const char *kind);
const char *sf_call_text(sf_renderer *r, const char *function, const sf_instruction *at,
                         const char *(*operand)(sf_renderer *r, int id));
/* The first element of the memory that an access reaches into. */
const char *sf_pointer_text(sf_renderer *r, const sf_instruction *at);
void sf_render_fault(sf_renderer *r, const sf_instruction *at, const char *lead,
                     const char *(*operand)(sf_renderer *r, int id));

#endif
