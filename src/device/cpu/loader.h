/* loader.h: an sf_backend's functions for shared objects that are built for this processor. */
#ifndef SF_LOADER_H
#define SF_LOADER_H

#include "device/backend.h"

void sf_identify_processor(const sf_target *target, sf_hasher *hasher);
sf_status sf_load_native(const sf_target *target, sf_blob binary, void **out_handle, sf_error *err);
sf_status sf_find_native(const sf_module *module, sf_function *function, sf_error *err);

#endif
