/* image.h: a program as closed data. Every size in it is a slot of one flat code, and nothing in it
 * points into the compiler. compile/pack.c follows each of its pointers. */
#ifndef SF_IMAGE_H
#define SF_IMAGE_H

#include "base/library_call.h"
#include "runtime/bind.h"
#include "runtime/variant.h"

/* A tensor on a buffer's memory. A slot of -1 is not known before the call that makes it. */
typedef struct {
  int buffer;
  sf_dtype dtype;
  int rank, offset;
  int *sizes, *strides;
} sf_tensor_slots;

/* A wide workspace spans products that a library may compute, and holds the narrow ones between
 * them. Only a call that keeps it small uses it. */
typedef enum { SF_NO_WORKSPACE, SF_NARROW_WORKSPACE, SF_WIDE_WORKSPACE } sf_workspace_role;

/* Memory from the host, an argument, a call's result, or a part of a workspace. A part has memory
 * of its own in a call that goes without that workspace. */
typedef struct {
  sf_tensor_slots whole;
  int argument;          /* the one that it is, or -1 */
  bool is_constant;      /* an argument whose memory no kernel writes */
  int workspace, offset; /* the buffer that holds it, or 0; and the slot of its place, in bytes */
  sf_workspace_role role;
} sf_image_buffer;

typedef struct {
  int buffer, origin;
  int bytes; /* of an element; 1 for an index */
} sf_form_slots;

/* A size's slot or, if that is -1, a scalar argument. */
typedef struct {
  int slot, argument;
  sf_dtype dtype;
} sf_scalar_slot;

typedef SF_LIST(int) sf_numbers;

typedef struct {
  enum { SF_RUN_KERNELS, SF_RUN_PRODUCT, SF_RUN_CALL, SF_RUN_ITEM } kind;
  sf_numbers allocated, released; /* buffers: before the step, and after it */
  sf_numbers used;                /* all whose addresses can reach its launches */
  int awaited;                    /* it may run beside all but so many of the first steps */
  int stage;                      /* the binder's, or 0 */

  int family;
  int *extents, *strides; /* strides[axis * forms + form] */
  sf_form_slots *forms;
  sf_scalar_slot *scalars;

  const char *name; /* of a call or a product */
  int64_t token;
  sf_library_call product;
  bool has_score; /* it is attention, and has a family */
  /* A product's epilogues, as in a plan; or -1. The first of its prologues has them too, in
   * families with that prologue. */
  int alone, fused;
  sf_fusion fusion;
  int prologue;       /* of a group that can be one: its place among the epilogues */
  int prologue_count; /* how many such start here */
  int optional;       /* a buffer that is allocated only if this step computes it, or 0 */
  int operand_count, size_count, result_count;
  sf_tensor_slots *operands; /* of a call or an item */
  int *sizes;
  sf_tensor_slots *described, *results; /* before and after; buffer 0 if nothing uses one */
} sf_image_step;

typedef struct {
  enum {
    SF_RESULT_SIZE,        /* in the slot `tensor.offset` */
    SF_RESULT_BUFFER,      /* a buffer as a whole */
    SF_RESULT_BUFFER_VIEW, /* this and the rest are views: of a buffer, */
    SF_RESULT_INPUT_VIEW,  /* of argument `base`, */
    SF_RESULT_OUTPUT_VIEW  /* or of the earlier result `base` */
  } kind;
  int base;
  sf_tensor_slots tensor;
} sf_image_output;

typedef struct sf_image {
  sf_binder *binder;
  SF_LIST(sf_image_buffer) buffers; /* 0 stands for none */
  SF_LIST(sf_image_step) steps;
  SF_LIST(sf_image_step) epilogues; /* and prologues; they allocate and release nothing */
  SF_LIST(sf_family) families;
  SF_LIST(sf_image_output) outputs;
  SF_LIST(const char *) reasons; /* of the checks in its kernels */
  int most_tensors, most_sizes;  /* of any call */
  uint32_t main_loops;           /* that may be asked */
  bool allows_tf32;
  /* The same graph, for a call in which an input that is written overlaps another. */
  struct sf_image *careful;
} sf_image;

/* For a step that launches kernels. */
static inline sf_family *sf_family_of(const sf_image *image, const sf_image_step *step) {
  return &image->families.items[step->family];
}

#endif
