/* pack.h: following the pointers of an image, to write it into an archive. */
#ifndef SF_PACK_H
#define SF_PACK_H

#include "base/archive.h"
#include "runtime/image.h"

/* Each takes a struct that has been copied. A variant alone goes without its binary; an image takes
 * every variant that it has, with theirs. */
void sf_pack_variant(sf_packed packed);
void sf_pack_image(sf_packed packed);

#endif
