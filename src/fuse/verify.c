/* What the runtime may assume of a plan: chiefly, that nothing is read before it is written. */
#include "base/verify.h"
#include "fuse/plan.h"

typedef struct {
  const sf_graph *graph;
  const sf_plan *plan;
  bool *is_written; /* for each buffer, by the steps so far */
  bool *has_run;    /* for each node that is a step */
} verifier;

static bool is_buffer(const verifier *v, int id) { return id > 0 && id < v->plan->buffers.count; }

static sf_status verify_read(const verifier *v, int id, sf_error *err) {
  SF_ENSURE(err, is_buffer(v, id), "there is no buffer b%d", id);
  const sf_buffer *buffer = &v->plan->buffers.items[id];
  const sf_node *node = sf_node_of(v->graph, buffer->node);
  bool is_given = buffer->kind == SF_BUFFER_ARGUMENT ||
                  (buffer->kind == SF_BUFFER_RESULT && v->has_run[node->operands[0].id]);
  SF_ENSURE(err, is_given || v->is_written[id], "b%d is read before it is written", id);
  return SF_OK;
}

static sf_status verify_form(const verifier *v, const sf_form *form, int id, sf_error *err) {
  if (form->use == SF_FORM_INDEX) {
    SF_ENSURE(err, !id, "an index has a buffer");
    return SF_OK;
  }
  SF_ENSURE(err, is_buffer(v, id), "there is no buffer b%d", id);
  const sf_buffer *buffer = &v->plan->buffers.items[id];
  const sf_node *node = sf_node_of(v->graph, buffer->node);
  SF_ENSURE(err, node->dtype == form->dtype, "b%d holds another dtype", id);
  if (form->use == SF_FORM_LOAD) return verify_read(v, id, err);
  SF_ENSURE(err,
            buffer->kind != SF_BUFFER_ARGUMENT ||
                v->graph->parameters.items[node->memory.position].write_back,
            "it writes b%d, an input that the graph does not update", id);
  return SF_OK;
}

static sf_status verify_group(const verifier *v, const sf_group *group, sf_error *err) {
  const sf_kernel *kernel = &group->kernel;
  SF_TRY(sf_verify_kernel(kernel, err));
  SF_ENSURE(err,
            group->forms.count == kernel->forms.count &&
                group->scalars.count == kernel->scalar_count,
            "the group does not supply each of the kernel's forms and scalars");
  for (int axis = 0; axis < kernel->axis_count; axis++)
    SF_ENSURE(err, group->extents[axis].id, "axis i%d has no extent", axis);
  for (int id = 0; id < kernel->forms.count; id++) {
    const sf_form *form = &kernel->forms.items[id];
    const sf_form_sizes *sizes = &group->forms.items[id];
    SF_TRY_AT(err, verify_form(v, form, sizes->buffer, err), "form f%d", id);
    for (int axis = 0; axis < kernel->axis_count; axis++)
      SF_ENSURE(err, form->axes >> axis & 1 || sf_sym_is(v->graph->env, sizes->strides[axis], 0),
                "form f%d has a stride along i%d, which the kernel does not know of", id, axis);
  }
  for (int i = 0; i < kernel->stores.count; i++)
    v->is_written[group->forms.items[kernel->stores.items[i].form].buffer] = true;
  return SF_OK;
}

static sf_status verify_step(const verifier *v, const sf_plan_step *step, sf_error *err) {
  if (step->group) return verify_group(v, step->group, err);
  for (int i = 0; i < sf_node_of(v->graph, step->node)->operand_count; i++)
    SF_TRY(verify_read(v, step->operands[i].buffer, err));
  v->has_run[step->node.id] = true;
  return SF_OK;
}

sf_status sf_verify_plan(sf_arena *arena, const sf_graph *graph, const sf_plan *plan,
                         sf_error *err) {
  verifier v = {graph, plan, SF_NEW(arena, bool, plan->buffers.count),
                SF_NEW(arena, bool, graph->nodes.count)};
  for (int i = 0; i < plan->steps.count; i++)
    SF_TRY_AT(err, verify_step(&v, &plan->steps.items[i], err), "step %d", i);
  for (int i = 0; i < graph->outcomes.count; i++)
    if (graph->outcomes.items[i].kind == SF_OUT_TENSOR)
      SF_TRY_AT(err, verify_read(&v, plan->outputs[i].buffer, err), "output %d", i);
  return SF_OK;
}
