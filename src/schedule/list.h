/* list.h: primitives as data and as text, apart from any kernel.
 *
 * The text is Python, one call a line, so that a printed schedule is also a program. */
#ifndef SF_SCHEDULE_LIST_H
#define SF_SCHEDULE_LIST_H

#include "base/text.h"
#include "shapefuse/primitives.h"

/* The type of a parameter or result, as a letter of a signature. */
typedef enum {
  SF_TAKES_LOOP = 'l',
  SF_TAKES_STAGE = 's',
  SF_TAKES_LOOPS = 'L',
  SF_TAKES_SIZE = 'z',
  SF_TAKES_WORDS = 'w',
  SF_TAKES_NUMBER = 'n',
  SF_TAKES_FLAG = 'b',
  SF_TAKES_DIMENSIONS = 'D',
  SF_TAKES_LOOP_TYPE = 'p',
  SF_TAKES_MEMORY = 'm'
} sf_parameter_type;

typedef struct {
  const char *name;
  enum { SF_ON_KERNEL, SF_ON_LOOPS, SF_ON_STAGES } subject;
  const char *parameters, *results;
  const char *keywords[6]; /* for the parameters that are printed with their names */
} sf_signature;

extern const sf_signature sf_signatures[SF_PRIMITIVE_COUNT];

/* Whether a parameter is in a primitive's `arguments`, and not its `loops` or `text`. */
static inline bool sf_is_argument(char type) {
  return type != SF_TAKES_LOOPS && type != SF_TAKES_SIZE && type != SF_TAKES_WORDS;
}

typedef struct {
  const char *name;
  int result;
} sf_variable;

/* A list that has yet to be applied. Result i of the primitive at position p is number 2p + i. */
typedef struct {
  sf_arena *arena;
  SF_LIST(sf_primitive) primitives;
  SF_LIST(sf_variable) variables; /* of the text read so far */
} sf_primitive_list;

/* Checks a primitive against its signature, fills in its results, and appends a copy. */
sf_status sf_append_primitive(sf_primitive_list *list, sf_primitive *primitive, sf_error *err);

/* Appends all of the text's primitives, or none. */
sf_status sf_read_primitives(sf_primitive_list *list, const char *text, sf_error *err);

/* The line that makes the following ones refer to this kernel. */
void sf_print_kernel_choice(sf_text *text, int kernel);
/* One line, without its end. */
void sf_print_primitive(sf_text *text, const sf_primitive *primitive);

#endif
