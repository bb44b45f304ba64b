/* locate.h: finding a library of the CUDA toolkit. */
#ifndef SF_LOCATE_H
#define SF_LOCATE_H

enum { SF_OLDEST_CUDA = 12, SF_NEWEST_CUDA = 14 };

/* Opens lib<name>.so of CUDA `newest` (0 for any) or earlier: one that the process has loaded, or
 * else from NVIDIA's wheels, the loader's path or the toolkit. `wheel` is its folder in the wheels
 * of CUDA 12. NULL if there is none. */
void *sf_locate_cuda_library(const char *name, const char *wheel, int newest);

#endif
