/* guarded.h: a host whose memory shows misuse. Fresh memory is full of garbage and has margins that
 * must stay as they are; on the CPU, an unreadable page lies beyond them. */
#ifndef SF_DIFFERENTIAL_GUARDED_H
#define SF_DIFFERENTIAL_GUARDED_H

#include "trial.h"

typedef struct {
  sf_arena *arena;
  sf_device device;
  int allocated, live;
  bool is_damaged; /* a margin was written, or a tensor was not inside its memory */
} guarded_memory;

/* Each call copies its first operand. */
sf_host guarded_host(guarded_memory *memory);

/* A copy of a block, as the `owner` and `data` of a vector of bytes. The host releases it. */
sf_tensor upload_block(guarded_memory *memory, const block *source);
/* The same window on a copy of all of its memory, on the CPU. The `owner` is that block. */
sf_tensor download_tensor(guarded_memory *memory, const sf_tensor *tensor);

#endif
