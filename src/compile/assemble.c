/* From a plan's size expressions to slots, and from its buffers to their lifetimes. */
#include "runtime/program.h"

typedef struct {
  sf_program *program;
  sf_arena *arena;
  sf_map family_ids;
  int *last_uses;   /* for each buffer: one more than its last step so far */
  int **result_ids; /* for each call node: the buffers of its results */
} assembler;

static int slot_of(const assembler *a, sf_sym size) {
  return sf_sym_code_slot(a->program->code, size);
}

static int *slots_of(const assembler *a, int count, const sf_sym *sizes, bool may_be_unknown) {
  int *slots = SF_NEW(a->arena, int, count);
  for (int i = 0; i < count; i++)
    slots[i] = may_be_unknown && !sf_binder_knows(a->program->binder, sizes[i])
                   ? -1
                   : slot_of(a, sizes[i]);
  return slots;
}

static sf_window window_of(const assembler *a, sf_value value, sf_location location) {
  const sf_node *node = sf_node_of(a->program->graph, value);
  sf_window window = {
      location.buffer, node->dtype, node->rank, slot_of(a, location.offset), NULL, NULL};
  window.sizes = slots_of(a, node->rank, node->sizes, false);
  window.strides = slots_of(a, node->rank, location.strides, false);
  return window;
}

static void describe_buffer(assembler *a, int id) {
  const sf_buffer *buffer = &a->program->plan.buffers.items[id];
  sf_location whole = {id, buffer->strides, sf_sym_int(a->program->graph->env, 0)};
  a->program->buffers[id] = window_of(a, buffer->node, whole);
}

static void use_buffer(assembler *a, sf_run_step *step, int id) {
  if (!id) return;
  if (!a->last_uses[id] && a->program->plan.buffers.items[id].kind == SF_BUFFER_OWN) {
    describe_buffer(a, id);
    SF_PUSH(a->arena, step->allocated, id);
  }
  a->last_uses[id] = a->program->steps.count + 1;
}

static sf_family *family_of(assembler *a, const sf_kernel *kernel) {
  size_t bytes = 0;
  const void *key = sf_kernel_key(kernel, a->arena, &bytes);
  const int64_t *known = sf_map_get(&a->family_ids, key, bytes);
  if (known) return a->program->families.items[*known];
  sf_family *family = SF_NEW(a->arena, sf_family, 1);
  family->kernel = kernel;
  family->name = sf_kernel_name(kernel, a->arena);
  for (int id = 1; id < kernel->terms.count; id++)
    family->may_fault |= sf_may_fault(sf_term_of(kernel, id));
  sf_map_put(&a->family_ids, a->arena, key, bytes, a->program->families.count);
  SF_PUSH(a->arena, a->program->families, family);
  return family;
}

static void assemble_group(assembler *a, sf_run_step *step, const sf_group *group) {
  int forms = group->forms.count, axes = group->kernel.axis_count;
  step->family = family_of(a, &group->kernel);
  step->extents = slots_of(a, axes, group->extents, false);
  step->forms = SF_NEW(a->arena, sf_form_slots, forms);
  step->strides = SF_NEW(a->arena, int, (size_t)forms *axes);
  for (int form = 0; form < forms; form++) {
    const sf_form_sizes *sizes = &group->forms.items[form];
    int bytes = sizes->buffer ? sf_dtype_bytes(group->kernel.forms.items[form].dtype) : 1;
    step->forms[form] = (sf_form_slots){sizes->buffer, slot_of(a, sizes->origin), bytes};
    for (int axis = 0; axis < axes; axis++)
      step->strides[axis * forms + form] = slot_of(a, sizes->strides[axis]);
    use_buffer(a, step, sizes->buffer);
  }
  step->scalars = SF_NEW(a->arena, int, group->scalars.count);
  for (int i = 0; i < group->scalars.count; i++)
    step->scalars[i] =
        group->scalars.items[i].size.id ? slot_of(a, group->scalars.items[i].size) : -1;
}

static sf_window *describe_results(const assembler *a, const sf_call_spec *call,
                                   bool may_be_unknown) {
  sf_window *results = SF_NEW(a->arena, sf_window, call->result_count);
  for (int i = 0; i < call->result_count; i++) {
    const sf_result_type *type = &call->results[i];
    results[i] = (sf_window){.dtype = type->dtype, .rank = type->rank};
    results[i].sizes = slots_of(a, type->rank, type->sizes, may_be_unknown);
    results[i].strides = slots_of(a, type->rank, type->strides, may_be_unknown);
  }
  return results;
}

static void assemble_host_work(assembler *a, sf_run_step *step, sf_value value) {
  sf_program *program = a->program;
  const sf_node *node = sf_node_of(program->graph, value);
  const sf_call_spec *call = node->op == SF_OP_CALL ? node->call : &(sf_call_spec){0};
  step->operands = SF_NEW(a->arena, sf_window, node->operand_count);
  for (int i = 0; i < node->operand_count; i++) {
    step->operands[i] = window_of(a, node->operands[i], step->planned->operands[i]);
    use_buffer(a, step, step->operands[i].buffer);
  }
  step->sizes = slots_of(a, call->size_count, call->sizes, false);
  step->described = describe_results(a, call, true);
  step->stage = sf_binder_add_stage(program->binder, value);
  step->results = describe_results(a, call, false);
  for (int i = 0; i < call->result_count && a->result_ids[value.id]; i++) {
    int buffer = step->results[i].buffer = a->result_ids[value.id][i];
    if (buffer) describe_buffer(a, buffer);
    use_buffer(a, step, buffer);
  }
  program->most_tensors =
      (int)sf_max(program->most_tensors, node->operand_count + call->result_count);
  program->most_sizes = (int)sf_max(program->most_sizes, call->size_count);
}

static void find_given_buffers(assembler *a) {
  sf_program *program = a->program;
  for (int id = 0; id < program->plan.buffers.count; id++) {
    const sf_buffer *buffer = &program->plan.buffers.items[id];
    const sf_node *node = sf_node_of(program->graph, buffer->node);
    program->arguments[id] = buffer->kind == SF_BUFFER_ARGUMENT ? node->memory.position : -1;
    if (buffer->kind != SF_BUFFER_RESULT) continue;
    int **ids = &a->result_ids[node->operands[0].id];
    if (!*ids)
      *ids =
          SF_NEW(a->arena, int, sf_node_of(program->graph, node->operands[0])->call->result_count);
    (*ids)[node->memory.position] = id;
  }
}

static void assemble_outputs(assembler *a) {
  sf_program *program = a->program;
  const sf_graph *graph = program->graph;
  program->outputs = SF_NEW(a->arena, sf_window, graph->outcomes.count);
  for (int i = 0; i < graph->outcomes.count; i++) {
    const sf_outcome *outcome = &graph->outcomes.items[i];
    sf_window *output = &program->outputs[i];
    if (outcome->kind == SF_OUT_TENSOR) {
      *output = window_of(a, outcome->value, program->plan.outputs[i]);
      continue;
    }
    output->offset = slot_of(a, outcome->size);
    if (outcome->kind == SF_OUT_SIZE) continue;
    output->rank = outcome->rank;
    output->sizes = slots_of(a, outcome->rank, outcome->sizes, false);
    output->strides = slots_of(a, outcome->rank, outcome->strides, false);
  }
}

static void schedule_releases(assembler *a) {
  sf_program *program = a->program;
  bool *is_viewed = SF_NEW(a->arena, bool, program->graph->parameters.count);
  for (int i = 0; i < program->graph->outcomes.count; i++)
    if (program->graph->outcomes.items[i].kind == SF_OUT_INPUT_VIEW)
      is_viewed[program->graph->outcomes.items[i].base] = true;
  for (int id = 1; id < program->plan.buffers.count; id++) {
    int argument = program->arguments[id];
    if (a->last_uses[id] && !program->plan.buffers.items[id].is_returned &&
        (argument < 0 || !is_viewed[argument]))
      SF_PUSH(a->arena, program->steps.items[a->last_uses[id] - 1].released, id);
  }
}

sf_status sf_assemble(sf_program *program, sf_error *err) {
  sf_arena *arena = &program->arena;
  int buffers = program->plan.buffers.count;
  assembler a = {program,
                 arena,
                 {0},
                 SF_NEW(arena, int, buffers),
                 SF_NEW(arena, int *, program->graph->nodes.count)};
  program->code = sf_sym_code_create(arena, program->graph->env);
  SF_TRY(sf_binder_create(arena, program->graph, program->code, &program->binder, err));
  program->buffers = SF_NEW(arena, sf_window, buffers);
  program->arguments = SF_NEW(arena, int, buffers);
  find_given_buffers(&a);
  for (int i = 0; i < program->plan.steps.count; i++) {
    sf_run_step step = {.planned = &program->plan.steps.items[i]};
    if (step.planned->group)
      assemble_group(&a, &step, step.planned->group);
    else if (step.planned->node.id)
      assemble_host_work(&a, &step, step.planned->node);
    else
      continue;
    SF_PUSH(arena, program->steps, step);
  }
  assemble_outputs(&a);
  schedule_releases(&a);
  return sf_env_status(program->graph->env, err);
}
