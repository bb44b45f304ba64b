/* prove.h: the search for a contradiction among conditions. */
#ifndef SF_SYM_PROVE_H
#define SF_SYM_PROVE_H

#include "sym/node.h"

/* True only if no integers within the ranges satisfy all the conditions. The first is the one in
 * question; the others come most relevant first. Gives up after a fixed amount of work. */
bool sf_sym_refute(sf_env *env, int count, const sf_sym *conditions);

#endif
