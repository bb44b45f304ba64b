/* Strides rounded up so that every row starts aligned. */
#include "shapefuse/padding.h"

#include "sym/sym.h"

typedef struct {
  sf_env *env;
  int rank;
  const sf_sym *sizes, *strides;
} layout;

/* PyTorch's dense strides treat a size of 0 as 1; others do not. Both count. */
static bool is_channels_last(layout given) {
  sf_env *env = given.env;
  if ((given.rank != 4 && given.rank != 5) || sf_sym_is(env, given.sizes[1], 1)) return false;
  sf_sym one = sf_sym_int(env, 1), plain = one, never_empty = one;
  for (int step = 0; step < given.rank; step++) {
    int axis = step == 0 ? 1 : step == given.rank - 1 ? 0 : given.rank - step;
    sf_sym size = given.sizes[axis], stride = given.strides[axis];
    if (sf_sym_is(env, size, 1)) continue;
    if (!sf_sym_equal(env, stride, plain) && !sf_sym_equal(env, stride, never_empty)) return false;
    if (axis == 0) break;
    plain = sf_sym_mul(env, plain, size);
    never_empty = sf_sym_mul(env, never_empty, sf_sym_max(env, size, one));
  }
  return true;
}

static bool may_pad(layout given, const sf_padding *padding) {
  for (int axis = 0; axis < given.rank; axis++) {
    bool is_fixed = sf_sym_is_int(given.env, given.sizes[axis], NULL) &&
                    sf_sym_is_int(given.env, given.strides[axis], NULL);
    if (!is_fixed && padding->pad_dynamic_shapes == SF_PAD_DYNAMIC_NEVER) return false;
    if (sf_sym_is(given.env, given.sizes[axis], 0)) return false;
  }
  return padding->pad_channels_last || !is_channels_last(given);
}

/* Divisibility comes first, since a hint of 0 or 1 would tie or reverse the estimates. */
static bool lies_outside(sf_env *env, sf_sym stride, sf_sym other) {
  if (sf_sym_same(stride, other)) return false;
  if (sf_sym_quotient(env, stride, other, NULL)) return true;
  if (sf_sym_quotient(env, other, stride, NULL)) return false;
  return sf_sym_estimate(env, stride) > sf_sym_estimate(env, other);
}

/* Innermost first; of equal strides, the later axis. Leaves out broadcast axes. */
static int order_axes(layout given, int *out_order) {
  int count = 0;
  for (int axis = given.rank - 1; axis >= 0; axis--) {
    if (sf_sym_is(given.env, given.strides[axis], 0)) continue;
    int at = count++;
    for (; at > 0 && lies_outside(given.env, given.strides[out_order[at - 1]], given.strides[axis]);
         at--)
      out_order[at] = out_order[at - 1];
    out_order[at] = axis;
  }
  return count;
}

/* The null handle if the stride stays as it is. */
static sf_sym round_up(sf_env *env, const sf_padding *padding, sf_sym stride, int64_t multiple) {
  int64_t fixed;
  bool is_fixed = sf_sym_is_int(env, stride, &fixed);
  if (is_fixed && (fixed <= padding->padding_stride_threshold || fixed % multiple == 0))
    return (sf_sym){0};
  sf_sym unit = sf_sym_int(env, multiple);
  sf_sym rounded = sf_sym_mul(env, unit, sf_sym_ceildiv(env, stride, unit));
  if (padding->pad_dynamic_shapes != SF_PAD_DYNAMIC_AUTO) return rounded;
  sf_sym is_wide = sf_sym_lt(env, sf_sym_int(env, padding->padding_stride_threshold), stride);
  rounded = sf_sym_select(env, is_wide, rounded, stride);
  return sf_sym_same(rounded, stride) ? (sf_sym){0} : rounded;
}

static sf_status pad(layout given, const sf_padding *padding, int64_t multiple, sf_sym *out_strides,
                     sf_error *err) {
  sf_env *env = given.env;
  if (!may_pad(given, padding)) return sf_env_status(env, err);
  int order[SF_MAX_RANK], count = order_axes(given, order);
  sf_sym padded[SF_MAX_RANK] = {sf_sym_int(env, 1)};
  bool any_rounded = false;
  for (int i = 1; i < count; i++) {
    padded[i] = sf_sym_mul(env, padded[i - 1], given.sizes[order[i - 1]]);
    sf_sym rounded = round_up(env, padding, padded[i], multiple);
    if (rounded.id) padded[i] = rounded;
    any_rounded = any_rounded || rounded.id;
  }
  SF_TRY(sf_env_status(env, err));
  for (int i = 0; any_rounded && i < count; i++) out_strides[order[i]] = padded[i];
  return SF_OK;
}

static sf_status check_layout(layout given, sf_error *err) {
  if (given.rank < 0 || given.rank > SF_MAX_RANK)
    return sf_fail(err, SF_ERR_LIMIT, "cannot pad a tensor of rank %d: the limit is %d", given.rank,
                   SF_MAX_RANK);
  for (int axis = 0; axis < given.rank; axis++) {
    sf_sym size = given.sizes[axis], stride = given.strides[axis];
    SF_TRY(sf_env_require(given.env, size, err));
    SF_TRY(sf_env_require(given.env, stride, err));
    if (sf_sym_range(given.env, size).max < 0 || sf_sym_range(given.env, stride).max < 0)
      return sf_fail(err, SF_ERR_SHAPE,
                     "axis %d has size %s and stride %s: padding needs both to be at least 0", axis,
                     sf_sym_text(given.env, size), sf_sym_text(given.env, stride));
  }
  return SF_OK;
}

sf_status sf_padded_strides(sf_env *env, const sf_padding *padding, int rank, const sf_sym *sizes,
                            const sf_sym *strides, int itemsize, sf_sym *out_strides,
                            sf_error *err) {
  layout given = {env, rank, sizes, strides};
  SF_TRY(check_layout(given, err));
  if (itemsize < 1) return sf_fail(err, SF_ERR_INVALID, "itemsize is %d: pass 1 or more", itemsize);
  for (int axis = 0; axis < rank; axis++) out_strides[axis] = strides[axis];
  if (!padding->comprehensive_padding) return SF_OK;
  if (padding->padding_alignment_bytes < 1)
    return sf_fail(err, SF_ERR_INVALID, "padding_alignment_bytes is %" PRId64 ": pass 1 or more",
                   padding->padding_alignment_bytes);
  if (rank < 2 || padding->padding_alignment_bytes / itemsize < 2) return SF_OK;
  sf_status status;
  SF_RESCUED(status,
             pad(given, padding, padding->padding_alignment_bytes / itemsize, out_strides, err),
             sf_out_of_memory(err));
  return status;
}

sf_padding sf_default_padding(void) {
  return (sf_padding){.comprehensive_padding = true,
                      .padding_alignment_bytes = 128,
                      .padding_stride_threshold = 1024};
}
