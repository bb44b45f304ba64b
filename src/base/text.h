/* text.h: strings that grow in an arena. */
#ifndef SF_TEXT_H
#define SF_TEXT_H

#include "base/arena.h"

/* Start one as `sf_text text = {.arena = arena}`. */
typedef struct {
  sf_arena *arena;
  char *chars;
  size_t length, capacity;
} sf_text;

void sf_text_add(sf_text *text, const char *format, ...) SF_PRINTF(2, 3);
void sf_text_add_scalar(sf_text *text, sf_dtype dtype, sf_scalar value);
static inline const char *sf_text_string(const sf_text *text) {
  return text->chars ? text->chars : "";
}

/* A copy for the library's caller, who frees it with free(). */
sf_status sf_text_to_heap(const sf_text *text, char **out_copy, sf_error *err);
const char *sf_format(sf_arena *arena, const char *format, ...) SF_PRINTF(2, 3);

#endif
