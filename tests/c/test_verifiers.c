/* Each verifier accepts what its pass made, and rejects that with one thing broken. */
#include "compile/inspect.h"
#include "schedule/auto/auto.h"
#include "support/programs.h"

#include <stdlib.h>

static const char program[] = "input x: f32[m, n];"
                              "shifted = x - max(x, axes=1, keep=true);"
                              "total = sum(exp(shifted), [1]);"
                              "output total - sum(total, [0])";

static sf_error err;

/* Sets a field, expects the verifier to name the fault, and restores the field. */
#define REJECTS(verification, field, value, words)                                                 \
  do {                                                                                             \
    __typeof__(field) *broken = &(field), saved = *broken;                                         \
    *broken = (value);                                                                             \
    CHECK_FAILS(verification, err, SF_ERR_INTERNAL, words);                                        \
    *broken = saved;                                                                               \
  } while (0)

/* The first item of a list for which a condition on `it` holds. */
#define FIRST(list, condition)                                                                     \
  __extension__({                                                                                  \
    __typeof__((list).items) it = (list).items;                                                    \
    while (it < (list).items + (list).count && !(condition)) it++;                                 \
    if (!CHECK_THAT(it < (list).items + (list).count, "nothing has " #condition)) exit(1);         \
    it;                                                                                            \
  })

static void test_graph(sf_graph *graph) {
  CHECK_OK(sf_inspect_graph(graph, &err), err);
  sf_node *power = FIRST(graph->nodes, it->op == SF_OP_EXP);
  sf_node *reduction = FIRST(graph->nodes, it->op == SF_OP_REDUCE);
  sf_value last = {(uint32_t)graph->nodes.count - 1};
  const sf_sym swapped[] = {power->sizes[1], power->sizes[0]};
  REJECTS(sf_inspect_graph(graph, &err), power->dtype, SF_FLOAT64, "exp of float32 gives float64");
  REJECTS(sf_inspect_graph(graph, &err), power->operands, &last, "does not come before it");
  REJECTS(sf_inspect_graph(graph, &err), power->sizes, swapped, "has size n, and should have m");
  REJECTS(sf_inspect_graph(graph, &err), reduction->reduce.axes, 3U, "rank 1 does not follow");
  REJECTS(sf_inspect_graph(graph, &err), graph->outcomes.items->value.id, 0U, "output 0");
}

static void test_kernel(sf_kernel *kernel) {
  CHECK_OK(sf_verify_kernel(kernel, &err), err);
  sf_term *power = FIRST(kernel->terms, it->op == SF_OP_EXP);
  sf_term *load = FIRST(kernel->terms, it->kind == SF_TERM_LOAD);
  sf_term *maximum = FIRST(kernel->terms, it->kind == SF_TERM_REDUCE);
  sf_store *store = kernel->stores.items;
  int power_id = (int)(power - kernel->terms.items);
  REJECTS(sf_verify_kernel(kernel, &err), power->operands[0], power_id, "does not come before it");
  REJECTS(sf_verify_kernel(kernel, &err), power->pass, 0, "axes or pass");
  REJECTS(sf_verify_kernel(kernel, &err), load->ref, store->form, "another use");
  REJECTS(sf_verify_kernel(kernel, &err), maximum->ref, SF_KEPT, "does not reduce");
  REJECTS(sf_verify_kernel(kernel, &err), store->value, power_id, "does not span");

  sf_reducer *softmax = FIRST(kernel->reducers, it->kind == SF_REDUCER_SOFTMAX);
  sf_formula *merged = &kernel->formulas.items[softmax->merge.outputs[0]];
  REJECTS(sf_verify_kernel(kernel, &err), softmax->inputs[0], power_id, "may wait for result");
  REJECTS(sf_verify_kernel(kernel, &err), softmax->merge.outputs[1], 0, "output 1 is missing");
  REJECTS(sf_verify_kernel(kernel, &err), merged->operands[0], 1, "in its combiner");
  REJECTS(sf_verify_kernel(kernel, &err), softmax->add_block, softmax->merge, "no such part");
}

static void test_nested_kernel(sf_arena *arena) {
  sf_graph *graph = graph_of("input a: f32[m, 1, k]; input b: f32[1, n, k];"
                             "output max(sum(a * b, [2]), [1])");
  sf_padding padding = sf_default_padding();
  sf_plan plan;
  if (!CHECK_OK(sf_plan_graph(arena, graph, (sf_plan_options){&padding, .may_update_early = true},
                              &plan, &err),
                err))
    return;
  sf_kernel *kernel = &plan.steps.items[0].group->kernel;
  CHECK(plan.steps.count == 1 && kernel->reduced == 2 && kernel->nested == 4);
  CHECK_OK(sf_verify_kernel(kernel, &err), err);
  sf_term *sum = FIRST(kernel->terms, sf_is_reduction(it) && it->ref == SF_NESTED);
  sf_term *maximum = FIRST(kernel->terms, it->op == SF_OP_MAXIMUM);
  REJECTS(sf_verify_kernel(kernel, &err), kernel->nested, 6U, "do not divide");
  REJECTS(sf_verify_kernel(kernel, &err), kernel->reduces, SF_NESTED, "inside a reduced one");
  REJECTS(sf_verify_kernel(kernel, &err), maximum->operands[0], sum->operands[0],
          "a level inside its own");
  sf_graph_destroy(graph);
}

static void test_plan(sf_arena *arena, const sf_graph *graph, sf_plan *plan) {
  CHECK_OK(sf_inspect_plan(arena, graph, plan, &err), err);
  sf_plan_step *steps = plan->steps.items;
  const sf_group *group = steps[0].group;
  int *stored = &group->forms.items[group->kernel.stores.items->form].buffer;
  int input = (int)(FIRST(plan->buffers, it->kind == SF_BUFFER_ARGUMENT) - plan->buffers.items);
  REJECTS(sf_inspect_plan(arena, graph, plan, &err), steps[0], steps[1],
          "read before it is written");
  REJECTS(sf_inspect_plan(arena, graph, plan, &err), plan->steps.count, 1, "output 0");
  REJECTS(sf_inspect_plan(arena, graph, plan, &err), *stored, input, "does not update");
  REJECTS(sf_inspect_plan(arena, graph, plan, &err), group->kernel.terms.items[1].axes, 0U,
          "step 0: term t1");
}

static void test_schedule(sf_schedule *s, sf_order *order) {
  CHECK_OK(sf_inspect_schedule(s, order, &err), err);
  sf_stage *finish = FIRST(s->stages, it->partial >= 0);
  sf_step *steps = order->steps, finishing = {(int)(finish - s->stages.items), -1, true};
  REJECTS(sf_inspect_schedule(s, order, &err), steps[0], finishing, "which it reads");
  REJECTS(sf_inspect_schedule(s, order, &err), order->count, order->count - 1, "runs 0 times");
  REJECTS(sf_inspect_schedule(s, order, &err), steps[1].starts_launch, false, "shares loops");
  REJECTS(sf_inspect_schedule(s, order, &err), finish->nest.axes[1], finish->nest.axes[0],
          "repeats");
  REJECTS(sf_inspect_schedule(s, order, &err), s->providers[finish->term], -1, "no stage provides");
}

static void test_loops(const sf_schedule *s, const sf_lowered *lowered) {
  CHECK_OK(sf_inspect_loops(s, lowered, &err), err);
  sf_ir *ir = lowered->launches.items[0];
  sf_instruction *all = ir->instructions.items;
  sf_instruction *load = FIRST(ir->instructions, it->is_used && it->code == SF_IR_LOAD);
  sf_instruction *store = FIRST(ir->instructions, it->code == SF_IR_STORE);
  sf_instruction *write = FIRST(ir->instructions, it->code == SF_IR_WRITE);
  sf_instruction *maximum = FIRST(ir->instructions, it->is_used && it->op == SF_OP_MAXIMUM);
  REJECTS(sf_inspect_loops(s, lowered, &err), store->operands[3], (int)(load - all),
          "not defined here");
  REJECTS(sf_inspect_loops(s, lowered, &err), maximum->dtype, SF_BOOL, "gives bool");
  REJECTS(sf_inspect_loops(s, lowered, &err), load->ref, SF_IN_SHARED, "the other memory");
  REJECTS(sf_inspect_loops(s, lowered, &err), all[write->operands[0]].ref, 0,
          "outside the variable");
  REJECTS(sf_inspect_loops(s, lowered, &err), ir->is_cuda, false, "the target lacks it");
}

static void test_variant(sf_arena *arena, const sf_kernel *kernel) {
  const sf_machine gpu = {.is_cuda = true, .processors = 4, .vector_bytes = 16, .max_cluster = 1};
  sf_env *env = sf_env_create();
  sf_class class;
  sf_schedule s;
  sf_order order;
  sf_lowered lowered;
  sf_general_class(kernel, &gpu, &class);
  sf_schedule_start(&s, arena, env, kernel, &gpu, &class);
  sf_run_scheduler(&s);
  if (CHECK_OK(sf_order_stages(&s, &order, &err), err)) {
    test_schedule(&s, &order);
    if (CHECK_OK(sf_lower(&s, &order, &lowered, &err), err)) test_loops(&s, &lowered);
  }
  sf_env_release(env);
}

int main(void) {
  sf_arena arena = {0};
  sf_graph *graph = graph_of(program);
  sf_padding padding = sf_default_padding();
  sf_plan plan;
  test_graph(graph);
  if (CHECK_OK(sf_plan_graph(&arena, graph, (sf_plan_options){&padding, .may_update_early = true},
                             &plan, &err),
               err)) {
    sf_kernel kernel = plan.steps.items[0].group->kernel;
    test_plan(&arena, graph, &plan);
    test_kernel(&kernel);
    test_variant(&arena, &kernel);
  }
  test_nested_kernel(&arena);
  sf_arena_free(&arena);
  sf_graph_destroy(graph);
  return check_status();
}
