/* cpu_blocking.h: how a CPU's main loop divides its work. The host and the kernels compile this. */
#ifndef SF_CPU_BLOCKING_H
#define SF_CPU_BLOCKING_H

#define SF_WINDOW_AXES 4

/* One of a matrix's axes as several of memory, from the innermost out. */
typedef struct {
  long long count, extents[SF_WINDOW_AXES], strides[SF_WINDOW_AXES];
} sf_window_axes;

/* A right operand that is a view of windows: an element's offset is the sum of its three. */
typedef struct {
  sf_window_axes batch, depth, columns;
  long long last_window; /* the largest offset of a column in any batch */
} sf_windows;

typedef struct {
  long long down, across;            /* the threads' grid over the tiles */
  long long row_tiles, column_tiles; /* the most in a block */
  long long depth_step;              /* the terms that are summed by themselves */
  long long keeps_left;              /* whether there is room to pack the whole depth */
  long long segment_runs[2];         /* of each plane's prologue */
  /* Offsets in a thread's scratch: partial sums, and the operands' copies. */
  long long sums, left[2], right;
  sf_windows windows;
} sf_cpu_blocking;

#endif
