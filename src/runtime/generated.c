#include "runtime/generated.h"

static const char no_library[] = "there is no library";

/* Whether the memory traffic and the launches that fusing saves make up for a slower main loop.
 * Times are in the bytes that the machine could move meanwhile. */
static bool gains_by_fusing(const sf_image *image, const sf_matmul_choice *choice,
                            bool has_epilogue, unsigned kept) {
  enum { TENSOR_CORE_BALANCE = 250, PLAIN_BALANCE = 12 }; /* operations for each byte */
  enum { LIBRARY_CALL = 70000000, MANY_STEPS = 16 };
  const sf_tile_problem *problem = &choice->problem;
  const sf_tile_shape *shape = &problem->shape;
  bool is_cuda = problem->machine->is_cuda;
  double launch = is_cuda ? 6e6 : 2e4;
  double width = sf_dtype_bytes(problem->operand_dtype);
  double balance = is_cuda && width <= 2 ? TENSOR_CORE_BALANCE * 2 / width : PLAIN_BALANCE;
  double rows = (double)shape->rows, columns = (double)shape->columns, batch = (double)shape->batch;
  double result = batch * rows * columns * sf_dtype_bytes(problem->result_dtype);
  double bare = 0, saved = has_epilogue && !choice->geometry.kernel->reduces ? launch : 0;
  int calls = problem->combination == SF_SINGLE ? 1 : 2;
  for (int i = 0; i < calls; i++) {
    double depth = batch * (double)shape->products[i].depth;
    double matrices = problem->grouping == SF_GROUPED_ROWS ? (double)shape->groups.count : 1;
    double bytes = result + depth * (rows + matrices * columns) * width;
    bare += launch + __builtin_fmax(bytes, 2 * rows * columns * depth / balance);
    if (has_epilogue) saved += result * (kept >> i & 1 ? 1 : 2) + i * launch;
    if (problem->prologue_parts) saved += launch + depth * columns * width;
  }
  /* Many short steps are bound by the host, which takes this long to call a library. */
  double library =
      __builtin_fmax(bare, is_cuda && image->steps.count >= MANY_STEPS ? calls * LIBRARY_CALL : 0);
  return choice->time * bare < library + saved;
}

void sf_choose_matmul(const sf_running *run, int number, sf_matmul_choice *choice) {
  const sf_image_step *first = &run->image->steps.items[number];
  const sf_image_step *matmul = first + first->prologue_count;
  bool is_forced = sf_lacks_library(first), has_library = !sf_lacks_library(matmul);
  /* A CPU's loops take a prologue at any shape, at no loss to themselves. */
  bool has_no_rival = is_forced || (!has_library && !run->program->machine->is_cuda);
  const char *why_not_fused = NULL, *why_not_alone = NULL;

  if (first->fused >= 0) {
    why_not_fused = sf_try_epilogue(run, first, true, choice);
    if (!why_not_fused &&
        (has_no_rival || gains_by_fusing(run->image, choice, true, matmul->fusion.kept))) {
      choice->reason = has_library ? "fusing saves more than it costs" : no_library;
      return;
    }
  }

  choice->epilogue = NULL;
  if (first->alone >= 0) why_not_alone = sf_try_epilogue(run, first, false, choice);
  if (choice->epilogue && why_not_alone && is_forced) {
    sf_take_general_class(run, first, choice);
    why_not_alone = NULL;
  }
  if (choice->epilogue && !why_not_alone &&
      (has_no_rival || gains_by_fusing(run->image, choice, false, 0))) {
    choice->reason = has_library ? "it is faster than the library at this shape" : no_library;
  } else {
    choice->epilogue = NULL;
    choice->steps = 1;
    choice->reason = why_not_alone ? why_not_alone : "the library is faster at this shape";
  }
  if (why_not_fused) choice->reason = why_not_fused;
}
