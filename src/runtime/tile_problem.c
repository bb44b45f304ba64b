/* Describing the steps of one call to a main loop: their operands, prologue and epilogue. */
#include "kernel/classes/tiles.h"
#include "runtime/generated.h"

/* An operand or, where this call needs it, its copy. */
static const sf_tensor_slots *operand_of(const sf_running *run, const sf_image_step *step,
                                         int slot) {
  const sf_library_call *call = &step->product;
  int position = sf_slot_position(call->copies, slot);
  if (position < 0) return &step->operands[slot];
  const sf_tensor_slots *copy =
      &step->operands[__builtin_popcount(call->product.operands) + position];
  return run->slots[copy->sizes[copy->rank - 1]] ? copy : &step->operands[slot];
}

static const char *first_element(const sf_running *run, const sf_tensor_slots *x) {
  /* NOLINTNEXTLINE(performance-no-int-to-ptr): in a dry run, there is only the offset */
  return (const char *)((uintptr_t)run->blocks[x->buffer].data +
                        (uint64_t)run->slots[x->offset] * (uint64_t)sf_dtype_bytes(x->dtype));
}

static sf_tile_operand describe_operand(const sf_running *run, const sf_tensor_slots *x, int slot) {
  const int *strides = x->strides + x->rank - 2;
  return (sf_tile_operand){first_element(run, x), run->slots[strides[slot]],
                           run->slots[strides[!slot]], x->rank > 2 ? run->slots[*x->strides] : 0};
}

static sf_tile_scales describe_scales(const sf_running *run, const sf_image_step *step, int slot) {
  const sf_tensor_slots *x =
      &step->operands[sf_slot_position(step->product.product.operands, slot)];
  int axis = x->rank - (slot == SF_LEFT_SCALE ? 2 : 1);
  bool varies = axis >= 0 && run->slots[x->sizes[axis]] != 1;
  return (sf_tile_scales){(const float *)first_element(run, x),
                          varies ? run->slots[x->strides[axis]] : 0};
}

static void describe_scales_and_groups(const sf_running *run, const sf_image_step *step,
                                       sf_tile_problem *problem) {
  if (sf_is_float8(problem->operand_dtype)) {
    problem->shape.row_scales = describe_scales(run, step, SF_LEFT_SCALE);
    problem->shape.column_scales = describe_scales(run, step, SF_RIGHT_SCALE);
  }
  if (!problem->grouping) return;
  const sf_tensor_slots *offsets = &step->operands[SF_OFFSETS];
  problem->shape.groups =
      (sf_tile_groups){(const int *)first_element(run, offsets), run->slots[*offsets->strides],
                       run->slots[*offsets->sizes]};
}

/* False if the bias is anything but one contiguous row. */
static bool describe_product(const sf_running *run, const sf_image_step *step, int number,
                             sf_tile_problem *problem) {
  sf_tile_product *product = &problem->shape.products[number];
  const sf_tensor_slots *left = operand_of(run, step, SF_LEFT);
  const sf_tensor_slots *right = operand_of(run, step, SF_RIGHT);
  product->left = describe_operand(run, left, SF_LEFT);
  product->right = describe_operand(run, right, SF_RIGHT);
  problem->changing_rights |= !run->image->buffers.items[right->buffer].is_constant << number;
  product->depth = run->slots[left->sizes[left->rank - 1]];
  describe_scales_and_groups(run, step, problem);
  if (!sf_adds_bias(&step->product.product)) return true;
  const sf_tensor_slots *bias = operand_of(run, step, SF_BIAS);
  product->bias = first_element(run, bias);
  problem->has_bias |= 1 << number;
  int last = bias->rank - 1;
  for (int axis = 0; axis < last; axis++)
    if (run->slots[bias->sizes[axis]] != 1 && run->slots[bias->strides[axis]]) return false;
  return problem->shape.columns == 1 || (run->slots[bias->sizes[last]] == problem->shape.columns &&
                                         run->slots[bias->strides[last]] == 1);
}

static int grouping_of(const sf_image_step *step) {
  if (step->product.product.op != SF_OP_GROUPED_MATMUL) return SF_UNGROUPED;
  if (step->results->rank == 3) return SF_GROUPED_DEPTH;
  return step->operands[SF_LEFT].rank == 3 ? SF_GROUPED_COLUMNS : SF_GROUPED_ROWS;
}

static sf_tile_problem start_problem(const sf_program *program, const sf_image *image,
                                     const sf_image_step *step) {
  const sf_product *product = &step->product.product;
  return (sf_tile_problem){.machine = program->machine,
                           .operand_dtype = step->operands->dtype,
                           .result_dtype = step->results->dtype,
                           .right_dtype = step->operands[SF_RIGHT].dtype,
                           .grouping = grouping_of(step),
                           .allows_tf32 = image->allows_tf32,
                           .allows_fast_sums = product->op == SF_OP_SCALED_MATMUL &&
                                               product->scaled_matmul.has_fast_sums,
                           .column_group = 1};
}

/* As the epilogue that only stores addresses it, if `is_dense`. */
static sf_tile_domain domain_of(const sf_running *run, const sf_tensor_slots *result,
                                bool is_dense) {
  sf_tile_domain domain = {.sizes = {1}};
  int64_t inner = 1;
  for (int side = SF_COLUMNS, axis = result->rank - 1; axis >= 0; side--, axis--) {
    domain.sizes[side] = run->slots[result->sizes[axis]];
    domain.strides[side] = is_dense ? inner : run->slots[result->strides[axis]];
    inner *= domain.sizes[side];
  }
  return domain;
}

static bool have_same_strides(const sf_tile_operand *a, const sf_tile_operand *b) {
  return a->line_stride == b->line_stride && a->depth_stride == b->depth_stride &&
         a->batch_stride == b->batch_stride;
}

static bool add_second_product(const sf_running *run, const sf_image_step *step,
                               const sf_tile_domain *first, sf_tile_problem *problem) {
  sf_tile_domain second = domain_of(run, step->results, false);
  const sf_tile_product *both = problem->shape.products;
  if (!describe_product(run, step, 1, problem) ||
      memcmp(first->sizes, second.sizes, sizeof second.sizes) != 0 ||
      memcmp(first->strides, second.strides, sizeof second.strides) != 0)
    return false;
  return problem->combination == SF_SUMMED ||
         (both[0].left.data == both[1].left.data && both[0].depth == both[1].depth &&
          have_same_strides(&both[0].left, &both[1].left) &&
          have_same_strides(&both[0].right, &both[1].right));
}

/* Two halves of one result, as of a gate whose weights are stacked, become two planes. */
static void pair_columns(sf_tile_problem *problem, int64_t column) {
  sf_tile_product *second = &problem->shape.products[1];
  *second = problem->shape.products[0];
  second->right.data += column * second->right.line_stride * sf_dtype_bytes(problem->operand_dtype);
  if (problem->has_bias) second->bias += column * sf_dtype_bytes(problem->result_dtype);
  second->first_column = column;
  problem->has_bias |= problem->has_bias << 1;
  problem->combination = SF_PAIRED;
}

static int64_t pitch_of(const sf_geometry *g, int form) {
  return g->strides[0][form] * sf_dtype_bytes(g->kernel->forms.items[form].dtype);
}

static sf_tile_operand heaviest_load(const sf_geometry *g, int64_t first_column) {
  int heaviest = sf_staged_form(g->kernel);
  for (int f = 0, is_staged = heaviest >= 0; !is_staged && f < g->kernel->forms.count; f++)
    if (g->kernel->forms.items[f].use == SF_FORM_LOAD &&
        pitch_of(g, f) > (heaviest < 0 ? 0 : pitch_of(g, heaviest)))
      heaviest = f;
  if (heaviest < 0) return (sf_tile_operand){0};
  int64_t pitch = pitch_of(g, heaviest);
  /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
  return (sf_tile_operand){(const char *)(g->origins[heaviest] + first_column * pitch), pitch, 0,
                           0};
}

static bool reads_only_constants(const sf_image *image, const sf_image_step *step) {
  for (int f = 0; f < sf_family_of(image, step)->kernel->forms.count; f++)
    if (step->forms[f].buffer && !image->buffers.items[step->forms[f].buffer].is_constant)
      return false;
  return true;
}

/* Such a prologue is the step's own kernel, which no main loop runs. */
static bool only_copies(const sf_image *image, const sf_image_step *step) {
  return image->epilogues.items[step->prologue].family == step->family;
}

static bool describe_prologues(const sf_running *run, const sf_image_step *first,
                               sf_matmul_choice *choice) {
  sf_tile_problem *problem = &choice->problem;
  problem->changing_rights = 0;
  for (int i = 0; i < sf_planes_of(problem->combination); i++) {
    const sf_image_step *step = first + sf_min(i, first->prologue_count - 1);
    sf_geometry *g = &choice->prologues[i];
    const sf_image_step *prologue = &run->image->epilogues.items[step->prologue];
    if (!sf_bind_step(run, prologue, g)) return false;
    int lanes = sf_arrange_prologue(g), staged = sf_staged_lane_bytes(g);
    problem->staged_lane_bytes = i ? (int)sf_min(staged, problem->staged_lane_bytes) : staged;
    problem->changing_rights |= !reads_only_constants(run->image, prologue) << i;
    problem->prologue_lanes = i ? (int)sf_min(lanes, problem->prologue_lanes) : lanes;
    problem->prologue_parts = g->kernel->stores.count;
    problem->prologue_segments[i] = g->extents[g->count - 1];
    problem->shape.products[i].right = heaviest_load(g, problem->shape.products[i].first_column);
  }
  return problem->prologue_lanes;
}

/* Has the main loop compute its right operand, or read it through windows. Returns NULL, or else
 * why it cannot. */
static const char *take_prologue(const sf_running *run, const sf_image_step *first,
                                 const sf_tile_domain *domain, sf_matmul_choice *choice) {
  if (!only_copies(run->image, first))
    return describe_prologues(run, first, choice) ? NULL
                                                  : "its weights cannot be unpacked in vectors";
  bool lines_up = sf_bind_step(run, first, choice->prologues) &&
                  sf_read_through_windows(choice->prologues, domain->sizes[SF_BATCH],
                                          domain->sizes[SF_COLUMNS], &choice->problem);
  return lines_up ? NULL : "its windows do not line up with its axes";
}

const char *sf_try_epilogue(const sf_running *run, const sf_image_step *first, bool is_fused,
                            sf_matmul_choice *choice) {
  const sf_image_step *step = first + first->prologue_count;
  sf_fusion fusion = is_fused ? step->fusion : (sf_fusion){0};
  sf_tile_problem *problem = &choice->problem;
  sf_tile_shape *shape = &problem->shape;
  sf_tile_domain domain = domain_of(run, step->results, !is_fused);
  if (!domain.sizes[SF_BATCH] || !domain.sizes[SF_ROWS] || !domain.sizes[SF_COLUMNS])
    return "the result is empty";
  domain.may_pair =
      fusion.combination == SF_SINGLE && !fusion.kept && step->product.product.op == SF_OP_MATMUL;
  choice->epilogue = &run->image->epilogues.items[is_fused ? first->fused : first->alone];
  choice->steps = first->prologue_count + (is_fused ? sf_fused_steps(&fusion) : 1);
  choice->stored = (is_fused ? fusion.kept : 1) << first->prologue_count;
  *problem = start_problem(run->program, run->image, step);
  problem->workers = run->workers;
  problem->is_first = first == run->image->steps.items;
  problem->combination = fusion.combination;
  shape->factor = fusion.factor;
  shape->columns = domain.sizes[SF_COLUMNS];
  if (!describe_product(run, step, 0, problem)) return "its bias is not one contiguous row";
  if (fusion.combination != SF_SINGLE && !add_second_product(run, step + 1, &domain, problem))
    return "the two products are laid out differently";
  if (!sf_bind_step(run, choice->epilogue, &choice->geometry) ||
      !sf_arrange_on_tiles(&choice->geometry, &domain, &choice->class) ||
      (fusion.kept && memcmp(domain.covered, domain.sizes, sizeof domain.sizes) != 0))
    return "the next step does not read the result tile by tile";
  if (problem->grouping == SF_GROUPED_ROWS && choice->geometry.kernel->reduces)
    return "its tiles follow its groups, which a reduction cannot";
  if (domain.second_column) pair_columns(problem, domain.second_column);
  const char *refusal = first->prologue_count ? take_prologue(run, first, &domain, choice) : NULL;
  if (refusal) return refusal;
  shape->batch = domain.covered[SF_BATCH];
  shape->rows = domain.covered[SF_ROWS];
  shape->columns = domain.covered[SF_COLUMNS];
  problem->column_group = (int)sf_min(domain.column_group, INT32_MAX);
  const sf_family *family = sf_family_of(run->image, choice->epilogue);
  problem->may_fault = family->may_fault;
  problem->reduces = choice->geometry.kernel->reduces;
  problem->finish_cost = sf_finish_cost(choice->geometry.kernel);
  sf_op extreme = sf_sole_extreme(&choice->geometry, &choice->class);
  problem->extreme = extreme == SF_OP_MAXIMUM   ? SF_KEEPS_LARGEST
                     : extreme == SF_OP_MINIMUM ? SF_KEEPS_LEAST
                                                : SF_KEEPS_ALL;
  choice->time = sf_choose_tiling(problem, run->image->main_loops, &choice->class.tiling);
  if (!choice->time || !sf_classify_tiles(&choice->geometry, &domain, &choice->class))
    return "no main loop has tiles that suit the next step";
  if (family->is_complete && !sf_find_variant(family, &choice->class))
    return "no variant was built for this call";
  return NULL;
}

void sf_general_matmul_class(const sf_program *program, const sf_image *image,
                             const sf_image_step *step, sf_class *out_class) {
  sf_geometry g = {.kernel = sf_family_of(image, &image->epilogues.items[step->alone])->kernel};
  sf_arrange_tiles_generally(&g, out_class);
  sf_tile_problem problem = start_problem(program, image, step);
  problem.has_bias = sf_adds_bias(&step->product.product);
  sf_choose_tiling(&problem, 0, &out_class->tiling);
}

void sf_take_general_class(const sf_running *run, const sf_image_step *step,
                           sf_matmul_choice *choice) {
  sf_class unused;
  sf_bind_step(run, choice->epilogue, &choice->geometry);
  sf_arrange_tiles_generally(&choice->geometry, &unused);
  sf_general_matmul_class(run->program, run->image, step, &choice->class);
}
