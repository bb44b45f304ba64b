/* bind.c: running a stage. Everything that makes a message is out of the way of a good call. */
#include "runtime/bind.h"

#include "base/scalar.h"

#include <stdio.h>

#define COLD __attribute__((cold, noinline))

typedef struct {
  char text[256];
} phrase;

static int64_t read_field(const void *data, const sf_field *field) {
  return *(const int64_t *)((const char *)data + field->offset);
}

static bool is_empty(const sf_tensor *tensor) {
  for (int axis = 0; axis < tensor->rank; axis++)
    if (tensor->sizes[axis] == 0) return true;
  return false;
}

static bool stride_matters(const void *data, const sf_field *field) {
  const char *first_stride = (const char *)data + field->offset - sizeof(int64_t) * field->axis;
  const sf_tensor *tensor = (const sf_tensor *)(first_stride - offsetof(sf_tensor, strides));
  return tensor->sizes[field->axis] != 1 && !is_empty(tensor);
}

static const char *input_name(const sf_binder *binder, int position) {
  return binder->arguments.items[position].name;
}

/* Such as "input 'x' has size 65 on axis 0". */
static phrase describe(const sf_binder *binder, const sf_binding_stage *stage,
                       const sf_field *field, int64_t value) {
  char owner[128];
  if (stage == binder->stages.items)
    snprintf(owner, sizeof owner, "input '%.100s'", input_name(binder, field->position));
  else if (!stage->call)
    snprintf(owner, sizeof owner, "a size read from a tensor");
  else
    snprintf(owner, sizeof owner, "result %d of %.100s", field->position, stage->call);
  phrase said;
  if (field->kind == SF_FIELD_VALUE)
    snprintf(said.text, sizeof said.text, "%s is %" PRId64, owner, value);
  else
    snprintf(said.text, sizeof said.text, "%s has %s %" PRId64 " on axis %d", owner,
             field->kind == SF_FIELD_SIZE ? "size" : "stride", value, field->axis);
  return said;
}

/* What set a slot, or nothing if it is not a symbol that a size or a value set. */
static phrase describe_source(const sf_binder *binder, int slot, const int64_t *slots) {
  for (int i = 0; i < binder->stages.count; i++) {
    const sf_binding_stage *stage = &binder->stages.items[i];
    for (int k = 0; k < stage->sets.count; k++)
      if (stage->sets.items[k].slot == slot)
        return describe(binder, stage, &stage->sets.items[k], slots[slot]);
  }
  return (phrase){""};
}

COLD static sf_status out_of_bounds(const sf_binder *binder, const sf_binding_stage *stage,
                                    const sf_field *field, int64_t value, sf_error *err) {
  bool is_low = value < field->bounds.min;
  return sf_fail(err, SF_ERR_SHAPE,
                 "%s, but that is '%s', whose %s is %" PRId64 ". Stay within the bound, or declare "
                 "a wider one.",
                 describe(binder, stage, field, value).text, field->text,
                 is_low ? "minimum" : "maximum", is_low ? field->bounds.min : field->bounds.max);
}

COLD static sf_status mismatch(const sf_binder *binder, const sf_binding_stage *stage,
                               const sf_field *field, int64_t value, const int64_t *slots,
                               sf_error *err) {
  phrase found = describe(binder, stage, field, value);
  phrase source = describe_source(binder, field->slot, slots);
  if (*source.text && field->kind != SF_FIELD_STRIDE)
    return sf_fail(err, SF_ERR_SHAPE,
                   "%s, but that is '%s', and %s. Pass equal sizes, or give the two different "
                   "symbols.",
                   found.text, field->text, source.text);
  char number[24];
  snprintf(number, sizeof number, "%" PRId64, slots[field->slot]);
  bool is_literal = !strcmp(number, field->text);
  return sf_fail(err, SF_ERR_SHAPE, "%s, but the program needs %s%s%s. %s", found.text,
                 is_literal ? "" : field->text, is_literal ? "" : " = ", number,
                 field->kind == SF_FIELD_STRIDE
                     ? "Copy it into that layout, or declare it without strides."
                     : "Pass that size, or declare it as a symbol of its own.");
}

COLD static sf_status failed_test(const sf_binder *binder, const sf_test *test,
                                  const int64_t *slots, sf_error *err) {
  char values[768] = "";
  size_t used = 0;
  for (int i = 0; i < test->symbols.count && used < sizeof values; i++) {
    int slot = test->symbols.items[i];
    phrase source = describe_source(binder, slot, slots);
    used += (size_t)snprintf(values + used, sizeof values - used, "%s%s = %" PRId64 "%s%s%s",
                             i ? ", " : " for ", binder->symbols.items[slot], slots[slot],
                             *source.text ? " (" : "", source.text, *source.text ? ")" : "");
  }
  if (test->is_guard)
    return sf_fail(err, SF_ERR_GUARD,
                   "the program assumed %.500s, which is false%s. Build it again for these sizes.",
                   test->text, values);
  return sf_fail(err, SF_ERR_SHAPE, "%.500s%s%.500s is false%s. Pass sizes that satisfy it.",
                 test->reason ? test->reason : "the check ", test->reason ? ", but " : "",
                 test->text, values);
}

static sf_status set_symbols(const sf_binder *binder, const sf_binding_stage *stage,
                             const void *data, int64_t *slots, sf_error *err) {
  for (int i = 0; i < stage->sets.count; i++) {
    const sf_field *field = &stage->sets.items[i];
    int64_t value = slots[field->slot] = read_field(data, field);
    if (value < field->bounds.min || value > field->bounds.max)
      return out_of_bounds(binder, stage, field, value, err);
  }
  for (int i = 0; i < stage->stride_sets.count; i++) {
    const sf_field *field = &stage->stride_sets.items[i];
    int64_t value = read_field(data, field);
    int64_t allowed = sf_min(sf_max(value, field->bounds.min), field->bounds.max);
    if (allowed != value && stride_matters(data, field))
      return out_of_bounds(binder, stage, field, value, err);
    if (field->is_first || stride_matters(data, field)) slots[field->slot] = allowed;
  }
  return SF_OK;
}

static sf_status run_stage(const sf_binder *binder, int number, const void *data, int64_t *slots,
                           sf_error *err) {
  const sf_binding_stage *stage = &binder->stages.items[number];
  SF_TRY(set_symbols(binder, stage, data, slots, err));
  int end = number + 1 < binder->stages.count ? stage[1].begin : sf_sym_code_size(binder->code);
  if (!sf_sym_code_run(binder->code, slots, stage->begin, end))
    return sf_fail(err, SF_ERR_LIMIT,
                   "a size, stride or offset overflows 64 bits at these sizes. Pass smaller ones.");
  for (int i = 0; i < stage->matches.count; i++) {
    const sf_field *field = &stage->matches.items[i];
    int64_t value = read_field(data, field);
    if (value != slots[field->slot] &&
        (field->kind != SF_FIELD_STRIDE || stride_matters(data, field)))
      return mismatch(binder, stage, field, value, slots, err);
  }
  for (int i = 0; i < stage->tests.count; i++) {
    const sf_test *test = &binder->tests.items[stage->tests.items[i]];
    if (!slots[test->slot]) return failed_test(binder, test, slots, err);
  }
  return SF_OK;
}

static bool same_device(sf_device a, sf_device b) {
  return a.kind == b.kind && (a.kind == SF_DEVICE_CPU || a.index == b.index);
}

static phrase device_name(sf_device device) {
  phrase said = {"cpu"};
  if (device.kind != SF_DEVICE_CPU) snprintf(said.text, sizeof said.text, "cuda:%d", device.index);
  return said;
}

static bool fits(const sf_expected *expected, sf_device device, const sf_datum *argument) {
  if (!expected->is_tensor)
    return argument->kind == SF_DATUM_INTEGER ||
           (argument->kind == SF_DATUM_REAL && sf_is_float(expected->dtype));
  const sf_tensor *tensor = &argument->tensor;
  return argument->kind == SF_DATUM_TENSOR && tensor->dtype == expected->dtype &&
         tensor->rank == expected->rank && same_device(tensor->device, device);
}

COLD static sf_status misfit(const char *name, const sf_expected *expected, sf_device device,
                             const sf_datum *argument, sf_error *err) {
  const sf_tensor *tensor = &argument->tensor;
  const char *dtype = sf_dtype_name(expected->dtype);
  if (!expected->is_tensor)
    return sf_fail(err, SF_ERR_DTYPE, "input '%s' is a %s, but the program takes %s. Pass one.",
                   name, argument->kind == SF_DATUM_REAL ? "float" : "tensor",
                   sf_is_float(expected->dtype) ? "a number" : "an integer");
  if (argument->kind != SF_DATUM_TENSOR)
    return sf_fail(err, SF_ERR_DTYPE,
                   "input '%s' is a number, but the program takes a %s tensor. Pass one.", name,
                   dtype);
  if (tensor->dtype != expected->dtype)
    return sf_fail(err, SF_ERR_DTYPE,
                   "input '%s' has dtype %s, but the program takes %s. Cast it, or build a program "
                   "for that dtype.",
                   name, sf_dtype_name(tensor->dtype), dtype);
  if (tensor->rank != expected->rank)
    return sf_fail(err, SF_ERR_SHAPE,
                   "input '%s' has rank %d, but the program takes rank %d. Reshape it, or build a "
                   "program for that rank.",
                   name, tensor->rank, expected->rank);
  return sf_fail(err, SF_ERR_DEVICE,
                 "input '%s' is on device %s, but the program runs on %s. Move it there.", name,
                 device_name(tensor->device).text, device_name(device).text);
}

static sf_status check_writable(const char *name, const sf_tensor *tensor, sf_error *err) {
  for (int axis = 0; axis < tensor->rank; axis++)
    if (tensor->strides[axis] == 0 && tensor->sizes[axis] > 1 && !is_empty(tensor))
      return sf_fail(err, SF_ERR_SHAPE,
                     "input '%s' is written in place, but its %" PRId64 " elements on axis %d "
                     "share one address. Pass a copy.",
                     name, tensor->sizes[axis], axis);
  return SF_OK;
}

static bool holds(const sf_number_test *test, const sf_datum *arguments, const int64_t *slots) {
  sf_scalar values[SF_MAX_NUMBER_STEPS], last = {0};
  for (int i = 0; i < test->steps.count; values[i++] = last) {
    const sf_number_step *step = &test->steps.items[i];
    sf_scalar operands[3] = {{0}};
    for (int k = 0; k < sf_op_describe(step->op)->operands; k++)
      operands[k] = values[step->operands[k]];
    switch (step->op) {
    case SF_OP_CONSTANT: last = step->source; break;
    case SF_OP_SIZE: last.integer = slots[step->source.integer]; break;
    case SF_OP_SCALAR: last = sf_scalar_argument(&arguments[step->source.integer], step->to); break;
    default: last = sf_scalar_apply(step->op, step->from, step->to, operands);
    }
  }
  return last.integer;
}

sf_status sf_bind_arguments(const sf_binder *binder, sf_device device, int count,
                            const sf_datum *arguments, int64_t *slots, sf_error *err) {
  int wanted = binder->arguments.count;
  if (count != wanted)
    return sf_fail(err, SF_ERR_INVALID, "the program takes %d argument%s, but was given %d", wanted,
                   wanted == 1 ? "" : "s", count);
  for (int i = 0; i < count; i++) {
    const sf_expected *expected = &binder->arguments.items[i];
    if (!fits(expected, device, &arguments[i]))
      return misfit(input_name(binder, i), expected, device, &arguments[i], err);
    if (expected->is_updated)
      SF_TRY(check_writable(input_name(binder, i), &arguments[i].tensor, err));
  }
  SF_TRY(run_stage(binder, 0, arguments, slots, err));
  for (int i = 0; i < binder->number_tests.count; i++)
    if (!holds(&binder->number_tests.items[i], arguments, slots))
      return sf_fail(err, SF_ERR_DOMAIN, "%s", binder->number_tests.items[i].reason);
  return SF_OK;
}

sf_status sf_bind_item(const sf_binder *binder, int stage, int64_t value, int64_t *slots,
                       sf_error *err) {
  return run_stage(binder, stage, &value, slots, err);
}

sf_status sf_bind_results(const sf_binder *binder, int stage, const sf_tensor *results,
                          int64_t *slots, sf_error *err) {
  return run_stage(binder, stage, results, slots, err);
}

sf_status sf_check_result(const char *call, int position, const sf_tensor *declared,
                          const sf_tensor *result, sf_error *err) {
  bool matches = result->dtype == declared->dtype && result->rank == declared->rank;
  for (int axis = 0; matches && axis < declared->rank; axis++)
    matches = result->sizes[axis] == declared->sizes[axis] &&
              (result->strides[axis] == declared->strides[axis] || declared->sizes[axis] == 1 ||
               is_empty(declared));
  if (matches) return SF_OK;
  return sf_fail(
      err, SF_ERR_HOST,
      "result %d of %s does not have the dtype, sizes and strides that its call declares", position,
      call);
}

sf_scalar sf_scalar_argument(const sf_datum *argument, sf_dtype dtype) {
  return sf_scalar_cast(argument->scalar, argument->kind == SF_DATUM_REAL ? SF_FLOAT64 : SF_INT64,
                        dtype);
}
