#include "base/symbols.h"

#include <dlfcn.h>

const char *sf_bind_symbols(void *library, const char *names, void *table) {
  for (char *slot = table; *names; names += strlen(names) + 1, slot += sizeof(void *)) {
    void *address = dlsym(library, names);
    if (!address) return names;
    memcpy(slot, &address, sizeof address);
  }
  return NULL;
}
