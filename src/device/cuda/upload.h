/* upload.h: copies from the host to a GPU that overlap with the work of the caller's stream.
 *
 * Fill the buffer that sf_uploader_next gives, send it, and queue the work that reads it. That work
 * may still be running during the next copy, but not during the one after. */
#ifndef SF_UPLOAD_H
#define SF_UPLOAD_H

#include "device/target.h"

typedef struct sf_uploader sf_uploader;

/* Close the uploader even if this fails. */
sf_status sf_uploader_open(const sf_machine *machine, void *stream, size_t buffer_bytes,
                           sf_uploader **out_uploader, sf_error *err);
/* Waits for the copies. NULL is allowed. */
void sf_uploader_close(sf_uploader *uploader);

sf_status sf_uploader_next(sf_uploader *uploader, void **out_buffer, sf_error *err);
sf_status sf_uploader_send(sf_uploader *uploader, void *to, size_t bytes, sf_error *err);

#endif
