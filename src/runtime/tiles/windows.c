/* Reading a right operand from the memory that a kernel would have copied it from. */
#include "runtime/tiles/tiles.h"

static int axis_with_stride(const sf_geometry *copy, int form, int64_t stride) {
  for (int axis = 0; axis < copy->kernel->axis_count; axis++)
    if (copy->extents[axis] > 1 && copy->strides[axis][form] == stride) return axis;
  return -1;
}

/* The copy's axes that make up one of the operand's, of this size and stride. No other may
 * have taken them. */
static bool find_axes(const sf_geometry *copy, int source, int64_t size, int64_t stride,
                      uint32_t *taken, sf_window_axes *out) {
  int stored = copy->kernel->stores.items->form;
  int64_t covered = 1;
  *out = (sf_window_axes){.count = size == 1, .extents = {1}};
  for (; covered < size && out->count < SF_WINDOW_AXES; out->count++) {
    int axis = axis_with_stride(copy, stored, covered * stride);
    if (axis < 0 || *taken >> axis & 1) return false;
    *taken |= 1U << axis;
    out->extents[out->count] = copy->extents[axis];
    out->strides[out->count] = copy->strides[axis][source];
    covered *= copy->extents[axis];
  }
  return covered == size;
}

static int64_t largest_offset(const sf_window_axes *axes) {
  int64_t offset = 0;
  for (int a = 0; a < axes->count; a++)
    offset += (axes->extents[a] - 1) * sf_max(axes->strides[a], 0);
  return offset;
}

bool sf_read_through_windows(const sf_geometry *copy, int64_t batch, int64_t columns,
                             sf_tile_problem *problem) {
  const sf_kernel *kernel = copy->kernel;
  int source = sf_term_of(kernel, kernel->stores.items->value)->ref;
  sf_tile_product *product = problem->shape.products;
  const sf_tile_operand right = product->right;
  sf_windows *windows = &problem->windows;
  uint32_t taken = 0;
  problem->has_windows = true;
  /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
  product->right = (sf_tile_operand){.data = (const char *)copy->origins[source]};
  if (problem->combination != SF_SINGLE ||
      !find_axes(copy, source, right.batch_stride ? batch : 1, right.batch_stride, &taken,
                 &windows->batch) ||
      !find_axes(copy, source, product->depth, right.depth_stride, &taken, &windows->depth) ||
      !find_axes(copy, source, columns, right.line_stride, &taken, &windows->columns))
    return false;
  windows->last_window = largest_offset(&windows->batch) + largest_offset(&windows->columns);
  return true;
}

int64_t sf_windows_reach(const sf_windows *windows) {
  return windows->last_window + largest_offset(&windows->depth) + 1;
}
