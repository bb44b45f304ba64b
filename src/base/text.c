#include "base/text.h"

#include <float.h>
#include <stdarg.h>
#include <stdio.h>

static void add_formatted(sf_text *text, const char *format, va_list arguments) {
  va_list again;
  va_copy(again, arguments);
  size_t room = text->capacity - text->length;
  size_t added = (size_t)vsnprintf(room ? text->chars + text->length : NULL, room, format, again);
  va_end(again);
  if (added >= room) {
    size_t capacity = 2 * text->capacity + added + 1;
    if (room) text->chars[text->length] = '\0';
    char *chars = sf_arena_alloc(text->arena, capacity);
    if (text->length) memcpy(chars, text->chars, text->length);
    vsnprintf(chars + text->length, added + 1, format, arguments);
    text->chars = chars;
    text->capacity = capacity;
  }
  text->length += added;
}

void sf_text_add(sf_text *text, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  add_formatted(text, format, arguments);
  va_end(arguments);
}

void sf_text_add_scalar(sf_text *text, sf_dtype dtype, sf_scalar value) {
  if (sf_is_float(dtype))
    sf_text_add(text, "%.*g", dtype == SF_FLOAT64 ? DBL_DECIMAL_DIG : FLT_DECIMAL_DIG, value.real);
  else
    sf_text_add(text, "%" PRId64, value.integer);
}

sf_status sf_text_to_heap(const sf_text *text, char **out_copy, sf_error *err) {
  *out_copy = sf_heap_alloc(text->length + 1);
  if (!*out_copy) return sf_out_of_memory(err);
  memcpy(*out_copy, sf_text_string(text), text->length);
  return SF_OK;
}

const char *sf_format(sf_arena *arena, const char *format, ...) {
  sf_text text = {.arena = arena};
  va_list arguments;
  va_start(arguments, format);
  add_formatted(&text, format, arguments);
  va_end(arguments);
  return text.chars;
}
