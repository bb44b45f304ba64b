/* window_cursor.h: walking one axis of a view of windows, with no division after the first. */

typedef struct {
  i64 indices[SF_WINDOW_AXES], offset;
} sf_cursor;

SF_INLINE sf_cursor sf_seek(const sf_window_axes *axes, i64 index) {
  sf_cursor at = {0};
  for (int a = 0; index && a < axes->count; index /= axes->extents[a++])
    at.offset += (at.indices[a] = index % axes->extents[a]) * axes->strides[a];
  return at;
}

/* No further than to the end of the innermost axis. */
SF_INLINE void sf_advance(const sf_window_axes *axes, sf_cursor *at, i64 steps) {
  for (int a = 0; a < axes->count; at->indices[a++] = 0, steps = 1) {
    at->offset += steps * axes->strides[a];
    if ((at->indices[a] += steps) < axes->extents[a]) return;
    at->offset -= axes->extents[a] * axes->strides[a];
  }
}

SF_OUTLINE void sf_list_offsets(const sf_window_axes *axes, i64 first, i64 count, i64 *to) {
  sf_cursor at = sf_seek(axes, first);
  for (i64 i = 0; i < count; i++, sf_advance(axes, &at, 1)) to[i] = at.offset;
}
