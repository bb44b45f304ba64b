/* dlpack.h: tensors to and from DLPack. Include <dlpack/dlpack.h> first to have the pointer types
 * checked; nothing here needs it. */
#ifndef SHAPEFUSE_DLPACK_H
#define SHAPEFUSE_DLPACK_H

#include "shapefuse/program.h"

#ifdef DLPACK_DLPACK_H_
typedef DLTensor sf_dltensor;
#else
typedef void sf_dltensor;
#endif
struct DLManagedTensorVersioned;

/* Describes the same memory, which stays the caller's: `owner` is NULL. Pinned memory counts as the
 * CPU's, and managed memory as its GPU's. */
SF_API sf_status sf_from_dlpack(const sf_dltensor *source, sf_tensor *out_tensor, sf_error *err);

/* Hands a tensor over as DLPack 1.0, and clears its `owner`. The deleter passes that to the
 * `release` of `host`, whose context must live until then; a NULL host is the library's own. */
SF_API sf_status sf_to_dlpack(sf_tensor *tensor, const sf_host *host,
                              struct DLManagedTensorVersioned **out_managed, sf_error *err);

#endif
