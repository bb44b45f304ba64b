/* text.h: the source of a main loop. runtime/tiles/tiles.h lists what it may rely on. */
#ifndef SF_TILES_TEXT_H
#define SF_TILES_TEXT_H

#include "base/text.h"
#include "kernel/tiling.h"

/* `names` has one for each of its entry points. */
void sf_add_main_loop(sf_text *text, const sf_tiling *tiling, const char *const *names);

#endif
