/* plain_locale.h: numbers in .sf text have a decimal point, whatever the process's locale. */
#ifndef SF_TEXT_PLAIN_LOCALE_H
#define SF_TEXT_PLAIN_LOCALE_H

#include <locale.h>

typedef struct {
  locale_t plain, previous;
} sf_plain_locale;

/* For the calling thread only. */
static inline sf_plain_locale sf_use_plain_locale(void) {
  locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
  return (sf_plain_locale){plain, uselocale(plain)};
}

static inline void sf_restore_locale(sf_plain_locale locale) {
  uselocale(locale.previous);
  if (locale.plain) freelocale(locale.plain);
}

#endif
