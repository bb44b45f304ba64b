/* From a plan to an image: size expressions become slots, and buffers get their lifetimes. */
#include "compile/compilation.h"

#include "graph/bind_plan.h"
#include "runtime/sorting/sorting.h"

typedef struct {
  sf_compilation *compilation;
  sf_image *image;
  const sf_graph *graph;
  const sf_plan *plan;
  sf_arena *arena;
  sf_bind_plan binding;
  sf_map family_ids;
  int *last_uses;   /* for each buffer: a step */
  bool *is_placed;  /* for each buffer: some step has allocated it */
  bool *is_viewed;  /* for each argument: an output is a view of it */
  int **result_ids; /* for each call node: the buffers of its results */
} assembler;

static int slot_of(const assembler *a, sf_sym size) {
  return sf_sym_code_slot(a->image->binder->code, size);
}

static int *slots_of(const assembler *a, int count, const sf_sym *sizes, bool may_be_unknown) {
  int *slots = SF_NEW(a->arena, int, count);
  for (int i = 0; i < count; i++)
    slots[i] = may_be_unknown && !sf_is_bound(&a->binding, sizes[i]) ? -1 : slot_of(a, sizes[i]);
  return slots;
}

static sf_tensor_slots tensor_at(const assembler *a, sf_value value, sf_location location) {
  const sf_node *node = sf_node_of(a->graph, value);
  sf_tensor_slots tensor = {
      location.buffer, node->dtype, node->rank, slot_of(a, location.offset), NULL, NULL};
  tensor.sizes = slots_of(a, node->rank, node->sizes, false);
  tensor.strides = slots_of(a, node->rank, location.strides, false);
  return tensor;
}

static void describe_buffer(assembler *a, int id) {
  const sf_buffer *buffer = &a->plan->buffers.items[id];
  sf_location whole = {id, buffer->strides, sf_sym_int(a->graph->env, 0)};
  a->image->buffers.items[id].whole = tensor_at(a, buffer->node, whole);
}

static void add_once(const assembler *a, sf_numbers *list, int id) {
  for (int i = 0; i < list->count; i++)
    if (list->items[i] == id) return;
  SF_PUSH(a->arena, *list, id);
}

/* A step allocates what it is the first to use, and releases what it is the last to. */
static void use_buffer(assembler *a, sf_image_step *step, int id) {
  const sf_buffer *buffer = &a->plan->buffers.items[id];
  if (!id) return;
  add_once(a, &step->used, id);
  if (!a->is_placed[id] && buffer->kind == SF_BUFFER_OWN) {
    describe_buffer(a, id);
    SF_PUSH(a->arena, step->allocated, id);
  }
  a->is_placed[id] = true;
  int argument = a->image->buffers.items[id].argument;
  if (a->last_uses[id] != a->image->steps.count || buffer->is_returned ||
      (argument >= 0 && a->is_viewed[argument]))
    return;
  add_once(a, &step->released, id);
}

static bool may_fault(const sf_kernel *kernel) {
  bool found = false;
  for (int id = 1; kernel && id < kernel->terms.count; id++)
    found |= sf_may_fault(sf_term_of(kernel, id));
  return found;
}

static int family_of(assembler *a, const sf_kernel *kernel, const sf_kernel *prologue) {
  size_t bytes = 0;
  const void *key = sf_kernel_key(kernel, a->arena, &bytes);
  if (prologue) {
    key = SF_COPY(a->arena, ((int[]){family_of(a, kernel, NULL), family_of(a, prologue, NULL)}), 2);
    bytes = sizeof(int[2]);
  }
  const int64_t *known = sf_map_get(&a->family_ids, key, bytes);
  if (known) return (int)*known;
  sf_family family = {.kernel = kernel,
                      .prologue = prologue,
                      .name = sf_kernel_name(kernel, a->arena),
                      .may_fault = may_fault(kernel) || may_fault(prologue)};
  sf_map_put(&a->family_ids, a->arena, key, bytes, a->image->families.count);
  return SF_PUSH(a->arena, a->image->families, family);
}

static int attention_family(assembler *a, const sf_score *score) {
  const int64_t *known = sf_map_get(&a->family_ids, score, sizeof *score);
  if (known) return (int)*known;
  sf_family family = {.kernel = SF_NEW(a->arena, sf_kernel, 1),
                      .score = score,
                      .name = score->gradient_count ? "attention_backward" : "attention"};
  sf_map_put(&a->family_ids, a->arena, score, sizeof *score, a->image->families.count);
  return SF_PUSH(a->arena, a->image->families, family);
}

static int sort_family(assembler *a) {
  for (int i = 0; i < a->image->families.count; i++)
    if (a->image->families.items[i].is_sort) return i;
  sf_family family = {.kernel = SF_NEW(a->arena, sf_kernel, 1), .name = "sort", .is_sort = true};
  return SF_PUSH(a->arena, a->image->families, family);
}

static sf_scalar_slot scalar_of(const assembler *a, sf_scalar_source source) {
  if (source.size.id) return (sf_scalar_slot){.slot = slot_of(a, source.size)};
  const sf_node *input = sf_node_of(a->graph, source.input);
  return (sf_scalar_slot){-1, input->memory.position, input->dtype};
}

static void describe_group(assembler *a, sf_image_step *step, const sf_group *group) {
  int forms = group->forms.count, axes = group->kernel.axis_count;
  step->kind = SF_RUN_KERNELS;
  step->family = family_of(a, &group->kernel, NULL);
  step->extents = slots_of(a, axes, group->extents, false);
  step->forms = SF_NEW(a->arena, sf_form_slots, forms);
  step->strides = SF_NEW(a->arena, int, (size_t)forms *axes);
  for (int form = 0; form < forms; form++) {
    const sf_form_sizes *sizes = &group->forms.items[form];
    int bytes = sizes->buffer ? sf_dtype_bytes(group->kernel.forms.items[form].dtype) : 1;
    step->forms[form] = (sf_form_slots){sizes->buffer, slot_of(a, sizes->origin), bytes};
    for (int axis = 0; axis < axes; axis++)
      step->strides[axis * forms + form] = slot_of(a, sizes->strides[axis]);
  }
  step->scalars = SF_NEW(a->arena, sf_scalar_slot, group->scalars.count);
  for (int i = 0; i < group->scalars.count; i++)
    step->scalars[i] = scalar_of(a, group->scalars.items[i]);
}

static int add_epilogue(assembler *a, const sf_group *group, const sf_group *prologue) {
  if (!group) return -1;
  sf_image_step step = {0};
  describe_group(a, &step, group);
  if (prologue) step.family = family_of(a, &group->kernel, &prologue->kernel);
  return SF_PUSH(a->arena, a->image->epilogues, step);
}

/* The first of the steps that may run as one with this. */
static int first_fused(const sf_compilation *compilation, int step) {
  while (step && compilation->planned.items[step - 1]->joins_next) step--;
  return step;
}

static void describe_prologue(assembler *a, int number, sf_image_step *step) {
  const sf_plan_step *const *planned = a->compilation->planned.items + number;
  const sf_group *group = (*planned)->group, *prologue = (*planned)->prologue;
  step->prologue = add_epilogue(a, prologue, NULL);
  step->optional = group->forms.items[group->kernel.stores.items->form].buffer;
  describe_buffer(a, step->optional);
  a->is_placed[step->optional] = true;
  if (first_fused(a->compilation, number) < number) return;
  while (planned[step->prologue_count]->prologue) step->prologue_count++;
  const sf_plan_step *matmul = planned[step->prologue_count];
  step->alone = add_epilogue(a, step->prologue_count == 1 ? matmul->alone : NULL, prologue);
  step->fused = add_epilogue(a, matmul->fused, prologue);
}

/* Steps that may run as one need their operands until the last has ended. */
static void visit_buffers(assembler *a, int number, sf_image_step *step,
                          void (*visit)(assembler *a, sf_image_step *step, int buffer)) {
  for (int i = first_fused(a->compilation, number); i <= number; i++) {
    const sf_plan_step *planned = a->compilation->planned.items[i];
    for (int k = 0; k < sf_node_of(a->graph, planned->node)->operand_count; k++)
      visit(a, step, planned->operands[k].buffer);
    for (int form = 0; planned->group && form < planned->group->forms.count; form++)
      visit(a, step, planned->group->forms.items[form].buffer);
  }
}

static sf_tensor_slots *describe_results(const assembler *a, const sf_call_spec *call,
                                         bool may_be_unknown) {
  sf_tensor_slots *results = SF_NEW(a->arena, sf_tensor_slots, call->result_count);
  for (int i = 0; i < call->result_count; i++) {
    const sf_result_type *type = &call->results[i];
    results[i] = (sf_tensor_slots){.dtype = type->dtype, .rank = type->rank};
    results[i].sizes = slots_of(a, type->rank, type->sizes, may_be_unknown);
    results[i].strides = slots_of(a, type->rank, type->strides, may_be_unknown);
  }
  return results;
}

static void assemble_host_work(assembler *a, sf_image_step *step, const sf_plan_step *planned) {
  sf_image *image = a->image;
  sf_value value = planned->node;
  const sf_node *node = sf_node_of(a->graph, value);
  const sf_call_spec *call = node->op == SF_OP_CALL ? node->call : &(sf_call_spec){0};
  *step = (sf_image_step){.kind = node->op == SF_OP_CALL ? SF_RUN_CALL : SF_RUN_ITEM,
                          .name = call->name,
                          .token = call->token,
                          .operand_count = node->operand_count,
                          .size_count = call->size_count,
                          .result_count = call->result_count,
                          .operands = SF_NEW(a->arena, sf_tensor_slots, node->operand_count)};
  if (node->op == SF_OP_CALL && node->library_call) {
    step->kind = SF_RUN_PRODUCT;
    step->product = *node->library_call;
    step->alone = add_epilogue(a, planned->alone, NULL);
    step->fused = add_epilogue(a, planned->fused, NULL);
    step->fusion = planned->fusion;
    step->has_score = step->product.score != NULL;
    if (step->has_score) step->family = attention_family(a, step->product.score);
    if (sf_is_sort(step)) step->family = sort_family(a);
    step->product.score = NULL;
  }
  for (int i = 0; i < node->operand_count; i++)
    step->operands[i] = tensor_at(a, node->operands[i], planned->operands[i]);
  visit_buffers(a, image->steps.count, step, use_buffer);
  step->sizes = slots_of(a, call->size_count, call->sizes, false);
  step->described = describe_results(a, call, true);
  step->stage = sf_plan_stage(&a->binding, value);
  step->results = describe_results(a, call, false);
  bool has_family = step->has_score || sf_is_sort(step);
  for (int i = 0; i < call->result_count && a->result_ids[value.id]; i++) {
    int buffer = step->results[i].buffer = a->result_ids[value.id][i];
    if (i && buffer && has_family)
      SF_PUSH(a->arena, step->allocated, buffer);
    else if (!i && (planned->alone || has_family))
      step->optional = buffer;
    if (buffer) describe_buffer(a, buffer);
    use_buffer(a, step, buffer);
  }
  image->most_tensors = (int)sf_max(image->most_tensors, node->operand_count + call->result_count);
  image->most_sizes = (int)sf_max(image->most_sizes, call->size_count);
}

static void find_given_buffers(assembler *a) {
  for (int id = 0; id < a->plan->buffers.count; id++) {
    const sf_buffer *buffer = &a->plan->buffers.items[id];
    const sf_node *node = sf_node_of(a->graph, buffer->node);
    SF_PUSH(a->arena, a->image->buffers,
            (sf_image_buffer){.argument =
                                  buffer->kind == SF_BUFFER_ARGUMENT ? node->memory.position : -1});
    if (buffer->kind != SF_BUFFER_RESULT) continue;
    int **ids = &a->result_ids[node->operands[0].id];
    if (!*ids)
      *ids = SF_NEW(a->arena, int, sf_node_of(a->graph, node->operands[0])->call->result_count);
    (*ids)[node->memory.position] = id;
  }
  for (int i = 0; i < a->graph->outcomes.count; i++)
    if (a->graph->outcomes.items[i].kind == SF_OUT_INPUT_VIEW)
      a->is_viewed[a->graph->outcomes.items[i].base] = true;
}

static void note_use(assembler *a, sf_image_step *step, int buffer) {
  (void)step;
  a->last_uses[buffer] = a->compilation->planned.count - 1;
}

/* Leaves out the steps that compute nothing. */
static void list_steps(assembler *a) {
  for (int i = 0; i < a->plan->steps.count; i++) {
    const sf_plan_step *planned = &a->plan->steps.items[i];
    if (!planned->group && !planned->node.id) continue;
    int step = SF_PUSH(a->arena, a->compilation->planned, planned);
    const sf_node *node = sf_node_of(a->graph, planned->node);
    visit_buffers(a, step, NULL, note_use);
    for (int k = 0; a->result_ids[planned->node.id] && k < node->call->result_count; k++)
      a->last_uses[a->result_ids[planned->node.id][k]] = step;
  }
}

/* For the steps so far, from the first after a library's product and after other host work. */
static void share_workspaces(const assembler *a, int first_kernels, int first_own) {
  sf_share_workspace(a->compilation, first_kernels, SF_NARROW_WORKSPACE, a->last_uses);
  if (first_own < first_kernels)
    sf_share_workspace(a->compilation, first_own, SF_WIDE_WORKSPACE, a->last_uses);
}

static bool is_always_generated(const sf_node *node, const sf_plan_step *planned) {
  const sf_library_call *call = node->op == SF_OP_CALL ? node->library_call : NULL;
  return call && call->library == SF_LIBRARY_NONE &&
         (planned->alone || call->score || call->product.op == SF_OP_SORT);
}

static void assemble_steps(assembler *a) {
  sf_compilation *compilation = a->compilation;
  int first_kernels = 0, first_own = 0;
  for (int i = 0; i < compilation->planned.count; i++) {
    const sf_plan_step *planned = compilation->planned.items[i];
    sf_image_step step = {0};
    if (planned->group) {
      describe_group(a, &step, planned->group);
      if (planned->prologue) describe_prologue(a, i, &step);
      visit_buffers(a, i, &step, use_buffer);
    } else if (is_always_generated(sf_node_of(a->graph, planned->node), planned)) {
      assemble_host_work(a, &step, planned);
      if (step.optional && sf_is_always_stored(compilation, i)) {
        SF_PUSH(a->arena, step.allocated, step.optional);
        step.optional = 0;
      }
    } else {
      const sf_node *node = sf_node_of(a->graph, planned->node);
      /* A workspace's size must be known at its start. */
      bool is_spanned = node->op == SF_OP_CALL && node->library_call &&
                        !sf_defines_symbols(&a->binding, planned->node);
      share_workspaces(a, first_kernels, is_spanned ? first_kernels : first_own);
      if (!is_spanned) first_own = i + 1;
      first_kernels = i + 1;
      assemble_host_work(a, &step, planned);
    }
    SF_PUSH(a->arena, a->image->steps, step);
  }
  share_workspaces(a, first_kernels, first_own);
}

static sf_image_output output_of(const assembler *a, int position) {
  const sf_outcome *outcome = &a->graph->outcomes.items[position];
  if (outcome->kind == SF_OUT_TENSOR) {
    sf_location location = a->plan->outputs[position];
    bool is_whole = a->plan->buffers.items[location.buffer].node.id == outcome->value.id;
    return (sf_image_output){is_whole ? SF_RESULT_BUFFER : SF_RESULT_BUFFER_VIEW, 0,
                             tensor_at(a, outcome->value, location)};
  }
  sf_image_output output = {SF_RESULT_SIZE, outcome->base, {.offset = slot_of(a, outcome->size)}};
  if (outcome->kind == SF_OUT_SIZE) return output;
  output.kind = outcome->kind == SF_OUT_INPUT_VIEW ? SF_RESULT_INPUT_VIEW : SF_RESULT_OUTPUT_VIEW;
  output.tensor.rank = outcome->rank;
  output.tensor.sizes = slots_of(a, outcome->rank, outcome->sizes, false);
  output.tensor.strides = slots_of(a, outcome->rank, outcome->strides, false);
  return output;
}

sf_status sf_assemble(sf_compilation *compilation, sf_error *err) {
  sf_arena *arena = &compilation->arena;
  const sf_graph *graph = compilation->graph;
  assembler a = {.compilation = compilation,
                 .image = &compilation->image,
                 .graph = graph,
                 .plan = &compilation->plan,
                 .arena = arena,
                 .last_uses = SF_NEW(arena, int, compilation->plan.buffers.count),
                 .is_placed = SF_NEW(arena, bool, compilation->plan.buffers.count),
                 .is_viewed = SF_NEW(arena, bool, graph->parameters.count),
                 .result_ids = SF_NEW(arena, int *, graph->nodes.count)};
  SF_TRY(sf_start_bind_plan(arena, graph, &a.binding, err));
  a.image->binder = a.binding.binder;
  find_given_buffers(&a);
  list_steps(&a);
  assemble_steps(&a);
  sf_find_hazards(compilation);
  for (int i = 0; i < graph->outcomes.count; i++)
    SF_PUSH(arena, a.image->outputs, output_of(&a, i));
  for (int i = 1; i < graph->nodes.count; i++)
    if (graph->nodes.items[i].op == SF_OP_CHECKED)
      SF_PUSH(arena, a.image->reasons, graph->nodes.items[i].check.reason);
  return sf_env_status(graph->env, err);
}
