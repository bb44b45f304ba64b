/* What libshapefuse_rt has in place of compile/rebuild.c. */
#include "runtime/bundle.h"

sf_status sf_load(const char *path, const sf_device *device, sf_program **out_program,
                  sf_error *err) {
  return sf_load_bundle(path, device, NULL, out_program, err);
}
