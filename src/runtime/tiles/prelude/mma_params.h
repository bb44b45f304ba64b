/* mma_params.h: what the host tells the mma.sync main loop. Both compile this. */
#ifndef SF_MMA_PARAMS_H
#define SF_MMA_PARAMS_H

/* Copies and shared memory go by rows of this many bytes, in pieces of 16. */
#define SF_MMA_ROW_BYTES 128
#define SF_REPACK_THREADS 256

/* An operand that is first copied to rows of whole pieces. A thread makes one piece. */
typedef struct {
  const char *from;
  char *to;
  long long batch_stride, row_stride, element_stride;
  long long rows, length, row_pieces;
  long long first_piece, end_piece; /* among those of all four operands */
} sf_repacking;

typedef struct {
  sf_tile_shape shape; /* with the copies in place of their operands */
  sf_repacking repackings[4];
  char *partial_sums;
  long long splits; /* of the depth */
} sf_mma_call;

#endif
