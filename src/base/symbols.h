/* symbols.h: tables of functions from libraries that are opened at run time.
 *
 * List the functions as X(result, name, parameters). SF_SYMBOL_FIELD makes a struct of pointers
 * from the list, and SF_SYMBOL_NAME the names to fill it by. */
#ifndef SF_SYMBOLS_H
#define SF_SYMBOLS_H

#include "base/base.h"

/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define SF_SYMBOL_FIELD(result, name, parameters) result(*name) parameters;
#define SF_SYMBOL_NAME(result, name, parameters) #name "\0"

/* Fills the table from a dlopen handle. Returns the first name that is missing, or NULL. */
const char *sf_bind_symbols(void *library, const char *names, void *table);

#endif
