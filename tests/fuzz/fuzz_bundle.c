/* Any bytes are either refused or a bundle whose parts can all be read. The checksum is put right
 * first, so that what lies behind it is reached. An image is code, and is not opened. */
#include "runtime/bundle.h"
#include "shapefuse/text.h"

#include <stdlib.h>

static volatile char sink;

static void touch(const sf_bundle *bundle, sf_stored_span span, int64_t last_byte) {
  if (span.bytes) sink = bundle->file.data[span.offset + (uint64_t)last_byte];
}

static void read_parts(const sf_bundle *bundle) {
  for (int i = 0; i < bundle->weight_count; i++) {
    const sf_stored_weight *weight = &bundle->weights[i];
    touch(bundle, weight->data,
          sf_weight_extent(weight) * sf_dtype_bytes((sf_dtype)weight->dtype) - 1);
  }
  for (int i = 0; i < bundle->image_count; i++) {
    const sf_stored_image *image = &bundle->images[i];
    touch(bundle, image->archive, (int64_t)image->archive.bytes - 1);
    sink = (char)(strlen(image->target) + strlen(bundle->notes));
  }
  sf_graph *graph = NULL;
  sf_graph_parse(bundle->graph, strlen(bundle->graph), NULL, &graph, NULL);
  sf_graph_destroy(graph);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  sf_blob file = {malloc(size + !size), size};
  if (!file.data) return 0;
  memcpy(file.data, data, size);
  if (size >= sizeof(sf_stored_trailer) && size % 8 == 0)
    ((sf_stored_trailer *)(file.data + size) - 1)->checksum = sf_bundle_checksum(file);
  sf_bundle bundle;
  if (sf_read_bundle(file, &bundle, NULL) == SF_OK)
    for (int i = 0; i < bundle.case_count; i++) sf_select_case(&bundle, i), read_parts(&bundle);
  free(file.data);
  return 0;
}
