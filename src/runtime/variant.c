#include "runtime/variant.h"

#include "base/process.h"

sf_variant *sf_find_variant(const sf_family *family, const sf_class *class) {
  size_t bytes = sf_class_bytes(family->kernel);
  sf_variant *variant = family->variants;
  while (variant && memcmp(&variant->class, class, bytes) != 0) variant = variant->next;
  return variant;
}

/* Several threads may link one variant, and none may write to it once another can be launching. */
sf_status sf_link_variant(sf_variant *variant, sf_module *module, sf_error *err) {
  for (sf_entry *entry = variant->entries; entry < variant->entries + variant->entry_count;
       entry++) {
    sf_function *function;
    SF_TRY(sf_module_function(module, entry->name, &function, err));
    sf_lock();
    if (!entry->function) entry->function = function;
    sf_unlock();
  }
  variant->module = module;
  return SF_OK;
}
