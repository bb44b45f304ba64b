/* A plan as text: its buffers, and each step's kernel with the sizes that the step gives it. */
#include "fuse/plan.h"

static void print_sizes(sf_text *text, sf_env *env, int count, const sf_sym *sizes) {
  sf_text_add(text, "[");
  for (int i = 0; i < count; i++)
    sf_text_add(text, "%s%s", i ? ", " : "", sf_sym_text(env, sizes[i]));
  sf_text_add(text, "]");
}

static const char *parameter_name(const sf_graph *graph, sf_value input) {
  int position = sf_node_of(graph, input)->memory.position;
  const char *name = graph->parameters.items[position].name;
  return name ? name : "an argument";
}

static bool is_used(const sf_buffer *buffer) {
  return buffer->kind != SF_BUFFER_OWN || buffer->last_read >= 0 || buffer->is_returned;
}

static void print_buffer(sf_text *text, const sf_graph *graph, const sf_buffer *buffer, int id) {
  const sf_node *node = sf_node_of(graph, buffer->node);
  sf_text_add(text, "b%d: %s", id, sf_dtype_short_name(node->dtype));
  print_sizes(text, graph->env, node->rank, node->sizes);
  sf_text_add(text, " strides ");
  print_sizes(text, graph->env, node->rank, buffer->strides);
  if (buffer->kind == SF_BUFFER_ARGUMENT)
    sf_text_add(text, " = %s", parameter_name(graph, buffer->node));
  sf_text_add(text, buffer->is_returned ? ", returned\n" : "\n");
}

static void print_group(sf_text *text, const sf_graph *graph, const sf_group *group) {
  sf_env *env = graph->env;
  sf_text_add(text, "extents ");
  print_sizes(text, env, group->kernel.axis_count, group->extents);
  sf_text_add(text, "\n");
  for (int id = 0; id < group->forms.count; id++) {
    const sf_form_sizes *form = &group->forms.items[id];
    sf_text_add(text, "  f%d = ", id);
    if (form->buffer) sf_text_add(text, "b%d + ", form->buffer);
    sf_text_add(text, "%s, strides ", sf_sym_text(env, form->origin));
    print_sizes(text, env, group->kernel.axis_count, form->strides);
    sf_text_add(text, "\n");
  }
  for (int id = 0; id < group->scalars.count; id++) {
    sf_scalar_source source = group->scalars.items[id];
    sf_text_add(text, "  s%d = %s\n", id,
                source.size.id ? sf_sym_text(env, source.size)
                               : parameter_name(graph, source.input));
  }
  sf_print_kernel(text, &group->kernel);
}

void sf_print_plan(sf_text *text, const sf_graph *graph, const sf_plan *plan) {
  for (int id = 1; id < plan->buffers.count; id++)
    if (is_used(&plan->buffers.items[id])) print_buffer(text, graph, &plan->buffers.items[id], id);
  for (int i = 0; i < plan->steps.count; i++) {
    const sf_plan_step *step = &plan->steps.items[i];
    if (step->group) {
      sf_text_add(text, "step %d: ", i);
      print_group(text, graph, step->group);
    } else if (step->node.id) {
      const sf_node *node = sf_node_of(graph, step->node);
      sf_text_add(text, "step %d: %s", i, sf_op_describe(node->op)->name);
      for (int k = 0; k < node->operand_count; k++)
        sf_text_add(text, " b%d", step->operands[k].buffer);
      sf_text_add(text, "\n");
    }
  }
}
