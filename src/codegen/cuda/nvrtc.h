/* nvrtc.h: from CUDA source to a GPU's code. NVRTC is opened at run time, and needs no GPU. */
#ifndef SF_NVRTC_H
#define SF_NVRTC_H

#include "codegen/toolchain.h"

typedef struct sf_nvrtc sf_nvrtc;

/* `driver_major` is the newest CUDA whose code can be loaded, such as 12; 0 accepts any. */
sf_status sf_nvrtc_open(int driver_major, const sf_nvrtc **out_nvrtc, sf_error *err);

/* Its version and its file. */
const char *sf_nvrtc_description(const sf_nvrtc *nvrtc);

/* `arch` is 90 for sm_90. The binary is a cubin, or PTX if the GPU is newer than NVRTC. */
void sf_nvrtc_identify(const sf_nvrtc *nvrtc, int arch, sf_hasher *hasher);
sf_status sf_nvrtc_build(const sf_nvrtc *nvrtc, int arch, const char *source, sf_blob *out_binary,
                         sf_error *err);

#endif
