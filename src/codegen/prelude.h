/* prelude.h: the text that generated source starts with. The files in prelude/ folders define it.
 *
 * Both preludes have sf_<operator>_<type> for each pointwise primitive, sf_<to>_from_<from> and
 * sf_<to>_bits_<from>. */
#ifndef SF_PRELUDE_H
#define SF_PRELUDE_H

#include "base/text.h"

/* The same for a GPU and the emulator. */
void sf_add_cuda_prelude(sf_text *text);

/* Has the same names for vectors too, with v<type>. `lanes` is 2, 4, 8 or 16; 1 is for a kernel
 * that uses no vectors. */
void sf_add_cpu_prelude(sf_text *text, int lanes);

#endif
