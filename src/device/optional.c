#include "device/optional.h"

#include "base/process.h"
#include "base/symbols.h"

#include <dlfcn.h>

sf_optional sf_open_optional(const char *setting, void *(*search)(void), const char *names,
                             void *table) {
  sf_optional found = {0};
  const char *chosen = sf_setting(setting);
  if (chosen && !strcmp(chosen, "none")) return found;
  void *library = chosen ? dlopen(chosen, RTLD_NOW | RTLD_LOCAL) : search();
  const char *missing = library ? sf_bind_symbols(library, names, table) : NULL;
  Dl_info where;
  if (library && !missing)
    found.file = dladdr(dlsym(library, names), &where) ? where.dli_fname : "";
  else if (chosen)
    sf_describe_error(&found.error, SF_ERR_TOOLCHAIN,
                      "%s is '%s', which %s %s. Set it to the library's path or to 'none', or "
                      "unset it.",
                      setting, chosen,
                      library ? "lacks" : "did not open:", library ? missing : dlerror());
  return found;
}

sf_status sf_optional_file(const sf_optional *library, const char **out_file, sf_error *err) {
  *out_file = library->file;
  if (err && library->error.status != SF_OK) *err = library->error;
  return library->error.status;
}
